"""Reads a file as records, each with the place it came from."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nodewise.errors import UserError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".txt")
_PIECE_CHARACTERS = 2**13
_BLOCK_CHARACTERS = 2**20
_MAX_ROW_CHARACTERS = 2**26
_SPACE = re.compile(r"\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Record(NamedTuple):
    where: str
    value: Any


class TextPiece(NamedTuple):
    """Part of a plain text file. Only the last piece ends a document."""

    text: str
    last: bool


def kind_of(path: Path) -> str:
    return {".parquet": "parquet", ".txt": "text"}.get(path.suffix.lower(), "json")


def read_records(path: Path) -> Iterator[Record]:
    reader = {"parquet": _parquet, "text": _text, "json": _json}[kind_of(path)]
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: cannot read this kind of file. Use {', '.join(SUFFIXES)}.")
    empty = True
    for record in reader(path):
        empty = False
        yield record
    if empty:
        raise UserError(f"{path} holds no rows.")


def _blocks(path: Path, size: int) -> Iterator[str]:
    """The decoded text of a file, with every kind of line end as a newline."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    line = 1
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape") as file:
        try:
            while block := file.read(size):
                if bad := _UNDECODED.search(block):
                    line += block.count("\n", 0, bad.start())
                    raise UnicodeError
                line += block.count("\n")
                yield block
        except UnicodeError:
            raise UserError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None


def _text(path: Path) -> Iterator[Record]:
    """Pieces are cut before white space, where tokenizers split anyway."""
    pending, line = "", 1
    for block in _blocks(path, _PIECE_CHARACTERS):
        if len(pending) >= _PIECE_CHARACTERS:
            starts = [m.start() for m in re.finditer(r"(?<=\w) (?=\w)", pending[-512:])]
            cut = len(pending) - 512 + starts[-1] if starts else pending.rfind("\n") + 1
            piece, pending = (pending[:cut], pending[cut:]) if cut else (pending, "")
            yield Record(f"{path}:{line}", TextPiece(piece, last=False))
            line += piece.count("\n")
        pending += block
    if pending.strip() or line > 1:
        yield Record(f"{path}:{line}", TextPiece(pending, last=True))


def _json(path: Path) -> Iterator[Record]:
    """JSON Lines or one JSON array, whichever the file holds, a row at a time."""
    stream = _JsonStream(path)
    if stream.peek() != "[":
        while stream.peek():
            yield stream.record()
        return
    stream.expect("[")
    while stream.peek() != "]":
        yield stream.record()
        if stream.peek() != "]":
            stream.expect(",")
    stream.expect("]")
    stream.expect("")


class _JsonStream:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = _blocks(path, _BLOCK_CHARACTERS)
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            wanted, got = (repr(c) if c else "the end of the file" for c in (character, found))
            raise UserError(f"{self._path}:{self._line}: expected {wanted}, but found {got}.")
        self._advance(self._at + len(character))

    def record(self) -> Record:
        where = f"{self._path}:{self._line}"
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except RecursionError:
                raise UserError(f"{where}: the row is nested too deeply.") from None
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so an error before a line end is not a cut-off row.
                if self._text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                seen = f" on line {line}" if line != self._line else ""
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise UserError(f"{where}: not valid JSON: {cause}{seen}.") from None
            self._advance(end)
            return Record(where, value)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if len(self._text) - self._at > _MAX_ROW_CHARACTERS:
            raise UserError(f"{self._path}:{self._line}: the row is over 64 million characters.")
        block = next(self._blocks, "")
        self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024):
            for row in batch.to_pylist():
                number += 1
                yield Record(f"{path}, row {number}", {k: _own_fields(v) for k, v in row.items()})
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable Parquet file: {error}") from None


def _own_fields(cell: Any) -> Any:
    """Parquet gives each object the fields of all others in its column, as nulls."""
    if isinstance(cell, list):
        return [_own_fields(item) for item in cell]
    if isinstance(cell, dict):
        return {name: _own_fields(item) for name, item in cell.items() if item is not None}
    return cell
