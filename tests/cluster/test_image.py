"""Real Apptainer. The image is nearly empty, and borrows this host's Python through binds."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nodewise.core.storage.run_folder import RunFolder
from tests.support import runs
from tests.support.commands import nodewise
from tests.support.needs import need


@pytest.fixture
def image(tmp_path):
    """Its folder, and the arguments that make it whole."""
    need(shutil.which("apptainer"), "apptainer")
    (recipe := tmp_path / "image.def").write_text(
        # As the images of NVIDIA and others do, it sets variables that the job sets too.
        "Bootstrap: scratch\n%environment\n    export PYTHONPATH=/its ODD=its\n"
    )
    root, borrowed = tmp_path / "an image", {sys.prefix, sys.base_prefix}
    subprocess.run(["apptainer", "--silent", "build", "--sandbox", root, recipe], check=True)
    shutil.copy("/etc/passwd", root / "etc")
    for top in filter(Path.exists, map(Path, ("/usr", "/bin", "/lib", "/lib64"))):
        if top.is_symlink():
            (root / top.name).symlink_to(top.readlink())
        else:
            borrowed.add(str(top))
    (root / "python").write_text(
        f'#!/bin/sh\necho "inside: $ODD ${{PYTHONPATH##*:}}"\nexec {sys.executable} "$@"\n'
    )
    (root / "python").chmod(0o755)
    return root, [word for path in sorted(borrowed) for word in ("--bind", path)]


@pytest.mark.slow
def test_every_stage_runs_inside_the_image_and_gets_values_as_text(image, values, tmp_path):
    odd, (root, binds) = "a 'b' $(c) \"d\", $HOME", image
    # Nothing but what nodewise binds is visible of the run's own folders.
    values |= {"cluster.image": root, "cluster.image_args": [*binds, "--contain", "--no-privs"]}
    values |= {"cluster.python": "/python", "cluster.env": {"ODD": odd}}
    # A name with a variable in it is refused unless that folder exists.
    (results := tmp_path / "it's, $odd: so").mkdir()
    values |= {"results_dir": results, "cache_dir": tmp_path / "cache"}
    values |= {"cluster.nodes": 2, "cluster.launcher": "local"}
    nodewise("run", runs.write_config(tmp_path / "run.yaml", values), cwd=tmp_path)
    folder = RunFolder(results / "run")
    assert runs.column(folder, "step") == list(range(1, 11))
    for name in ("preprocess-node0", "convert-node0", "train-node0", "train-node1"):
        assert f"inside: {odd} /its\n" in (folder.logs / f"{name}.log").read_text()
