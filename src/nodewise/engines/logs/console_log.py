"""What a framework's console log tells, in nodewise's names."""

from dataclasses import dataclass
from typing import Any, Literal

# Work between steps, which `timing_s/step` leaves out.
PAUSES = ("testing", "save_checkpoint")
# Steps that the reader of a running job keeps, to tell what is usual.
REMEMBERED = 50


@dataclass(frozen=True)
class ConsoleLog:
    framework: Literal["verl", "megatron-lm"]
    steps: list[dict[str, float]]  # In order. Of a step that a restart repeats, the last.
    devices: int | None
    settings: dict[str, Any]  # The config keys that the log reveals.
