"""Fills a cache entry with one side of the data, from its shards.

A text that is taken in order becomes a list of spans. All else is copied, to `tokens` and `mask`
data sets with answers and origins.
"""

import contextlib
import dataclasses
import heapq
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nodewise.core.config.methods.base import RowKind
from nodewise.core.specs.data import DataSpec
from nodewise.core.storage.files import copy_files, write_json
from nodewise.core.threads import Progress, no_progress
from nodewise.data import summary
from nodewise.data.images.stored import ImageWriter
from nodewise.data.indexed_dataset import IndexedWriter
from nodewise.data.origins import OriginWriter, short_names
from nodewise.data.preprocessing import holdout
from nodewise.data.preprocessing.tokenize_rows import Encoder
from nodewise.data.rows import Example
from nodewise.data.shards.plan import Shard, shards_by_source
from nodewise.data.shards.spans import Link, SpanWriter
from nodewise.data.shards.stored import StoredShard, open_shard
from nodewise.data.shards.write import build_shard
from nodewise.errors import UserError

_FILES_AT_ONCE = 64


def preprocess(
    spec: DataSpec, folder: Path, progress: Progress = no_progress, encoder: Encoder | None = None
) -> summary.DataSummary:
    """Makes the shards that are lacking, too."""
    encoder, sources = encoder or Encoder(spec), shards_by_source(spec)
    for shard in itertools.chain(*sources):
        build_shard(shard, encoder, progress)
    encoder.start_over()
    side, found = _Side(spec, sources, encoder, progress), encoder.found
    with SpanWriter(folder) if side.is_spans else _writing(spec, folder, encoder.dtype) as writer:
        for number, own in enumerate(sources if spec.weights else [side.shards]):
            rows_before, size_before = found.rows, found.size
            encoder.starts_document = True
            if isinstance(writer, SpanWriter):
                for shard in own:
                    side.add_spans(shard, writer)
            else:
                for example in map(encoder.placed, side.examples(own)):
                    writer(example)
                    progress()
            if spec.weights:
                found.sources.append(found.size - size_before)
            if found.source_samples[-1] < 1:
                raise _nothing_to_learn(spec, number, found.rows - rows_before, encoder)
    names = [file.path.name for file in spec.tokenizer.files]
    copy_files(names, spec.tokenizer.folder, folder / summary.TOKENIZER)
    write_json(folder / summary.FILE, dataclasses.asdict(encoder.finish()))
    return found


