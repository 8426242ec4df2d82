"""The commands that change the shell or move text about, and are not listed as commands."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell import conditions, filters, streams
from nodewise.engines.importer.shell.expansion import Piece
from nodewise.engines.importer.shell.state import Variable
from nodewise.engines.importer.shell.status import Jump, Status
from nodewise.engines.importer.shell.text import Text, join

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

type Builtin = Callable[["Machine", str, list[Text]], Status]


def _operands(arguments: list[Text]) -> list[Text]:
    return [argument for argument in arguments if not argument.chars.startswith("-")]


def _count(arguments: list[Text]) -> int | None:
    chars = arguments[0].chars if arguments else "1"
    return int(chars) if re.fullmatch("[0-9]{1,9}", chars) else None


def _forget(machine: "Machine", name: str, is_array: bool = False) -> None:
    hole = machine.reading.hole(f"${{{name}}}", machine.reading.line, [name])
    if is_array:
        machine.variables.set_array(name, [hole], hole.line, is_counted=False)
    else:
        machine.variables.set(name, hole)


def _print(machine: "Machine", name: str, arguments: list[Text]) -> Status:
    line = machine.reading.line
    if name == "echo":
        streams.emit(machine, filters.echo(arguments, line))
    elif len(arguments) > 1 and arguments[0].chars == "-v":
        _forget(machine, arguments[1].chars)
        if text := filters.printf(machine, arguments[2:], line):
            machine.variables.set(arguments[1].chars, text)
    else:
        is_marked = bool(arguments) and arguments[0].chars == "--"
        streams.emit(machine, filters.printf(machine, arguments[is_marked:], line))
    return Status.SUCCESS


def _copy(machine: "Machine", name: str, arguments: list[Text]) -> Status:
    stream, paths = list(machine.frame.input or [None]), _operands(arguments)
    flags = [argument.chars for argument in arguments if argument not in paths]
    if name == "tee":
        for path in paths:
            streams.write(machine, path, stream, "-a" in flags or "--append" in flags)
    elif set(flags) - {"-"}:
        stream = [None]
    elif paths:
        stream = [None] if flags else [streams.read(machine, path) for path in paths]
    for text in stream:
        streams.emit(machine, text)
    return Status.EXPECTED


def _test(machine: "Machine", name: str, arguments: list[Text]) -> Status:
    if name == "[":
        if not arguments or arguments[-1].chars != "]":
            machine.reading.note(
                machine.reading.line, "This test has no ] of its own, so it fails."
            )
            return Status.FAILURE
        arguments = arguments[:-1]
    return Status.of(conditions.test(machine, arguments))


def _let(machine: "Machine", _: str, arguments: list[Text]) -> Status:
    values = [0, *(machine.expander.number(argument) for argument in arguments)]
    return Status.of(None if values[-1] is None else values[-1] != 0)


def _jump(machine: "Machine", name: str, arguments: list[Text]) -> Status:
    count = _count(arguments)
    if name in ("break", "continue"):
        raise Jump(name, Status.SUCCESS, count or 1)
    raise Jump(
        name, Status.of(None if count is None else not count) if arguments else machine.status
    )


def _shift(machine: "Machine", _: str, arguments: list[Text]) -> Status:
    state, count = machine.state, _count(arguments)
    if count is None or any("@" in machine.reading.names(a.chars) for a in state.arguments):
        state.arguments = (machine.reading.hole("$@", machine.reading.line, "@"),)
        return Status.UNKNOWN
    if count > len(state.arguments):
        machine.reading.assumptions += state.is_open
        return Status.FAILURE
    state.arguments = state.arguments[count:]
    return Status.SUCCESS


def _set(machine: "Machine", _: str, arguments: list[Text]) -> Status:
    previous = ""
    for index, argument in enumerate(arguments):
        word = argument.chars
        if re.fullmatch(r"[-+]\w*o", previous):
            if word == "allexport":
                machine.state.exports_all = previous[0] == "-"
        elif word == "--" or not word.startswith(("-", "+")):
            machine.state.arguments = tuple(arguments[index + (word == "--") :])
            machine.state.is_open = False
            break
        elif "a" in word:
            machine.state.exports_all = word[0] == "-"
        previous = word
    return Status.SUCCESS


def _unset(machine: "Machine", _: str, arguments: list[Text]) -> Status:
    for operand in _operands(arguments):
        name, bracket, key = operand.chars.removesuffix("]").partition("[")
        old = machine.variables.get(name)
        if arguments[0].chars == "-f":
            machine.state.functions.pop(name, None)
        elif not bracket:
            machine.state.variables[name] = Variable()
        elif key in old.items:
            items = {other: text for other, text in old.items.items() if other != key}
            machine.variables.store(name, replace(old, items=items), operand.line)
        else:
            _forget(machine, name, is_array=True)
    return Status.SUCCESS


def _read(machine: "Machine", builtin: str, arguments: list[Text]) -> Status:
    flags, names, delimiter, line = "", [], "\n", machine.reading.line
    words = [argument.chars for argument in reversed(arguments)]
    while words:
        word = words.pop()
        if not word.startswith("-"):
            names.append(word)
            continue
        flags += word[1:]
        if word[-1] in ("dnNptu" if builtin == "read" else "dnOsu") and words:
            value = words.pop()
            delimiter = value[:1] if word[-1] == "d" else delimiter
    stream = machine.frame.input
    data = streams.content(stream, line)
    is_whole = not delimiter and len(names) == 1 and "r" in flags
    is_plain = data and (is_whole or (data.is_known and ("r" in flags or "\\" not in data.chars)))
    if not (stream and data and is_plain and names) or builtin != "read" or set(flags) - set("rad"):
        for name in names:
            _forget(machine, name, is_array="a" in flags or builtin != "read")
        return Status.UNKNOWN
    machine.reading.spend(0, len(data.chars))
    end = data.chars.find(delimiter or "\0")
    row = data if end < 0 else data.cut(0, end)
    stream[:] = [data.cut(len(row.chars) + 1)]
    fields = machine.expander.split([Piece(row, False, True)], line)
    if "a" in flags:
        machine.variables.set_array(names[0], fields, line, row.is_known)
    elif len(names) == 1:
        blanks = "".join(set(machine.expander.separators) & set(" \t\n"))
        start = len(row.chars) - len(row.chars.lstrip(blanks))
        machine.variables.set(names[0], row.cut(start, len(row.chars.rstrip(blanks))).on(line))
    else:
        for index, name in enumerate(names):
            machine.variables.set(name, join(fields[index : index + 1], line))
        if len(fields) > len(names):
            _forget(machine, names[-1])
    return Status.of(end >= 0)


def _getopts(machine: "Machine", _: str, arguments: list[Text]) -> Status:
    if not machine.state.arguments and len(arguments) <= 2:
        machine.variables.set("OPTIND", Text.at("1", machine.reading.line))
        return Status.FAILURE
    machine.reading.note(machine.reading.line, "getopts is not followed; its options are unknown.")
    for name in ("OPTARG", "OPTIND", *(argument.chars for argument in arguments[1:2])):
        _forget(machine, name)
    return Status.UNKNOWN


def _ask(machine: "Machine", _: str, __: list[Text]) -> Status:
    streams.emit(machine, None)
    return Status.UNKNOWN


BUILTINS: dict[str, Builtin] = {
    **dict.fromkeys((":", "true", "shopt", "trap", "alias", "disown"), lambda *_: Status.SUCCESS),
    **dict.fromkeys(("exit", "return", "break", "continue"), _jump),
    **dict.fromkeys(("read", "mapfile", "readarray"), _read),
    **dict.fromkeys(("type", "hash", "pwd", "jobs"), _ask),
    **dict.fromkeys(("echo", "printf"), _print),
    **dict.fromkeys(("cat", "tee"), _copy),
    **dict.fromkeys(("test", "["), _test),
    "false": lambda *_: Status.FAILURE,
    "wait": lambda *_: Status.EXPECTED,
    "getopts": _getopts,
    "let": _let,
    "set": _set,
    "shift": _shift,
    "unset": _unset,
}
