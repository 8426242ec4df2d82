"""What one reading of a script accumulates: notes, holes, and the work done so far."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nodewise.engines.importer.shell.text import FIRST_HOLE, HOLE, Text, refusal
from nodewise.engines.word import Word

# A step is about as dear as expanding one word. Long launch scripts take a few thousand.
MAX_STEPS = 150_000
CHARACTERS_PER_STEP = 100
MAX_DEPTH = 64


@dataclass(frozen=True)
class Hole:
    written: str
    names: tuple[str, ...]
    # It stands for a variable that nothing set, which is empty unless the user sets it.
    is_unset: bool
    # It is known to hold something.
    is_filled: bool


class Reading:
    def __init__(self) -> None:
        self.notes: dict[tuple[int, str], None] = {}
        # Counts the decisions that rest on the user having set and passed nothing.
        self.assumptions = 0
        self.line = 1
        self.source = ""
        self._holes: list[Hole] = []
        self._marks: dict[Hole, str] = {}
        self._steps = 0.0
        self._depth = 0

    def note(self, line: int, sentence: str) -> None:
        self.notes[max(line, 1), self.show(sentence)] = None

    def spend(self, steps: float = 1, characters: int = 0) -> None:
        self._steps += steps + characters / CHARACTERS_PER_STEP
        if self._steps > MAX_STEPS:
            raise refusal(
                self.line, f"following the script takes over {MAX_STEPS:,} steps", self.source
            )

    @contextlib.contextmanager
    def deeper(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise refusal(
                self.line, f"this nests or recurses more than {MAX_DEPTH} levels deep", self.source
            )
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def hole(
        self,
        written: str,
        line: int,
        names: Iterable[str] = (),
        is_unset: bool = False,
        is_filled: bool = False,
    ) -> Text:
        written = self.show(written)
        hole = Hole(written, tuple(dict.fromkeys(names)) or (written,), is_unset, is_filled)
        if hole not in self._marks:
            self.spend(2)
            self._marks[hole] = chr(FIRST_HOLE + len(self._holes))
            self._holes.append(hole)
        return Text.at(self._marks[hole], line)

    def holes(self, chars: str) -> list[Hole]:
        return [self._holes[ord(mark) - FIRST_HOLE] for mark in HOLE.findall(chars)]

    def names(self, chars: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for hole in self.holes(chars) for name in hole.names))

    def show(self, chars: str) -> str:
        self.spend(0, len(chars) + sum(len(hole.written) + 20 for hole in self.holes(chars)))
        return HOLE.sub(lambda mark: self._holes[ord(mark[0]) - FIRST_HOLE].written, chars)

    def word(self, text: Text) -> Word:
        self.spend(0.3)
        return Word(self.show(text.chars), text.line, self.names(text.chars))

    def is_empty(self, text: Text) -> bool | None:
        """Whether it is empty when the user sets nothing, or None if that cannot be told."""
        if HOLE.sub("", text.chars) or any(hole.is_filled for hole in self.holes(text.chars)):
            return False
        if not all(hole.is_unset for hole in self.holes(text.chars)):
            return None
        self.assumptions += bool(text.chars)
        return True
