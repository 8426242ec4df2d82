import os
import shutil
import subprocess

import pytest

from tests.support.commands import link_checkout
from tests.support.needs import CHECKOUT, SHARED_DATA, need

SCRIPT = CHECKOUT / "scripts" / "slurm-lab"


class Lab:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"

    def start(self, *command, role="run"):
        return subprocess.Popen(
            [SCRIPT, role, self.folder, *map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def ask(self, *command, role="run"):
        output = (process := self.start(*command, role=role)).communicate(timeout=60)[0]
        assert process.returncode == 0, output
        return output

    def jobs(self):
        """Every job that Slurm knows, oldest first, as `scontrol` describes it."""
        lines = self.ask("scontrol", "--oneliner", "show", "jobs").splitlines()
        jobs = [dict(w.split("=", 1) for w in line.split() if "=" in w) for line in lines]
        return [job for job in jobs if job]


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    need(os.geteuid() == 0, "root, to start a Slurm cluster in namespaces")
    for program in ("slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd"):
        need(shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"), program)
    lab = Lab(tmp_path_factory.mktemp("lab"))
    readable = [path for path in [SHARED_DATA] if path.exists()]
    subprocess.run([SCRIPT, "up", lab.folder, *readable], check=True)
    try:
        link_checkout(lab.home)
        yield lab
    finally:
        subprocess.run([SCRIPT, "down", lab.folder], check=True)
