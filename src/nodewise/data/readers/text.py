"""A file's text, a block at a time, whichever way it is packed and its lines are ended."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nodewise.data.readers import limits
from nodewise.errors import UserError

_GZIP = b"\x1f\x8b"
_PACKED_BYTES = 2**13
# No decoder yields a lone surrogate, so one marks the place of bytes that are not text.
_MARK = "\udcff"
_UNDECODED = re.compile(_MARK)
codecs.register_error("nodewise.mark", lambda error: (_MARK, getattr(error, "end", 0)))


class _Trickle(io.FileIO):
    """With small reads, the position says how much of a gzip file has been unpacked."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size or 0, _PACKED_BYTES))


def encoding_of(path: Path) -> str:
    """Of a file that is not packed."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def blocks(path: Path, size: int) -> Iterator[str]:
    """Every kind of line end becomes a newline."""
    with path.open("rb") as plain, _Trickle(path) as packed:
        is_packed = plain.peek(2).startswith(_GZIP)
        raw: Any = gzip.GzipFile(fileobj=packed) if is_packed else plain
        line = 1
        try:
            # By the byte-order mark, or by the zero bytes of wide characters.
            encoding = json.detect_encoding(raw.peek(4)[:4])
            file = io.TextIOWrapper(raw, encoding, errors="nodewise.mark")
            while block := file.read(size):
                if bad := _UNDECODED.search(block):
                    raise _not_text(path, line + block.count("\n", 0, bad.start()), encoding)
                if is_packed and raw.tell() > limits.GZIP_RATIO * (packed.tell() + _PACKED_BYTES):
                    raise UserError(
                        f"{path}:{line}: unpacks to over {limits.GZIP_RATIO} times its size. If it"
                        " is real data, unpack it with gunzip."
                    )
                line += block.count("\n")
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(
                f"{path}: the gzip data is damaged or cut short, after line {line}: {error}."
            ) from None


def _not_text(path: Path, line: int, encoding: str) -> UserError:
    if not encoding.startswith("utf-8"):
        return UserError(f"{path}:{line}: not {encoding[:6].upper()} text, though it starts so.")
    return UserError(
        f"{path}:{line}: not UTF-8 text. Save the file as UTF-8, or convert it from its encoding,"
        " as with `iconv -f GBK -t UTF-8` or `-f WINDOWS-1252`."
    )
