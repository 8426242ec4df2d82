"""Tokenises rows into a cache entry: `tokens` and `mask` data sets, answers and a summary."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nodewise.checkpoints.folders import copy_files
from nodewise.data import summary
from nodewise.data.chat import ChatTemplate, Rendered
from nodewise.data.formats import Chat, Row, Text, read_rows, with_system
from nodewise.data.holdout import split_rows
from nodewise.data.indexed import IndexedWriter, token_dtype
from nodewise.data.tokenizer import load_tokenizer
from nodewise.errors import UserError
from nodewise.specs.data import DataSpec
from nodewise.storage.files import write_json

_BATCH_ROWS = 1024
_UNUSED_LISTED = 20
_FILES_AT_ONCE = 64


def preprocess(spec: DataSpec, folder: Path) -> summary.DataSummary:
    read = functools.partial(_read, spec)
    rows = read()
    if spec.rows in ("kept", "held_out"):
        rows = split_rows(read, spec.valid_share, held_out=spec.rows == "held_out")
    with contextlib.ExitStack() as stack:
        writer = _Writer(spec, folder, stack)
        # The tokenizer lets go of the interpreter, so it works while the next batch is rendered.
        tokenizing = stack.enter_context(ThreadPoolExecutor(1))
        batches = (writer.render(batch) for batch in itertools.batched(rows, _BATCH_ROWS))
        started = (tokenizing.submit(writer.encode, parts) for parts in batches)
        for encoded, _ in itertools.pairwise(itertools.chain(started, [None])):
            assert encoded is not None
            writer.add(encoded.result())
    found = writer.finish()
    if found.samples < 1:
        files = ", ".join(str(file.path) for file in spec.files)
        hint = (
            f"Their prompts fill data.max_length = {spec.max_length}; raise it to at least"
            f" {writer.shortest_cut}."
            if writer.shortest_cut
            else "They hold no assistant turn, or no text."
        )
        raise UserError(f"{files}: none of the {found.rows} rows has a token to learn. {hint}")
    names = [file.path.name for file in spec.tokenizer.files]
    copy_files(names, spec.tokenizer.folder, folder / summary.TOKENIZER)
    write_json(folder / summary.FILE, dataclasses.asdict(found))
    return found


def _read(spec: DataSpec) -> Iterator[Row]:
    paths = (file.path for file in spec.files)
    parts = [read_rows([path], spec.method) for path in paths]
    if spec.max_rows:
        edges = itertools.pairwise(itertools.accumulate(spec.source_files, initial=0))
        parts = [itertools.islice(itertools.chain(*parts[a:b]), spec.max_rows) for a, b in edges]
    rows: Iterator[Row] = itertools.chain(*parts)
    if spec.rows in ("own", "held_out") and len(parts) <= _FILES_AT_ONCE:
        # Evaluation takes the first samples, so the files take turns.
        rows = (row for turn in itertools.zip_longest(*parts) for row in turn if row)
    for row in rows:
        if spec.system_prompt and isinstance(row, Chat):
            row = row._replace(messages=with_system(row.messages, spec.system_prompt))
        yield row


class _Prompt(NamedTuple):
    text: str
    columns: Mapping[str, Any]


_Part = Rendered | Text | _Prompt


class _Writer:
    def __init__(self, spec: DataSpec, folder: Path, stack: contextlib.ExitStack) -> None:
        self._spec = spec
        self._tokenizer = load_tokenizer(spec.tokenizer.folder, spec.tokenizer.chat_template)
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._dtype = token_dtype(max(self._tokenizer.get_vocab().values()) + 1)
        self._tokens = stack.enter_context(IndexedWriter(folder / "tokens", self._dtype))
        if spec.method != "pretrain":
            self._masks = stack.enter_context(IndexedWriter(folder / "mask", np.uint8))
        if spec.method == "grpo":
            self._columns = stack.enter_context(IndexedWriter(folder / "columns", np.uint8))
        if spec.method == "sft":
            self._answers = stack.enter_context((folder / "answers.jsonl").open("w"))
        self._found = summary.DataSummary(method=spec.method, max_length=spec.max_length)
        # The BOS that this tokenizer puts before plain text, if it puts one.
        first = self._tokenizer.encode("a")[:1]
        self._bos = first if first == [self._tokenizer.bos_token_id] else []
        self._eos = self._tokenizer.eos_token_id
        self._starts_document = True
        self.shortest_cut = 0

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def render(self, rows: Sequence[Row]) -> list[_Part]:
        self._found.rows += len(rows)
        unused = set(self._found.unused_columns).union(*(row.unused for row in rows))
        self._found.unused_columns = sorted(unused)[:_UNUSED_LISTED]
        return [self._render(row) if isinstance(row, Chat) else row for row in rows]

    def _render(self, chat: Chat) -> _Part:
        if self._spec.method == "grpo":
            return _Prompt(self._template.render_prompt(chat), chat.columns)
        return self._template.render(chat)

    def encode(self, parts: list[_Part]) -> list[tuple[_Part, Any]]:
        # A template writes its own BOS, so the tokenizer must not add a second.
        encodings = self._backend.encode_batch([p.text for p in parts], add_special_tokens=False)
        return list(zip(parts, encodings, strict=True))

    def add(self, encoded: list[tuple[_Part, Any]]) -> None:
        for part, encoding in encoded:
            if isinstance(part, Rendered):
                self._add_chat(part, encoding)
            elif isinstance(part, _Prompt):
                self._add_prompt(encoding.ids, part.columns)
            else:
                self._add_text(encoding.ids, part.ends_document)

    def finish(self) -> summary.DataSummary:
        stops = [self._eos]
        if "_template" in vars(self):
            stops.insert(0, self._backend.token_to_id(self._template.end_token))
        self._found.stop_ids = [stop for stop in dict.fromkeys(stops) if stop is not None]
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        self._found.special_ids = {name: getattr(self._tokenizer, name) for name in names}
        return self._found

    def _add_chat(self, chat: Rendered, encoding: Any) -> None:
        ids = encoding.ids
        mask = np.zeros(len(ids), dtype=np.uint8)
        answer = None
        for start, end in chat.spans:
            # White space that a tokenizer trims from its offsets belongs to the next token.
            tokens = (encoding.char_to_token(at) for at in range(start, end))
            first = next(token for token in tokens if token is not None)
            mask[first : encoding.char_to_token(end - 1) + 1] = 1
            if 0 < first < self._spec.max_length:
                answer = (first, chat.text[start:end].removesuffix(self._template.end_token))
        self._found.lost_reasoning += chat.lost_reasoning
        self._add_sample(ids, mask, answer)

    def _add_prompt(self, ids: list[int], columns: Mapping[str, Any]) -> None:
        if len(ids) > self._spec.max_length:
            self._found.dropped_long += 1
            self.shortest_cut = min(self.shortest_cut or len(ids), len(ids))
            return
        reference, answer = columns["ground_truth"], []
        if isinstance(reference, str) and self._spec.rows in ("own", "held_out"):
            text = reference + self._template.end_token
            answer = self._backend.encode(text, add_special_tokens=False).ids[
                : self._spec.max_length
            ]
        self._keep(ids + answer, ends_document=True)
        self._masks.add([0] * len(ids) + [1] * len(answer))
        self._columns.add(bytearray(json.dumps(columns, default=str).encode()))
        self._found.columns = sorted({*self._found.columns, *columns})

    def _add_text(self, ids: list[int], ends_document: bool) -> None:
        if not ids and self._starts_document:
            self._found.dropped_no_target += 1
            return
        if self._starts_document and ids[:1] != self._bos:
            ids = self._bos + ids
        if ends_document and ids[-1:] != [self._eos]:
            if self._eos is None:
                raise UserError("the tokenizer has no eos_token to end a document with.")
            ids = [*ids, self._eos]
        self._starts_document = ends_document
        if self._spec.method == "pretrain":
            self._keep(ids, ends_document)
        else:
            self._add_sample(ids, np.ones(len(ids), dtype=np.uint8), None)

    def _add_sample(self, ids: list[int], mask: Any, answer: tuple[int, str] | None) -> None:
        limit = self._spec.max_length
        if not mask[1:limit].any():
            self._found.dropped_no_target += 1
            if mask[1:].any():
                self.shortest_cut = min(self.shortest_cut or len(ids), len(ids))
            return
        self._found.truncated += len(ids) > limit
        self._keep(ids[:limit], ends_document=True)
        self._masks.add(mask[:limit])
        self._answers.write(json.dumps(answer) + "\n")

    def _keep(self, ids: list[int], ends_document: bool) -> None:
        tokens = np.fromiter(ids, self._dtype, len(ids))
        self._tokens.add(tokens, ends_document)
        self._found.kept += 1
        self._found.tokens += len(ids)
        self._found.largest_id = max(self._found.largest_id, int(tokens.max(initial=0)))
