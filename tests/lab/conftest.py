import os
import shutil

import pytest

from tests.support.lab import Lab
from tests.support.needs import need


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    need(os.geteuid() == 0, "root, to start a Slurm cluster in namespaces")
    for program in ("slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd", "sshd", "rsync"):
        need(shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"), program)
    with Lab.running(tmp_path_factory.mktemp("lab")) as running:
        yield running
