"""The releases that today's code must stay compatible with, and how to run their own code.

To pin another, add it to `RELEASES`, and copy the newest script in `makers/` under its commit.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.needs import CHECKOUT, need


@dataclass(frozen=True)
class Release:
    commit: str
    # Files of its package that only a job's leader, a node's agent and a rank run.
    job_files: tuple[str, ...]

    def __str__(self):
        return self.commit

    @property
    def maker(self):
        return Path(__file__).parent / "makers" / f"{self.commit}.py"

    def unpack(self, folder):
        """A checkout of it in `folder`."""
        git = ["git", "-C", CHECKOUT]
        known = subprocess.run([*git, "cat-file", "-e", self.commit], capture_output=True)
        need(known.returncode == 0, f"commit {self.commit}, which a shallow clone lacks")
        archive = subprocess.run([*git, "archive", self.commit], capture_output=True, check=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        return folder


RELEASES = [
    Release("e0ecc61", ("pipeline/stages.py", "node/__main__.py", "training/loop.py")),
]


def run_script(script, checkout, request, cwd):
    """The script's JSON reply, with `nodewise` and `tests` taken from `checkout`.

    This environment has today's package installed, which would stand in without a sign. So each
    script lists the files that it imported, as `modules`.
    """
    asked, reply = cwd / "request.json", cwd / "reply.json"
    asked.write_text(json.dumps(request, default=str))
    reply.unlink(missing_ok=True)
    done = subprocess.run(
        [sys.executable, "-P", script, asked, reply],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": f"{checkout / 'src'}{os.pathsep}{checkout}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout
    found = json.loads(reply.read_text())
    modules = found.pop("modules")
    assert modules
    assert [file for file in modules if not Path(file).is_relative_to(checkout / "src")] == []
    return found
