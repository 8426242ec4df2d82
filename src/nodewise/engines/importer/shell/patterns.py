"""Wildcard patterns and regular expressions, matched in bounded time."""

import re
from collections.abc import Callable

from nodewise.engines.importer.shell.reading import Reading
from nodewise.engines.importer.shell.text import HOLE, Text

type Pieces = list[tuple[Text, bool]]  # each with whether it is quoted

CLASSES = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": r" \t", "digit": "0-9", "lower": "a-z",
    "space": r"\s", "upper": "A-Z", "xdigit": "0-9a-fA-F",
}  # fmt: skip
ELEMENT = re.compile(r"\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]\\]){0,200}+\]|.", re.S)


def _bracket(element: str) -> str:
    def inner(match: re.Match[str]) -> str:
        if match[1]:
            return CLASSES.get(match[1], "")
        return "-" if match[0] == "-" else re.escape(match[0][-1])

    is_negated = element[1] in "!^"
    body = re.sub(r"\[:(\w+):\]|\\.|.", inner, element[1 + is_negated : -1], flags=re.S)
    return f"[{'^' * is_negated}{re.sub('-+', '-', body)}]"


def _source(pieces: Pieces) -> str:
    return "".join(
        re.sub(r"([^\w\s])", r"\\\1", text.chars) if is_quoted else text.chars
        for text, is_quoted in pieces
    )


class Wildcard:
    """Follows every way of matching at once, where a regular expression would backtrack."""

    def __init__(self, pieces: Pieces, reading: Reading) -> None:
        self.reading = reading
        self.is_known = all(text.is_known for text, _ in pieces)
        source = _source(pieces)
        reading.spend(len(source) / 5)
        self.tests = [
            self._test(element) for element in ELEMENT.findall(re.sub(r"(?<!\\)\*+", "*", source))
        ]

    @staticmethod
    def _test(element: str) -> Callable[[str], object] | None:
        if element in "*?":
            return None if element == "*" else bool
        if element[0] != "[" or len(element) == 1:
            return element[-1].__eq__
        try:
            return re.compile(_bracket(element)).match
        except re.error:
            return "".__eq__

    def lengths(self, chars: str, start: int = 0, backwards: bool = False) -> list[int]:
        """The length of each match that begins at `start`, or ends at the end, shortest first."""
        tests = self.tests[::-1] if backwards else self.tests
        places, found = {0}, []
        for length in range(len(chars) - start + 1):
            places |= {at + 1 for at in places if at < len(tests) and not tests[at]}
            self.reading.spend(0.1 + len(places) / 20)
            if len(tests) in places:
                found.append(length)
            if not places or start + length == len(chars):
                break
            char = chars[~length if backwards else start + length]
            places = {
                at + (test is not None)
                for at in places
                if at < len(tests) and ((test := tests[at]) is None or test(char))
            }
        return found

    def matches(self, text: Text) -> bool | None:
        if self.tests == [None]:
            return True
        if not self.is_known or HOLE.search(text.chars):
            return None
        return len(text.chars) in self.lengths(text.chars)


def search(pieces: Pieces, text: Text, reading: Reading) -> list[str] | None:
    """The groups of `=~`: none if it does not match, and None if that cannot be told."""
    source = _source(pieces)
    if not text.is_known or HOLE.search(source) or len(source) > 200:
        return None
    elements = ELEMENT.findall(source)
    shape = "".join(element if len(element) == 1 else "x" for element in elements)
    # Python's matcher backtracks and cannot be interrupted, so its worst case is bounded first.
    worst = (len(text.chars) + 1) ** (len(re.findall(r"[*+{]", shape)) + (shape[:1] != "^"))
    worst *= 2 ** len(re.findall(r"[?|]", shape))
    if worst > 1_000_000 or re.search(r"\)[*+{]|\(\?|[*+?}][*+?{]|\d{4}\}", shape):
        return None
    reading.spend(10 + worst / 1000)
    translated = "".join(_bracket(e) if e[0] == "[" and len(e) > 1 else e for e in elements)
    try:
        match = re.search(translated, text.chars, re.S)
    except (re.error, OverflowError):
        return None
    return [match[0], *match.groups("")] if match else []
