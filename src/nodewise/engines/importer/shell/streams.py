"""Redirections, which lead to and from the files that the script itself wrote."""

import contextlib
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell.syntax import Redirect
from nodewise.engines.importer.shell.text import Text, join

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

# None stands for output that cannot be known.
type Stream = list[Text | None]


def content(stream: Stream | None, line: int) -> Text | None:
    texts = [text for text in stream or () if text is not None]
    if stream is None or len(texts) < len(stream):
        return None
    return join(texts, texts[0].line if texts else line)


def emit(machine: "Machine", text: Text | None) -> None:
    frame = machine.frame
    if frame.output is not None:
        machine.reading.spend(0, len(text.chars) if text else 0)
        frame.output.append(text if machine.flow.doubt <= frame.doubt else None)


def _key(machine: "Machine", path: str) -> str:
    machine.reading.spend(len(machine.state.files) / 5)
    normal = posixpath.normpath(path)
    return next((key for key in machine.state.files if posixpath.normpath(key) == normal), path)


def read(machine: "Machine", path: Text) -> Text | None:
    return machine.state.files.get(_key(machine, path.chars))


def write(machine: "Machine", path: Text, stream: Stream, is_append: bool) -> None:
    if path.chars.startswith("/dev/") and not path.chars.startswith("/dev/shm/"):
        return
    key, files = _key(machine, path.chars), machine.state.files
    # A program's log is of no interest, unless it lands in a file that is.
    if stream and all(text is None for text in stream) and key not in files:
        return
    texts = [files[key]] if is_append and key in files and files[key].chars else []
    texts += [text or machine.reading.hole(f"$(cat {key})", path.line) for text in stream]
    files[key] = join(texts, texts[0].line if texts else path.line)
    machine.reading.spend(0, len(files[key].chars) // 10)


@contextlib.contextmanager
def redirected(machine: "Machine", redirects: list[Redirect]) -> Iterator[None]:
    frame, target = machine.frame, None
    for redirect in redirects:
        operator, token = redirect.operator, redirect.target
        text = machine.expander.text(token.parts, token.line)
        if operator.startswith("<") and redirect.descriptor in ("", "0"):
            if operator == "<<<":
                text = join([text, Text.at("\n", text.line)], text.line)
            frame = replace(frame, input=[text if "<<" in operator else read(machine, text)])
        elif ">" in operator and redirect.descriptor in ("", "1"):
            if (operator, text.chars) == (">&", "1"):
                continue
            frame = replace(frame, output=[], doubt=machine.flow.doubt)
            is_descriptor = operator == ">&" and (text.chars.isdigit() or text.chars == "-")
            target = None if is_descriptor else (text, ">>" in operator)
    try:
        with machine.within(frame):
            yield
    finally:
        if target and frame.output is not None:
            write(machine, target[0], frame.output, target[1])
