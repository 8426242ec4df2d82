"""How a job tells the controlling process, which may be on another host, what it is doing."""

from pathlib import Path

from pydantic import BaseModel

from nodewise.errors import NodewiseError, UserError
from nodewise.storage.files import write_text


class Status(BaseModel):
    doing: str = ""
    # While training: the metrics file, the step that the job began after, and the last step.
    metrics: Path | None = None
    after: int = 0
    steps: int = 0
    # Lines for the user to see once.
    notes: list[str] = []
    ended: bool = False
    error: str | None = None
    exit_status: int = 0


class StatusBoard:
    def __init__(self, submission: Path, stage: str) -> None:
        self._path = submission / f"status-{stage}.json"
        self._notes: list[str] = []

    def post(self, status: Status) -> None:
        self._notes += status.notes
        write_text(self._path, status.model_copy(update={"notes": self._notes}).model_dump_json())

    def finish(self) -> None:
        self.post(Status(ended=True))

    def fail(self, error: NodewiseError) -> None:
        self.post(Status(ended=True, error=str(error), exit_status=error.exit_status))


def read_statuses(submission: Path) -> list[Status]:
    files = sorted(submission.glob("status-*.json"))
    return [Status.model_validate_json(file.read_text(encoding="utf-8")) for file in files]


def reported_error(submission: Path) -> NodewiseError | None:
    for status in read_statuses(submission):
        if status.error:
            return (UserError if status.exit_status == 2 else NodewiseError)(status.error)
    return None
