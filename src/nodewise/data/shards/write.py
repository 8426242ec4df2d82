"""Fills a shard: it tokenises rows, or checks and indexes a user's `.bin` where it lies."""

import contextlib
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from nodewise.core.config.methods.base import RowKind
from nodewise.core.storage.cache import build_once, discard_if_damaged
from nodewise.core.storage.files import write_text
from nodewise.core.storage.manifest import MANIFEST
from nodewise.core.threads import Progress
from nodewise.core.unchanged_files import verify_unchanged
from nodewise.data.array_files import ArrayWriter
from nodewise.data.images.digests import verify_images
from nodewise.data.images.files import loaded
from nodewise.data.images.stored import ImageWriter
from nodewise.data.indexed_dataset import IndexedWriter
from nodewise.data.origins import OriginWriter
from nodewise.data.preprocessing.holdout import hash_of, prompt_hashes
from nodewise.data.preprocessing.selection import rows_by_file
from nodewise.data.preprocessing.tokenize_rows import Encoder
from nodewise.data.readers import parts
from nodewise.data.readers.megatron_pair import MegatronPair, Rows
from nodewise.data.readers.records import kind_of
from nodewise.data.rows import ENDS, GIVEN, STARTS, Chat, Example, Row, Tokens, size_of
from nodewise.data.shards import stored
from nodewise.data.shards.plan import Shard
from nodewise.data.shards.stored import InPlace, ShardRecord
from nodewise.errors import UserError

# A batch ends at either, so that long rows take no more memory than short ones.
_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 2**20
_BATCH_TOKENS = 2**22


def build_shard(shard: Shard, encoder: Encoder, progress: Progress) -> bool:
    """Waits for another process that has it in hand. Returns whether this one made it."""

    def build(folder: Path) -> None:
        files = [*shard.files, *shard.indexes, *shard.data.tokenizer.files]
        encoder.start_over()
        verify_images(shard.data, shard.source, shard.files, progress)
        with verify_unchanged(files, shard.folder.parents[1], progress):
            record = (_index if shard.is_in_place else _tokenise)(shard, encoder, folder, progress)
        verify_images(shard.data, shard.source, shard.files, progress)
        write_text(folder / stored.RECORD, record.model_dump_json())

    discard_if_damaged(shard.folder, MANIFEST)
    return build_once(shard.folder, build, progress)


class _RowTable:
    """What every shard has for each row."""

    def __init__(self, folder: Path) -> None:
        self.hashes = ArrayWriter(folder / stored.HASHES, "Q")
        self.starts = ArrayWriter(folder / stored.STARTS_FILE, "Q")
        self.marks = ArrayWriter(folder / stored.MARKS, "H")
        self._known: dict[frozenset[str], int] = {}

    def number_of(self, marks: frozenset[str]) -> int:
        return self._known.setdefault(marks, len(self._known))

    def finish(self) -> list[frozenset[str]]:
        for column in (self.hashes, self.starts, self.marks):
            column.flush()
        return list(self._known)


def _tokenise(shard: Shard, encoder: Encoder, folder: Path, progress: Progress) -> ShardRecord:
    table, origins, names = _RowTable(folder), OriginWriter(folder), list(map(str, shard.paths))
    file_rows, files = [0] * len(names), deque[int]()

    def rows() -> Iterator[Row]:
        for file, row in rows_by_file(shard.data, shard.source, shard.paths, shard.part):
            if isinstance(row, Chat) and row.images:
                row = loaded(row)
            *earlier, whole = prompt_hashes(row)
            for start in earlier:
                table.starts.add(len(table.hashes), start, whole)
            table.hashes.add(whole)
            files.append(file)
            progress()
            yield row

    with _naming_lines(shard, progress) as lines, _writing(shard, encoder, folder) as write:
        for example in _examples(encoder, rows()):
            file_rows[file := files.popleft()] += 1
            write(example)
            table.marks.add(table.number_of(example.marks))
            origins.add(example.where.removeprefix(names[file]))
    origins.save()
    return ShardRecord(
        summary=encoder.finish(),
        file_rows=file_rows,
        marks=table.finish(),
        ends_document=encoder.starts_document,
        shortest_cut=encoder.shortest_cut,
        lines=lines,
    )


@contextlib.contextmanager
def _naming_lines(shard: Shard, progress: Progress) -> Iterator[int]:
    """Yields the lines of a part. Those before it are counted only to say where an error is."""
    path = shard.paths[0]
    is_cut = shard.part != parts.WHOLE and kind_of(path) == "json"
    span = parts.bytes_of(path, shard.part) if is_cut else range(0)
    try:
        yield parts.lines_in(path, span, progress)
    except UserError as error:
        before = parts.lines_in(path, range(span.start), progress)
        error.args = (parts.with_lines_after(str(error), path, before),)
        raise