class _Side:
    """Which rows of the shards training or validation takes, and in what order."""

    def __init__(
        self, spec: DataSpec, sources: list[list[Shard]], encoder: Encoder, progress: Progress
    ) -> None:
        self._spec, self._encoder, self._progress = spec, encoder, progress
        self.shards = list(itertools.chain(*sources))
        self._links = dict(zip(map(id, self.shards), self._survey(), strict=True))
        self._held = np.empty(0, np.uint64)
        if spec.rows in ("kept", "held_out"):
            self._held = holdout.held_out_prompts(
                lambda: map(self._open, self.shards), spec.valid_share
            )
        streams = sum(1 if spec.counts_rows_of(s) else len(s.files) for s in spec.sources)
        # Evaluation takes the first samples, so the files take turns.
        self._take_turns = spec.rows in ("own", "held_out") and 1 < streams <= _FILES_AT_ONCE
        is_in_order = spec.rows != "held_out" and not self._take_turns
        self.is_spans = spec.row_kind is RowKind.TEXT and is_in_order

    def _open(self, shard: Shard) -> StoredShard:
        self._progress()
        return open_shard(shard.folder, shard.paths[0] if shard.is_in_place else None)

    def _survey(self) -> Iterator[Link]:
        names = short_names([path for source in self._spec.sources for path in source.paths])
        lines = rows = 0
        for shard in self.shards:
            record = self._open(shard).record
            lines, rows = (lines, rows) if shard.part.number else (0, 0)
            own = [names[path] for path in shard.paths]
            in_place = shard.files[0].digest if shard.is_in_place else None
            yield Link(folder=shard.folder, names=own, lines_before=lines, in_place=in_place)
            lines, rows = lines + record.lines, rows + record.summary.rows
            if shard.part.number == shard.part.among - 1 and not rows:
                raise UserError(f"{shard.paths[0]} holds no rows.")
            self._encoder.found.take_findings(record.summary)
            self._encoder.note_cut(record.shortest_cut)

    def _taken(self, stored: StoredShard) -> list[range]:
        held = holdout.rows_with(stored, self._held)
        if self._spec.rows == "held_out":
            return [range(row, row + 1) for row in held]
        return [range(a + 1, b) for a, b in itertools.pairwise([-1, *held, len(stored)])]

    def add_spans(self, shard: Shard, spans: SpanWriter) -> None:
        stored, encoder = self._open(shard), self._encoder
        spans.begin(self._links[id(shard)])
        for rows in self._taken(stored):
            # Where a piece of a long document is held out, the next may gain or lose its BOS.
            while rows and encoder.starts_document != stored.starts_document(rows.start):
                (before,), rows = stored.examples(rows[:1]), rows[1:]
                ids, end = encoder.placed(before).ids, stored.start_of(rows.start)
                shared = min(len(ids), len(before.ids))
                for token in ids[: len(ids) - shared].tolist():
                    spans.add_token(token)
                spans.add(end - shared, end)
            if rows:
                spans.add(start := stored.start_of(rows.start), stop := stored.start_of(rows.stop))
                encoder.found.add_tokens(stop - start, stored.record.summary.largest_id)
                for marks, count in stored.marks(rows).items():
                    encoder.found.count(marks, count)
                encoder.starts_document = stored.starts_document(rows.stop)

    def examples(self, shards: list[Shard]) -> Iterator[Example]:
        streams = map(self._stream, self._streams(shards))
        if self._take_turns:
            return (each for _, each in heapq.merge(*streams, key=operator.itemgetter(0)))
        return (each for stream in streams for _, each in stream)

    def _streams(self, shards: list[Shard]) -> Iterable[list[tuple[Shard, range]]]:
        """The shards that each file is in, with its numbers there. A counted source is as one."""
        streams: list[list[tuple[Shard, range]]] = []
        for shard in shards:
            files = range(len(shard.files))
            if shard.part.number:
                streams[-1].append((shard, files))
            elif self._take_turns and not self._spec.counts_rows_of(shard.source):
                streams += [[(shard, files[file : file + 1])] for file in files]
            else:
                streams.append([(shard, files)])
        return streams

    def _stream(self, stream: list[tuple[Shard, range]]) -> Iterator[tuple[int, Example]]:
        """The rows that are taken, each with its number among all of the stream's."""
        before = 0
        for shard, files in stream:
            stored, link = self._open(shard), self._links[id(shard)]
            edges = [0, *itertools.accumulate(stored.record.file_rows)]
            first, end, file = edges[files.start], edges[files.stop], files.start
            for taken in self._taken(stored):
                rows = range(max(taken.start, first), min(taken.stop, end))
                for row, example in zip(rows, stored.examples(rows) if rows else (), strict=True):
                    while row >= edges[file + 1]:
                        file += 1
                    where = link.place(file, example.where)
                    yield before + row - first, example._replace(where=where)
            before += end - first


@contextlib.contextmanager
def _writing(spec: DataSpec, folder: Path, dtype: Any) -> Iterator[Callable[[Example], None]]:
    kind, origins = spec.row_kind, OriginWriter(folder)
    with contextlib.ExitStack() as stack:
        tokens = stack.enter_context(IndexedWriter(folder / "tokens", dtype))
        if kind is not RowKind.TEXT:
            masks = stack.enter_context(IndexedWriter(folder / "mask", np.uint8))
            images = stack.enter_context(ImageWriter(folder))
        if kind is RowKind.PROMPTS:
            columns = stack.enter_context(IndexedWriter(folder / "columns", np.uint8))
        if kind is RowKind.CHATS:
            answers = stack.enter_context((folder / "answers.jsonl").open("w"))

        def write(example: Example) -> None:
            if example.is_dropped:
                return
            tokens.add(example.ids, example.ends_document)
            origins.add(example.where)
            if kind is not RowKind.TEXT:
                masks.add(example.mask)
                images.add_row(example.images)
            if kind is RowKind.PROMPTS:
                columns.add(bytearray(json.dumps(example.columns).encode()))
            if kind is RowKind.CHATS:
                answers.write(json.dumps(example.answer) + "\n")

        yield write
    origins.save()


def _nothing_to_learn(spec: DataSpec, number: int, rows: int, encoder: Encoder) -> UserError:
    sources = [spec.sources[number]] if spec.weights else spec.sources
    names = ", ".join(source.name for source in sources)
    if not rows:
        return UserError(f"{names}: all its rows were held out for validation. Set data.valid.")
    hint = (
        f"Their prompts fill data.max_length = {spec.max_length}; raise it to at least"
        f" {encoder.shortest_cut}{', or lower data.max_pixels' * (not spec.image_refusal)}."
        if encoder.shortest_cut
        else "They hold no assistant turn, or no text."
    )
    if encoder.found.dropped_same and not encoder.shortest_cut:
        hint = f"Their two answers are the same within data.max_length = {spec.max_length}."
    return UserError(f"{names}: none of the {rows} rows has a token to learn. {hint}")
