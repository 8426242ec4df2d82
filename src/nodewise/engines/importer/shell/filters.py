"""What the small programs that scripts compute with would print, or None if that is unknown."""

import posixpath
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell.escapes import unescape
from nodewise.engines.importer.shell.text import HOLE, Text, join

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

INTEGER = re.compile(r"-?[0-9]{1,18}")
FORMAT = re.compile(r"%%|%(-?\d{0,3})([sd])|%|[^%]+")


def _unescaped(text: Text) -> Text:
    pieces = re.finditer(r"[^\n]+|\n", text.chars)
    return join((Text.at(unescape(p[0]), text.lines[p.start()]) for p in pieces), text.line)


def echo(arguments: list[Text], line: int) -> Text:
    count = 0
    while count < len(arguments) and re.fullmatch("-[neE]+", arguments[count].chars):
        count += 1
    flags, rest = "".join(flag.chars for flag in arguments[:count]), arguments[count:]
    text = join(rest, rest[0].line if rest else line, " ")
    text = _unescaped(text) if "e" in flags else text
    return text if "n" in flags else join([text, Text.at("\n", line)], text.line)


def printf(machine: "Machine", arguments: list[Text], line: int) -> Text | None:
    if not arguments:
        return None
    form, values, pieces = _unescaped(arguments[0]), arguments[:0:-1], []
    while True:
        left = len(values)
        for match in FORMAT.finditer(form.chars):
            machine.reading.spend(1, len(match[0]))
            if match[0] == "%":
                return None
            if not match[2]:
                pieces.append(form.cut(match.start() + (match[0] == "%%"), match.end()))
                continue
            value = values.pop() if values else Text.at("0" * (match[2] == "d"), line)
            if (match[1] or match[2] == "d") and not value.is_known:
                return None
            if match[2] == "d":
                if not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value.chars):
                    return None
                value = Text.at(match[0] % int(value.chars), line)
            elif match[1]:
                value = Text.at(match[0] % value.chars, line)
            pieces.append(value)
        if not values or len(values) == left:
            return join(pieces, line)


def _expr(machine: "Machine", words: list[str], _: str | None) -> str | None:
    if not words or not all(
        re.fullmatch(rf"{INTEGER.pattern}|[-+*/%()]|[<>!]=|[<>]", w) for w in words
    ):
        return None
    # Unlike the shell, expr reads 010 as ten.
    source = " ".join(str(int(word)) if INTEGER.fullmatch(word) else word for word in words)
    value = machine.expander.number(Text.at(source, machine.reading.line))
    return None if value is None else f"{value}\n"


def _bc(machine: "Machine", words: list[str], data: str | None) -> str | None:
    if words or data is None or not re.fullmatch(r"[\d +*/()-]+\n", data):
        return None
    return _expr(machine, re.findall(r"\d+|\S", data), None)


def _basename(_: "Machine", words: list[str], __: str | None) -> str | None:
    if len(words) not in (1, 2) or words[0].startswith("-"):
        return None
    name = posixpath.basename(words[0].rstrip("/")) or words[0][:1]
    return f"{name.removesuffix(''.join(words[1:])) or name}\n"


def _dirname(_: "Machine", words: list[str], __: str | None) -> str | None:
    if len(words) != 1 or words[0].startswith("-"):
        return None
    folder = posixpath.dirname(words[0].rstrip("/")).rstrip("/")
    return f"{folder or ('/' if words[0].startswith('/') else '.')}\n"


def _seq(machine: "Machine", words: list[str], _: str | None) -> str | None:
    separator = "\n"
    if words and words[0].startswith("-s"):
        glued = words[0][2:]
        separator, words = glued or "".join(words[1:2]), words[1 if glued else 2 :]
    if not 1 <= len(words) <= 3 or not all(map(INTEGER.fullmatch, words)):
        return None
    first, last = int(words[0]) if words[1:] else 1, int(words[-1])
    if not (step := int(words[1]) if words[2:] else 1):
        return None
    numbers = range(first, last + (1 if step > 0 else -1), step)
    machine.reading.spend(len(numbers), len(numbers) * len(separator))
    return separator.join(map(str, numbers)) + "\n" * bool(numbers)


def _wc(_: "Machine", words: list[str], data: str | None) -> str | None:
    if data is None or words not in (["-l"], ["-w"]):
        return None
    return f"{data.count('\n') if words == ['-l'] else len(data.split())}\n"


def _tr(_: "Machine", words: list[str], data: str | None) -> str | None:
    if data is None or len(words) != 2:
        return None
    old, new = map(unescape, words)
    if old == "-d" and len(new) == 1:
        return data.replace(new, "")
    return data.replace(old, new) if len(old) == len(new) == 1 else None


def _awk(_: "Machine", words: list[str], data: str | None) -> str | None:
    """Only the idiom that counts the devices in a list."""
    if data is None or not re.fullmatch(r"-F ?, \{ ?print NF ?\}", " ".join(words)):
        return None
    return "".join(f"{row.count(',') + bool(row)}\n" for row in data.splitlines())


FILTERS: dict[str, Callable[["Machine", list[str], str | None], str | None]] = {
    "awk": _awk, "basename": _basename, "bc": _bc, "dirname": _dirname, "expr": _expr,
    "seq": _seq, "tr": _tr, "wc": _wc,
}  # fmt: skip


def output(machine: "Machine", name: str, arguments: list[Text], data: Text | None) -> Text | None:
    words = [argument.chars for argument in arguments]
    if name not in FILTERS or any(map(HOLE.search, words)):
        return None
    result = FILTERS[name](machine, words, data.chars if data and data.is_known else None)
    return None if result is None else Text.at(result, machine.reading.line)
