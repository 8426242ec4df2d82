"""Turns a word as written into fields, as bash does."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell.arithmetic import Calculator, Invalid
from nodewise.engines.importer.shell.braces import expand_braces
from nodewise.engines.importer.shell.parameters import Parameters
from nodewise.engines.importer.shell.patterns import Pieces
from nodewise.engines.importer.shell.syntax import Arithmetic, Literal, Parameter, Parts, Token
from nodewise.engines.importer.shell.text import Text, join, quoted

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine


@dataclass(frozen=True)
class Piece:
    text: Text
    is_quoted: bool
    is_split: bool = False
    # It is a later element of an array, so it starts a field.
    is_next: bool = False
    # The field that it starts is on its line, not on the line of the word being expanded.
    is_element: bool = False


class Expander:
    def __init__(self, machine: "Machine") -> None:
        self.machine, self.reading = machine, machine.reading

    @property
    def separators(self) -> str:
        variable = self.machine.state.variables.get("IFS")
        return (
            variable.text.chars
            if variable and variable.items and variable.text.is_known
            else " \t\n"
        )

    def fields(self, token: Token) -> list[Text]:
        return [
            field
            for parts in expand_braces(token.parts, self.reading)
            for field in self.split(self._pieces(parts), token.line)
        ]

    def text(self, parts: Parts, line: int) -> Text:
        """Without splitting, as on the right of an assignment."""
        return join((text for text, _ in self.pattern(parts)), line)

    def pattern(self, parts: Parts) -> Pieces:
        pieces: Pieces = []
        for piece in self._pieces(parts):
            if piece.is_next:
                pieces.append((Text.at(" ", piece.text.line), True))
            pieces.append((piece.text, piece.is_quoted))
        return pieces

    def number(self, text: Text, unknown: list[str] | None = None) -> int | None:
        try:
            return Calculator(self.machine, text, [] if unknown is None else unknown).result()
        except Invalid as error:
            shown = quoted(self.reading.show(text.chars))
            self.reading.note(text.line, f"bash cannot work out {shown}: {error}.")
            return None

    def calculate(self, text: Text, written: str) -> Text:
        unknown: list[str] = []
        value = self.number(text, unknown)
        if value is None:
            return self.reading.hole(written, text.line, unknown)
        return Text.at(str(value), text.line)

    def _pieces(self, parts: Parts, is_operand: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for part in parts:
            if isinstance(part, Literal):
                self.reading.spend(0.2, len(part.text.chars))
                pieces.append(Piece(part.text, part.is_quoted, is_operand and not part.is_quoted))
                continue
            with self.reading.deeper():
                values: list[Text] | Text
                if isinstance(part, Parameter):
                    found = Parameters(self.machine, part).expand()
                    if isinstance(found, tuple):
                        empty = [Piece(Text.at("", part.line), True)] * part.is_quoted
                        pieces += self._pieces(found, is_operand=True) or empty
                        continue
                    values = found
                elif isinstance(part, Arithmetic):
                    values = self.calculate(self.text(part.expression, part.line), part.written)
                else:
                    values = self.machine.substitute(part)
            is_list = isinstance(values, list)
            for index, text in enumerate(values if isinstance(values, list) else [values]):
                self.reading.spend(1, len(text.chars))
                pieces.append(Piece(text, part.is_quoted, not part.is_quoted, index > 0, is_list))
        return pieces

    def split(self, pieces: list[Piece], line: int) -> list[Text]:
        separators = self.separators
        blank = "".join(char for char in separators if char in " \t\n") or "\0"
        other = re.escape("".join(char for char in separators if char not in " \t\n") or "\0")
        delimiter = re.compile(f"[{blank}]*+([{other}])[{blank}]*|[{blank}]+")
        fields: list[Text] = []
        current: list[Text] = []

        def finish() -> None:
            if current:
                self.reading.spend(0.3)
                fields.append(join(current, current[0].line))
                current.clear()

        for piece in pieces:
            text, start = piece.text, 0
            if piece.is_next:
                finish()
            if not piece.is_split:
                current.append(text if piece.is_element else text.on(line))
                continue
            for match in delimiter.finditer(text.chars):
                if match.start() > start or match[1]:
                    current.append(text.cut(start, match.start()))
                finish()
                start = match.end()
            if start < len(text.chars):
                current.append(text.cut(start))
        finish()
        return fields
