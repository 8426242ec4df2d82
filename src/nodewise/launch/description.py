"""One launch, as the file that every node and rank of it reads."""

from pathlib import Path

from pydantic import Field

from nodewise.specs import Spec, Task


class Launch(Spec):
    task: Task = Field(discriminator="kind")
    ranks_per_node: list[int]
    master_address: str
    master_port: int
    cpus_per_node: int | None


def read_launch(folder: Path) -> Launch:
    return Launch.model_validate_json((folder / "launch.json").read_text(encoding="utf-8"))
