"""Decides whether a generated answer is the reference's."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def is_correct(completion: str, reference: str) -> bool:
    """A reference with a final answer is graded on that alone; any other on its whole text."""
    completion, reference = (text.rpartition("</think>")[2] for text in (completion, reference))
    expected = _final_answer(reference)
    if expected is None and not _NUMBER.fullmatch(reference.strip()):
        return _plain(completion) == _plain(reference)
    expected = (expected or reference).strip()
    given = _final_answer(completion)
    if not _NUMBER.fullmatch(expected):
        return "".join(_plain(given or completion).split()) == "".join(_plain(expected).split())
    numbers = _NUMBER.findall(completion)[-1:] if given is None else _NUMBER.findall(given)
    return [_value(number) for number in numbers] == [_value(expected)]


def _final_answer(text: str) -> str | None:
    """What follows GSM8K's `####`, or stands in the last `\\boxed{}`."""
    if marked := re.findall(r"(?m)^\s*####[ \t]*(\S.*)\s*\Z", text):
        return str(marked[-1])
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:place]
    return None


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")
