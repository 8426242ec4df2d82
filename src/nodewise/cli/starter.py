"""`nodewise init` and `nodewise schema`."""

import json
import shlex
from pathlib import Path

from nodewise.core.config.json_schema import json_schema
from nodewise.core.storage.files import write_json
from nodewise.errors import UserError
from nodewise.workflow.plan.code_snapshot import ROOT

_SCHEMA = "nodewise.schema.json"


def write_starter(folder: Path) -> None:
    target = folder / "config.yaml"
    starter = (ROOT / "config" / "starter.yaml").read_text(encoding="utf-8")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(f"# yaml-language-server: $schema=./{_SCHEMA}\n{starter}")
        write_json(folder / _SCHEMA, json_schema())
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {target}, and {_SCHEMA} beside it for your editor.")
    print(f"Set model.path and data.train, then: nodewise run {shlex.quote(str(target))}")


def show_schema() -> None:
    print(json.dumps(json_schema(), indent=2))
