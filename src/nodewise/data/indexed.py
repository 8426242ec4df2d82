"""Megatron's indexed data set: `.bin` holds the sequences end to end, `.idx` says where.

Written here with NumPy alone, since importing Megatron's own builder takes longer than most
preprocessing does. The tests read these files with Megatron's reader.
"""

import array
import struct
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nodewise.errors import UserError

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES: dict[int, Any] = {1: np.uint8, 4: np.int32, 5: np.int64, 8: np.uint16}


def token_dtype(vocabulary: int) -> Any:
    return np.uint16 if vocabulary <= 2**16 else np.int32


def write_index(path: Path, dtype: Any, lengths: NDArray[Any], documents: NDArray[Any]) -> None:
    """`documents` holds the number of each document's first sequence, and then the count."""
    code = next(code for code, known in _DTYPES.items() if known == dtype)
    sizes = lengths.astype(np.int64) * np.dtype(dtype).itemsize
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(documents)))
        lengths.astype("<i4").tofile(file)
        (np.cumsum(sizes) - sizes).astype("<i8").tofile(file)
        documents.astype("<i8").tofile(file)


class IndexedWriter:
    def __init__(self, prefix: Path, dtype: Any) -> None:
        self._prefix, self._dtype = prefix, dtype
        self._data = Path(f"{prefix}.bin").open("wb")  # noqa: SIM115
        self._lengths = array.array("i")
        self._documents = array.array("q", [0])

    def add(self, sequence: Any, ends_document: bool = True) -> None:
        self._data.write(np.asarray(sequence, dtype=self._dtype).tobytes())
        self._lengths.append(len(sequence))
        if ends_document:
            self._documents.append(len(self._lengths))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._data.close()
        if self._documents[-1] != len(self._lengths):
            self._documents.append(len(self._lengths))
        lengths, documents = np.asarray(self._lengths), np.asarray(self._documents)
        write_index(Path(f"{self._prefix}.idx"), self._dtype, lengths, documents)


class IndexedReader:
    def __init__(self, prefix: Path) -> None:
        index = np.memmap(f"{prefix}.idx", dtype=np.uint8, mode="r")
        magic, version, code, count, _ = _HEADER.unpack_from(index.data)
        if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
            raise UserError(f"{prefix}.idx is not a Megatron index of token ids.")
        self.lengths = np.frombuffer(index, "<i4", count, _HEADER.size)
        self._offsets = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)
        self.flat = np.memmap(f"{prefix}.bin", dtype=_DTYPES[code], mode="r").view(np.ndarray)
        if self.flat.nbytes != self._offsets[-1] + int(self.lengths[-1]) * self.flat.itemsize:
            raise UserError(f"{prefix}.bin is cut short. Delete {prefix.parent} to rebuild it.")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> NDArray[Any]:
        start = int(self._offsets[number]) // self.flat.itemsize
        return self.flat[start : start + int(self.lengths[number])]
