"""What every spec is, and the files that one names."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class HubFile(Spec):
    kind: Literal["model", "dataset"]
    repo: str
    commit: str
    name: str


class InputFile(Spec):
    """A file and the content it had at submission. A hub file may not have been fetched yet."""

    path: Path
    digest: str
    hub: HubFile | None = None