def _examples(encoder: Encoder, rows: Iterator[Row]) -> Iterator[Example]:
    # The tokenizer lets go of the interpreter, so it works while the next batch is rendered.
    with ThreadPoolExecutor(1) as thread:
        started = (thread.submit(encoder.tokenise, encoder.render(b)) for b in _batches(rows))
        for tokenised, _ in itertools.pairwise(itertools.chain(started, [None])):
            assert tokenised is not None
            yield from encoder.examples(tokenised.result())


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@contextlib.contextmanager
def _writing(shard: Shard, encoder: Encoder, folder: Path) -> Iterator[Callable[[Example], None]]:
    kind = shard.data.row_kind
    with contextlib.ExitStack() as stack:
        tokens = stack.enter_context(IndexedWriter(folder / "tokens", encoder.dtype))
        if kind is not RowKind.TEXT:
            masks = stack.enter_context(IndexedWriter(folder / "mask", np.uint8))
            extras = stack.enter_context(IndexedWriter(folder / "extra", np.uint8))
            images = stack.enter_context(ImageWriter(folder))

        def write(example: Example) -> None:
            tokens.add(example.ids, example.ends_document)
            if kind is not RowKind.TEXT:
                masks.add([] if example.mask is None else example.mask)
                extra = example.answer if kind is RowKind.CHATS else example.columns
                extras.add(bytearray(json.dumps(extra, default=str).encode()))
                images.add_row(example.images)

        yield write


def _index(shard: Shard, encoder: Encoder, folder: Path, progress: Progress) -> ShardRecord:
    pair, table, found = MegatronPair(shard.paths[0]), _RowTable(folder), encoder.found
    flat, blocks = pair.file.flat, ArrayWriter(folder / stored.BLOCKS, "I")
    for rows in (batch for chunk in pair.rows(shard.part) for batch in _in_batches(chunk)):
        _index_rows(pair, rows, encoder, table)
        progress()
    first = pair.file.start_of(shard.part.of(len(pair.file)).start)
    for start in range(first, first + found.tokens, _BATCH_TOKENS):
        ids = flat[start : min(start + _BATCH_TOKENS, first + found.tokens)]
        blocks.add(*stored.block_sums(ids.view(np.uint8).data))
        progress()
    blocks.flush()
    place = InPlace(part=shard.part, dtype=pair.file.dtype.str, first_byte=first * flat.itemsize)
    return ShardRecord(
        summary=encoder.finish(), file_rows=[found.rows], marks=table.finish(), in_place=place
    )


def _in_batches(rows: Rows) -> Iterator[Rows]:
    batch_of_row = (rows.edges[:-1] - rows.edges[0]) // _BATCH_TOKENS
    firsts = np.unique(batch_of_row, return_index=True)[1].tolist()
    for start, stop in itertools.pairwise([*firsts, len(batch_of_row)]):
        own = slice(start, stop)
        yield Rows(rows.edges[start : stop + 1], rows.sequences[own], rows.ends_document[own])


def _index_rows(pair: MegatronPair, rows: Rows, encoder: Encoder, table: _RowTable) -> None:
    """What `Encoder` does with a row of tokens, for many rows at once."""
    ids, edges = pair.file.flat[rows.edges[0] : rows.edges[-1]], rows.edges - rows.edges[0]
    largest = int(ids.max(initial=0))
    if largest >= encoder.vocabulary or ids.min(initial=0) < 0:
        for sequence, own in zip(rows.sequences, np.split(ids, edges[1:-1]), strict=True):
            Tokens(pair.where(sequence), own).check_ids(encoder.vocabulary, "the tokenizer")
    words = ids.astype("<i4", copy=False).data
    table.hashes.add(*(hash_of(words[a:b]) for a, b in itertools.pairwise(edges.tolist())))
    is_empty = np.diff(edges) == 0
    is_unended = rows.ends_document & ~is_empty
    is_unended[is_unended] = ids[edges[1:][is_unended] - 1] != encoder.eos
    flags = {ENDS: rows.ends_document, "dropped_no_target": is_empty}
    flags["unended_documents"] = is_unended
    codes, numbers = sum(own << bit for bit, own in enumerate(flags.values())), np.zeros(8, int)
    for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
        names = (name for bit, name in enumerate(flags) if code >> bit & 1)
        numbers[code] = table.number_of(marks := frozenset([STARTS, GIVEN, *names]))
        encoder.found.count(marks, int(count))
    table.marks.add(*numbers[codes].tolist())
    encoder.found.add_tokens(len(ids), largest)
