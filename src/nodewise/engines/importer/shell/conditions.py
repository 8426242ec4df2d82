"""test, [ ] and [[ ]], whose answer may be unknown (None)."""

import operator
import re
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell.patterns import Wildcard, search
from nodewise.engines.importer.shell.syntax import Literal, Token
from nodewise.engines.importer.shell.text import Text, quoted

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *NUMERIC}


class _Malformed(Exception):
    pass


def negate(value: bool | None) -> bool | None:
    return None if value is None else not value


def test(machine: "Machine", fields: list[Text]) -> bool | None:
    tokens = [Token((Literal(field, True),), field.chars, field.line) for field in fields]
    return bool(tokens) and Condition(machine, tokens, is_double=False).decide()


class Condition:
    def __init__(self, machine: "Machine", tokens: list[Token], is_double: bool) -> None:
        self.machine, self.reading, self.is_double = machine, machine.reading, is_double
        self.tokens = tokens[::-1]
        self.joiners = ("||", "&&") if is_double else ("-o", "-a")
        self.is_skipped = False

    def decide(self) -> bool | None:
        shown = " ".join(token.written for token in reversed(self.tokens))
        try:
            value = self._joined(0)
            if self.tokens:
                raise _Malformed
        except _Malformed:
            if self.reading.holes(shown):
                return None
            self.reading.note(
                self.reading.line, f"bash refuses the test {quoted(shown)}, so it fails."
            )
            return False
        return value

    def _peek(self, ahead: int = 0) -> str | None:
        return self.tokens[~ahead].written if ahead < len(self.tokens) else None

    def _joined(self, level: int) -> bool | None:
        decisive, was_skipped = level == 0, self.is_skipped
        values = []
        while True:
            values.append(self._primary() if level else self._joined(1))
            if self._peek() != self.joiners[level]:
                break
            self.tokens.pop()
            self.is_skipped |= self.is_double and values[-1] is decisive
        self.is_skipped = was_skipped
        return decisive if decisive in values else None if None in values else not decisive

    def _primary(self) -> bool | None:
        if not self.tokens:
            raise _Malformed
        is_binary = self._peek(1) in BINARY and len(self.tokens) > 2
        token = self.tokens.pop()
        if is_binary:
            symbol, right = self.tokens.pop().written, self.tokens.pop()
            return None if self.is_skipped else self._binary(self._text(token), symbol, right)
        if token.written in ("!", "(") and self.tokens:
            with self.reading.deeper():
                if token.written == "!":
                    return negate(self._primary())
                value = self._joined(0)
            if self._peek() != ")":
                raise _Malformed
            self.tokens.pop()
            return value
        if re.fullmatch("-[a-zA-Z]", token.written) and self.tokens:
            operand = self.tokens.pop()
            return None if self.is_skipped else self._unary(token.written, self._text(operand))
        return None if self.is_skipped else negate(self._is_empty(self._text(token)))

    def _text(self, token: Token) -> Text:
        return self.machine.expander.text(token.parts, token.line)

    def _is_empty(self, text: Text) -> bool | None:
        is_empty = self.reading.is_empty(text)
        if is_empty and text.chars:
            self.reading.note(self.reading.line, f"{text.chars} is taken to be unset.")
        return is_empty

    def _unary(self, symbol: str, text: Text) -> bool | None:
        if symbol in ("-z", "-n"):
            is_empty = self._is_empty(text)
            return is_empty if symbol == "-z" else negate(is_empty)
        if symbol == "-v" and text.chars.isidentifier():
            variable = self.machine.state.variables.get(text.chars)
            self.reading.assumptions += not variable
            return (
                bool(variable and variable.items) if not variable or variable.is_counted else None
            )
        if symbol in ("-e", "-f") and text.chars in self.machine.state.files:
            return True
        return None if text.chars else False

    def _binary(self, left: Text, symbol: str, token: Token) -> bool | None:
        pieces = self.machine.expander.pattern(token.parts)
        right = Text.at("".join(text.chars for text, _ in pieces), token.line)
        if symbol in ("=", "==", "!="):
            if left.chars and right.chars:
                is_equal = Wildcard(pieces, self.reading).matches(left)
            elif left.chars or not right.is_known:
                is_equal = self._is_empty(left if left.chars else right)
            else:
                is_equal = Wildcard(pieces, self.reading).matches(left)
            return negate(is_equal) if symbol == "!=" else is_equal
        if symbol == "=~":
            groups = search(pieces, left, self.reading)
            unknown = [self.reading.hole("${BASH_REMATCH[@]}", token.line, ["BASH_REMATCH"])]
            values = unknown if groups is None else [Text.at(g, token.line) for g in groups]
            self.machine.variables.set_array("BASH_REMATCH", values, token.line, groups is not None)
            return None if groups is None else bool(groups)
        if not left.is_known or not right.is_known or symbol in ("-nt", "-ot", "-ef"):
            return None
        if symbol in "<>":
            return left.chars < right.chars if symbol == "<" else left.chars > right.chars
        numbers = [self._number(left), self._number(right)]
        return None if None in numbers else bool(NUMERIC[symbol](*numbers))

    def _number(self, text: Text) -> int | None:
        if self.is_double:
            return self.machine.expander.number(text)
        if not re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", text.chars):
            raise _Malformed
        return int(text.chars)
