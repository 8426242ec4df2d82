"""`python -m nodewise.ranks LAUNCH_FOLDER`: runs the launch's task as one rank."""

import faulthandler
import importlib
import logging
import os
import sys
import traceback
from pathlib import Path

from nodewise.errors import NodewiseError
from nodewise.launch import failures
from nodewise.launch.description import read_launch
from nodewise.ranks.noise import quieten


def main(folder: Path) -> None:
    faulthandler.enable()
    quieten()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("nodewise").setLevel(logging.INFO)
    status = 0
    try:
        task = read_launch(folder).task
        importlib.import_module(f"nodewise.ranks.{task.kind}").run(task)
    except BaseException as error:
        failures.record(folder, failures.from_exception(error))
        if isinstance(error, NodewiseError):
            print(f"error: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit would join threads and process groups, which wait for peers that may be gone.
    os._exit(status)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
