"""Where a tensor's bytes lie. Knowing that takes no torch, so the submitting host can check it."""

from pathlib import Path
from typing import Any, NamedTuple

from nodewise.errors import UserError
from nodewise.models.families.base import Shape

# The dtypes that weights may have, by torch's names.
_OF_WEIGHTS = {"float32": 4, "bfloat16": 2, "float16": 2}
FP8 = "float8_e4m3fn"
# A model's own code may keep tables of indices beside them.
ITEM_BYTES = _OF_WEIGHTS | {"int64": 8, "int32": 4, "bool": 1, FP8: 1}


class Stored(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: Shape
    stride: Shape
    # The tensor itself, if a trusted pickle has built it.
    loaded: Any = None
    # Of an FP8 matrix: what each block of it is multiplied by.
    scales: "Stored | None" = None

    @property
    def span(self) -> int:
        """The elements from the first to the last, with those that a view skips."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))

    @property
    def stop(self) -> int:
        """The byte of its file that follows its last element."""
        return self.start + self.span * ITEM_BYTES[self.dtype]

    def narrowed(self, axis: int, start: int, length: int) -> "Stored":
        """So many indices along one axis, or as many of them as there are."""
        length = max(0, min(length, self.shape[axis] - start))
        return self._replace(
            start=self.start + start * self.stride[axis] * ITEM_BYTES[self.dtype],
            shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]),
            loaded=None if self.loaded is None else self.loaded.narrow(axis, start, length),
        )


def check_dtype(dtype: str, name: str, where: object) -> None:
    if dtype not in _OF_WEIGHTS:
        raise UserError(f"{where}: {name} is {dtype}, not {' or '.join(_OF_WEIGHTS)}.")


def damaged(path: Path, kind: str) -> UserError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return UserError(f"{path} is a Git LFS pointer, not the file. Run git lfs pull.")
    return UserError(f"{path} is cut short or is not {kind}. Fetch it again.")
