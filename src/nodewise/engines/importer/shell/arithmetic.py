"""Bash's 64-bit integer arithmetic, in which a value may be unknown (None)."""

import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell.text import HOLE, Text

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

TOKEN = re.compile(
    r"[\w#\U000f0000-\U0010ffff]+|(?:<<|>>|[-+*/%&|^<>=!])=|\*\*|\+\+|--|<<|>>|&&|\|\||\S"
)
NAME = re.compile(r"[A-Za-z_]\w*", re.A)
ASSIGNMENT = re.compile(r"(<<|>>|[-+*/%&|^])?=")
LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**"]
PRECEDENCE = {symbol: level for level, row in enumerate(LEVELS) for symbol in row.split()}


class Invalid(Exception):
    """An expression that bash refuses."""


def divide(left: int, right: int) -> int:
    if not right:
        raise Invalid("it divides by zero")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise Invalid("its exponent is negative")
    return pow(base, exponent, 2**64)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "|": operator.or_, "^": operator.xor, "&": operator.and_, "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge, "+": operator.add,
    "-": operator.sub, "*": operator.mul, "/": divide, "%": lambda a, b: a - b * divide(a, b),
    "<<": lambda a, b: a << (b % 64), ">>": lambda a, b: a >> (b % 64), "**": _power,
}  # fmt: skip


def _wrap(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


class Calculator:
    def __init__(self, machine: "Machine", text: Text, unknown: list[str]) -> None:
        """The names of whatever cannot be known are added to `unknown`."""
        self.machine, self.line, self.unknown = machine, text.line, unknown
        self.tokens: list[str] = TOKEN.findall(text.chars)[::-1]
        machine.reading.spend(len(self.tokens) / 2)
        # False in an operand that is skipped, and None in one that may be.
        self.is_live: bool | None = True

    def result(self) -> int | None:
        value = self._list() if self.tokens else 0
        if self.tokens:
            raise Invalid("it is not whole-number arithmetic")
        return value

    def _next(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def _take(self, token: str) -> bool:
        return self._next() == token and bool(self.tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise Invalid(f"it lacks a {token}")

    def _list(self) -> int | None:
        value = self._conditional()
        while self._take(","):
            value = self._conditional()
        return value

    def _only_if(self, condition: bool | None, read: Callable[[], int | None]) -> int | None:
        was_live = self.is_live
        self.is_live = False if False in (was_live, condition) else was_live and condition
        with self.machine.reading.deeper():
            value = read()
        self.is_live = was_live
        return value

    def _conditional(self) -> int | None:
        value = self._binary(0)
        if not self._take("?"):
            return value
        first = self._only_if(None if value is None else value != 0, self._list)
        self._expect(":")
        second = self._only_if(None if value is None else value == 0, self._conditional)
        return None if value is None else first if value else second

    def _binary(self, level: int) -> int | None:
        with self.machine.reading.deeper():
            left = self._unary()
            while PRECEDENCE.get(self._next(), -1) >= level or self._next() in ("++", "--"):
                if self._next() in ("++", "--"):
                    self.tokens += self.tokens.pop()
                    continue
                symbol = self.tokens.pop()
                if symbol in ("&&", "||"):
                    left = self._logical(left, symbol)
                else:
                    right = self._binary(PRECEDENCE[symbol] + (symbol != "**"))
                    left = self._apply(symbol, left, right)
            return left

    def _logical(self, left: int | None, symbol: str) -> int | None:
        decisive = symbol == "||"
        is_needed = None if left is None else bool(left) != decisive
        right = self._only_if(is_needed, lambda: self._binary(PRECEDENCE[symbol] + 1))
        sides = [None if side is None else bool(side) for side in (left, right)]
        return int(decisive) if decisive in sides else None if None in sides else int(not decisive)

    def _apply(self, symbol: str, left: int | None, right: int | None) -> int | None:
        if left is None or right is None or self.is_live is False:
            return None
        return _wrap(OPERATIONS[symbol](left, right))

    def _unary(self) -> int | None:
        token = self.tokens.pop() if self.tokens else ""
        if token in ("++", "--") and NAME.fullmatch(self._next()):
            self.tokens[-1:] = ["1", f"{token[0]}=", self._next()]
            return self._variable(self.tokens.pop(), self._unary)
        if token in ("-", "+", "!", "~", "++", "--"):
            with self.machine.reading.deeper():
                value = self._unary()
            if value is None:
                return None
            return _wrap({"-": -value, "!": int(not value), "~": ~value}.get(token, value))
        if token == "(":
            value = self._list()
            self._expect(")")
            return value
        if HOLE.search(token):
            self.unknown += self.machine.reading.names(token)
            return None
        return self._variable(token, self._conditional) if NAME.fullmatch(token) else _number(token)

    def _variable(self, name: str, operand: Callable[[], int | None]) -> int | None:
        key = "0"
        if self._take("["):
            index = self._list()
            self._expect("]")
            key = "" if index is None else str(index)
        if self._next() in ("++", "--"):
            value = self._read(name, key)
            self._write(name, key, self._apply(self.tokens.pop()[0], value, 1))
            return value
        if not (match := ASSIGNMENT.fullmatch(self._next())):
            return self._read(name, key)
        self.tokens.pop()
        value = operand()
        if match[1]:
            value = self._apply(match[1], self._read(name, key), value)
        self._write(name, key, value)
        return value

    def _read(self, name: str, key: str) -> int | None:
        variable = self.machine.state.variables.get(name)
        if self.is_live is False:
            return None
        if variable is None or not key.isdigit() or (key != "0" and not variable.is_counted):
            self.unknown.append(name)
            return None
        text = variable.items.get(key, Text.at("", self.line))
        return Calculator(self.machine, text, self.unknown).result()

    def _write(self, name: str, key: str, value: int | None) -> None:
        if self.is_live is False:
            return
        text = Text.at(str(value), self.line)
        if value is None or not self.is_live:
            text = self.machine.reading.hole(f"${{{name}}}", self.line, self.unknown or [name])
        self.machine.variables.set(name, text, key if key.isdigit() else None)


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    try:
        if len(token) > 80 or "_" in token or not token.isascii():
            raise ValueError
        if base:
            return _wrap(int(digits, int(base)))
        return _wrap(int(token, 16 if token[:2] in ("0x", "0X") else 8 if token[:1] == "0" else 10))
    except ValueError:
        raise Invalid("it is not whole-number arithmetic") from None
