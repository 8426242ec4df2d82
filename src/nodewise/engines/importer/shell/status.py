"""How a command ends."""

import enum


class Status(enum.Enum):
    SUCCESS = enum.auto()
    FAILURE = enum.auto()
    UNKNOWN = enum.auto()
    # A program run for its work rather than its answer: what follows `&&` is meant to run.
    EXPECTED = enum.auto()

    @staticmethod
    def of(value: bool | None) -> "Status":
        return Status.UNKNOWN if value is None else Status.SUCCESS if value else Status.FAILURE

    @property
    def is_true(self) -> bool | None:
        return {Status.SUCCESS: True, Status.FAILURE: False}.get(self)


class Jump(Exception):
    """exit, return, break or continue, on its way to what it ends."""

    def __init__(self, kind: str, status: Status, levels: int = 1) -> None:
        self.kind, self.status, self.levels = kind, status, levels
