"""`nodewise init`."""

from pathlib import Path

from nodewise.errors import UserError
from nodewise.pipeline.code import ROOT


def write_starter(folder: Path) -> None:
    target = folder / "config.yaml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write((ROOT / "config" / "starter.yaml").read_text(encoding="utf-8"))
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {target}. Set model.path and data.train, then: nodewise run {target}")
