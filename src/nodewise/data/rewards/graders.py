"""The built-in rewards. A grader judges the answer alone, wherever in the text it stands."""

import logging
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?{_DECIMAL}(?:/(?=0*[1-9])\d+)?")
_HASHES = re.compile(rf"(?m)(?:^[ \t]*####[ \t]*(\S.*)|####[ \t]*({_NUMBER.pattern})\.?)\Z")
_TEXT = r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}"
# From the ways in which LaTeX writes a plain number, with or without a unit, to that number.
_SPELLINGS = [
    (r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})", ","),
    ("\u2212", "-"),
    (r"\\([$%])", r"\1"),
    (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    (rf"{_TEXT}(?:\^\{{?\d\}}?)?", r" \1 "),
    (r"\^\{?\\circ\}?|\\[,;!() ]", " "),
]


class Grade(NamedTuple):
    correct: bool
    # Whether the answer was marked as the final one, and whether one was found at all.
    marked: bool
    parsed: bool


def gsm8k(completion: str, reference: str) -> Grade:
    """The marked number, or else the last in the text."""
    if (expected := number_in(reference)) is None:
        raise ValueError(f"the reference {reference[-60:]!r} does not end in a marked number")
    if (given := final_answer(completion)) is None:
        numbers = _NUMBER.findall(_respelled(_said(completion)))[-1:]
        return Grade(list(map(_value, numbers)) == [expected], False, bool(numbers))
    numbers = _NUMBER.findall(given := _respelled(given))
    # Any LaTeX that is left makes it another number, as with a root or a multiple of pi.
    return Grade(
        list(map(_value, numbers)) == [expected] and "\\" not in given, True, bool(numbers)
    )


def math(completion: str, reference: str) -> Grade:
    """Equal as mathematics. This can take for ever, so only a worker with a deadline calls it."""
    from math_verify import parse, verify

    def expressions(text: str, is_bare: bool) -> list[object]:
        """A bare answer is a formula, unless it has words: then the formula is among them."""
        if is_bare and not re.search(
            r"(?<![\\a-zA-Z])[a-zA-Z]{3,}", re.sub(r"\{\w+\}|" + _TEXT, "", text)
        ):
            return parse(f"\\boxed{{{text.strip().strip('$')}}}", **options)
        return parse(text, **options) or (parse(f"\\boxed{{{text}}}", **options) if is_bare else [])

    # It warns that we have turned off its own timeouts, which only work on a main thread.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    options: dict[str, Any] = {"parsing_timeout": None, "raise_on_error": True}
    if not (expected := expressions(final_answer(reference) or _said(reference), True)):
        raise ValueError(f"math-verify cannot read the reference {reference[-60:]!r}")
    given = final_answer(completion)
    found = expressions(given or _said(completion), given is not None)
    return Grade(verify(expected, found, timeout_seconds=None), given is not None, bool(found))


def match(completion: str, reference: str) -> Grade:
    """A number as `gsm8k` grades it; any other answer by its text."""
    if number_in(reference) is not None:
        return gsm8k(completion, reference)
    expected, given = final_answer(reference), final_answer(completion)
    texts = _plain(given or _said(completion)), _plain(expected or _said(reference))
    if expected:
        return Grade(len({t.replace(" ", "") for t in texts}) == 1, bool(given), bool(texts[0]))
    return Grade(texts[0] == texts[1], True, bool(texts[0]))


GRADERS: dict[str, Callable[[str, str], Grade]] = {"gsm8k": gsm8k, "math": math, "match": match}
BUILT_IN = (*GRADERS, "format")


def is_well_formed(completion: str) -> bool:
    """The `format` reward: at most one think block, closed, and then a marked answer."""
    thoughts = completion.count("<think>"), completion.count("</think>")
    return thoughts in ((0, 0), (0, 1), (1, 1)) and final_answer(completion) is not None


def final_answer(text: str) -> str | None:
    """What follows a closing `####`, or stands in the last `\\boxed{}` or `<answer>` element."""
    text = _said(text).rstrip()
    marked = _HASHES.search(text)
    # A last line of words may be a Markdown heading, so a box counts for more.
    if marked and (_NUMBER.match(marked[1] or marked[2]) or "\\boxed{" not in text):
        return marked[1] or marked[2]
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:place].strip() or None
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return (inside.strip() or None) if opened else None


def number_in(reference: str) -> Fraction | None:
    """The reference's final answer, or the whole of it, if that is a number."""
    text = _respelled(final_answer(reference) or _said(reference)).strip()
    return _value(text) if _NUMBER.fullmatch(text) else None


def _said(text: str) -> str:
    """Without the think block, which runs to the end if it was never closed."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _respelled(text: str) -> str:
    for pattern, plain in _SPELLINGS:
        text = re.sub(pattern, plain, text)
    return text


def _value(number: str) -> Fraction:
    above, _, below = number.replace(",", "").replace("$", "").partition("/")
    # Python refuses to read integers of thousands of digits.
    return Fraction(above[:1000]) / int(below[:1000] or 1)


def _plain(text: str) -> str:
    return " ".join(re.sub(_TEXT, r"\1", text).casefold().split()).rstrip(".")
