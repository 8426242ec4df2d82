"""Brace expansion: a{b,c} and {1..4}."""

import itertools
import re

from nodewise.engines.importer.shell.reading import Reading
from nodewise.engines.importer.shell.syntax import Literal, Part, Parts
from nodewise.engines.importer.shell.text import Text

RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?")


def _bare(part: Part) -> str:
    return part.text.chars if isinstance(part, Literal) and not part.is_quoted else "\0"


def expand_braces(parts: Parts, reading: Reading) -> list[Parts]:
    opened: list[list[int]] = []
    groups = []
    for index, part in enumerate(parts):
        char = _bare(part)
        if char == "{":
            opened.append([index])
        elif char == "," and opened:
            opened[-1].append(index)
        elif char == "}" and opened:
            groups.append([*opened.pop(), index])
    for marks in sorted(groups):
        reading.spend(len(parts) / 10)
        choices = [parts[start + 1 : end] for start, end in itertools.pairwise(marks)]
        if len(choices) == 1:
            choices = _range("".join(map(_bare, choices[0])), reading)
        if choices:
            before, after = parts[: marks[0]], parts[marks[-1] + 1 :]
            with reading.deeper():
                return [
                    word
                    for choice in choices
                    for word in expand_braces(before + choice + after, reading)
                ]
    return [parts]


def _range(chars: str, reading: Reading) -> list[Parts]:
    if match := re.fullmatch(r"([a-z])\.\.([a-z])", chars, re.I | re.A):
        first, last = ord(match[1]), ord(match[2])
        values = [chr(code) for code in _span(first, last, 1)]
    elif match := RANGE.fullmatch(chars):
        numbers = _span(int(match[1]), int(match[2]), int(match[3] or 1) or 1)
        reading.spend(len(numbers))
        is_padded = any(re.match(r"-?0\d", end) for end in match.groups("")[:2])
        width = max(len(match[1]), len(match[2])) * is_padded
        values = [str(number).zfill(width) for number in numbers]
    else:
        return []
    return [(Literal(Text.at(value, reading.line), True),) for value in values]


def _span(first: int, last: int, step: int) -> range:
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
