"""Read the console log of verl or Megatron-LM, whichever wrote it, in one pass."""

import re
from collections.abc import Iterator
from pathlib import Path

from nodewise.engines.logs.console_log import ConsoleLog
from nodewise.engines.megatron_lm.log import MegatronReader
from nodewise.engines.verl.log import VerlReader
from nodewise.errors import UserError

__all__ = ["ConsoleLog", "read_log"]

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
# Longer lines come in pieces, so that a file with no line ends cannot fill the memory.
_LONGEST_LINE = 1 << 20


def read_log(path: Path) -> ConsoleLog:
    verl, megatron = VerlReader(), MegatronReader()
    for line in _lines(path):
        verl.read(line)
        megatron.read(line)
    # verl comes first: with Megatron as its backend it prints some of Megatron's lines too.
    for reader in (verl, megatron):
        if (log := reader.finish()).steps:
            return log
    if verl.recognised:
        raise UserError(
            f"{path} is a verl log with no timed step (`step:1 - … - timing_s/step:…`). "
            "Let the run finish a step, with `console` in `trainer.logger`."
        )
    if megatron.recognised:
        raise UserError(
            f"{path} is a Megatron-LM log with no timed step (`elapsed time per iteration`). "
            "The last rank prints those: give the last node's log, joined after the first node's."
        )
    raise UserError(
        f"{path} is a console log of neither verl nor Megatron-LM: it has no line such as "
        "`step:1 - timing_s/gen:64.4` or `iteration 1/100 | elapsed time per iteration (ms): …`."
    )


def without_colours(line: str) -> str:
    return _COLOUR.sub("", line) if "\x1b" in line else line


def _lines(path: Path) -> Iterator[str]:
    """Each line without colours and with its line end, which one that was cut short lacks."""
    try:
        # Text mode also ends a line at the carriage return of a progress bar.
        with path.open(encoding="utf-8", errors="replace") as file:
            while line := file.readline(_LONGEST_LINE):
                yield without_colours(line)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
