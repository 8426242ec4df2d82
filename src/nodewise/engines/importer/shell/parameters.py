"""$NAME, and ${NAME} with its operators."""

import re
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell.patterns import Wildcard
from nodewise.engines.importer.shell.syntax import Literal, Parameter, Parts
from nodewise.engines.importer.shell.text import ARGUMENT, Text, join

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

# Every shell has these, so a default for one is never taken.
ALWAYS_SET = {
    "0", "$", "!", "?", "-", "BASH_SOURCE", "HOME", "HOSTNAME", "PATH", "PWD", "RANDOM", "SECONDS",
    "USER",
}  # fmt: skip


class Parameters:
    def __init__(self, machine: "Machine", part: Parameter) -> None:
        self.machine, self.reading, self.part = machine, machine.reading, part
        self.name, self.line = part.name, part.line
        subscript = part.subscript[0] if part.subscript and len(part.subscript) == 1 else None
        self.selector = subscript.text.chars if isinstance(subscript, Literal) else part.name
        self.is_list = self.selector in ("@", "*")
        self.is_counted = True

    def expand(self) -> Text | list[Text] | Parts:
        """One value, the elements of an array, or the operand to expand in their place."""
        part = self.part
        if part.prefix == "!" and not self.is_list:
            target = join(self._values(), self.line)
            if not re.fullmatch(r"[A-Za-z_]\w*|\d{1,9}", target.chars, re.A):
                return self._unknown(target)
            self.name = target.chars
        values = self._values()
        if part.prefix == "#":
            return self._length(values)
        if part.prefix == "!" and self.is_list:
            variable = self.machine.state.variables.get(self.name)
            if not variable or not self.is_counted:
                return self._unknown(*values)
            values = [Text.at(key, self.line) for key in variable.items]
        if part.operator[-1:] in tuple("-=?+"):
            if (chosen := self._default(values)) is not None:
                return chosen
        elif part.operator == ":" and self.is_list:
            values = self._slice(values)
        elif part.operator:
            values = [self._edit(value) for value in values]
        if self.selector == "@" or (self.is_list and not part.is_quoted):
            return [value if value.line else Text.at(value.chars, self.line) for value in values]
        text = join(values, self.line, self.machine.expander.separators[:1])
        # A string of arguments is best shown where it was written; a lone value, where it is used.
        is_arguments = ARGUMENT.match(text.chars) or re.search(r"\s", text.chars)
        return text if is_arguments and 0 not in text.lines else Text.at(text.chars, self.line)

    def _unknown(self, *causes: Text, is_unset: bool = False) -> Text:
        names = [name for cause in causes for name in self.reading.names(cause.chars)]
        return self.reading.hole(self.part.written, self.line, names or [self.name], is_unset)

    def _values(self) -> list[Text]:
        state, name = self.machine.state, self.name
        if name in ("@", "*", "#") or (name.isdigit() and int(name)):
            arguments = state.arguments
            self.is_counted = not any("@" in self.reading.names(a.chars) for a in arguments)
            self.reading.spend(len(arguments) / 5)
            if name in ("@", "*"):
                return list(arguments)
            if not self.is_counted:
                return [self._unknown()]
            if name == "#":
                self.reading.assumptions += state.is_open
                return [Text.at(str(len(arguments)), self.line)]
            found = list(arguments[int(name) - 1 : int(name)])
            return found or ([self._unknown(is_unset=True)] if state.is_open else [])
        if name == "?" and self.machine.status.is_true is not None:
            # Only whether it is zero is tracked, and a failed test gives 1.
            return [Text.at(str(int(not self.machine.status.is_true)), self.line)]
        variable = state.variables.get(name)
        if name == "IFS" and not variable:
            return [Text.at(" \t\n", self.line)]
        if not variable:
            self.is_counted = False
            return [self._unknown(is_unset=name not in ALWAYS_SET)]
        self.is_counted = variable.is_counted
        if self.is_list:
            return list(variable.items.values())
        key: str | None = "0"
        if self.part.subscript and name == self.part.name:
            key = self.machine.variables.key(name, self.part.subscript, self.line)
            if key is None or not variable.is_counted:
                return [self._unknown()]
        return [variable.items[key]] if key in variable.items else []

    def _length(self, values: list[Text]) -> Text:
        text = join(values, self.line)
        if not (self.is_counted if self.is_list else text.is_known):
            return self._unknown(text)
        return Text.at(str(len(values) if self.is_list else len(text.chars)), self.line)

    def _default(self, values: list[Text]) -> Text | Parts | None:
        """What takes the place of the value, if anything does."""
        part, text = self.part, join(values, self.line)
        assumptions = self.reading.assumptions
        is_missing = self.reading.is_empty(text)
        # A default is the script's own answer to an unset variable, so nothing is assumed.
        self.reading.assumptions = assumptions
        if not part.operator.startswith(":") and self.name in self.machine.state.variables:
            is_missing = None if is_missing is None and not self.is_counted else not values
        elif not part.operator.startswith(":") and values and text.is_known:
            is_missing = False
        if is_missing is None:
            return self._unknown(text)
        if part.operator.endswith("+"):
            return () if is_missing else part.operand
        if not is_missing:
            return None
        if part.operator.endswith("-"):
            return part.operand
        if part.operator.endswith("?"):
            self.reading.note(self.line, f"The script stops here unless {self.name} is set.")
            value = self.reading.hole(f"${{{self.name}}}", self.line, [self.name])
        else:
            value = self.machine.expander.text(part.operand, self.line)
        if self.name.isidentifier() and not part.subscript:
            self.machine.variables.set(self.name, value)
        return value

    def _bounds(self, size: int) -> tuple[int, int] | None:
        text = self.machine.expander.text(self.part.operand, self.line)
        colon = text.chars.find(":")
        start = self.machine.expander.number(text if colon < 0 else text.cut(0, colon))
        length = size if colon < 0 else self.machine.expander.number(text.cut(colon + 1))
        if start is None or length is None:
            return None
        start = start if start >= 0 else size + start if start >= -size else size
        return start, start + length if length >= 0 else max(size + length, 0)

    def _slice(self, values: list[Text]) -> list[Text]:
        if self.name in ("@", "*"):
            values = [self.reading.hole("$0", self.line, "0"), *values]
        bounds = self._bounds(len(values))
        return values[slice(*bounds)] if bounds and self.is_counted else [self._unknown(*values)]

    def _edit(self, value: Text) -> Text:
        operator, chars, expander = self.part.operator, value.chars, self.machine.expander
        self.reading.spend(1, len(chars))
        if not value.is_known or operator in ("@", "*"):
            holes = self.reading.holes(chars)
            return self._unknown(
                value, is_unset=len(chars) == len(holes) == 1 and holes[0].is_unset
            )
        if operator == ":":
            bounds = self._bounds(len(chars))
            return value.cut(*bounds) if bounds else self._unknown()
        if operator[0] in "^,":
            end = len(chars) if len(operator) == 2 else 1
            head = chars[:end].upper() if operator[0] == "^" else chars[:end].lower()
            return self._unknown() if self.part.operand else Text.at(head + chars[end:], self.line)
        pieces = expander.pattern(self.part.operand)
        pattern = Wildcard(pieces, self.reading)
        if not pattern.is_known:
            return self._unknown(*(text for text, _ in pieces))
        if operator[0] in "#%":
            lengths = pattern.lengths(chars, backwards=operator[0] == "%") or [0]
            length = lengths[-1 if len(operator) == 2 else 0]
            return value.cut(length) if operator[0] == "#" else value.cut(0, len(chars) - length)
        return self._replace(value, pattern, expander.text(self.part.replacement, self.line))

    def _replace(self, value: Text, pattern: Wildcard, new: Text) -> Text:
        operator, chars = self.part.operator, value.chars
        if operator in ("/#", "/%"):
            if not (lengths := pattern.lengths(chars, backwards=operator == "/%")):
                return value
            if operator == "/#":
                return join([new, value.cut(lengths[-1])], value.line)
            return join([value.cut(0, len(chars) - lengths[-1]), new], value.line)
        pieces: list[Text] = []
        start = at = 0
        while at < len(chars) and (operator == "//" or not pieces):
            length = max(pattern.lengths(chars, at), default=0)
            if length:
                pieces += [value.cut(start, at), new]
                start = at + length
            at += length or 1
        return join([*pieces, value.cut(start)], value.line)
