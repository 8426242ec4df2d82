import functools
import gc
import os
import shutil
import signal
import socket
import subprocess

import pytest

from nodewise.analysis.tracking.sent import NO_TELEMETRY
from nodewise.cluster.detect import local_accelerator
from nodewise.core.garbage_collection import importing_for_good
from nodewise.trainer.entrypoints.no_compiler import leave_compiler_out
from nodewise.trainer.entrypoints.silence_warnings import silence_warnings
from nodewise.workflow.plan import code_snapshot
from tests.support.commands import wait_until
from tests.support.needs import need

pytest.register_assert_rewrite("tests.support.same_runs")
silence_warnings()
if local_accelerator() == "cpu":
    leave_compiler_out()
os.environ.update(NO_TELEMETRY, HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
for variable in ("MLFLOW_TRACKING_URI", "SLURM_JOB_ID"):
    os.environ.pop(variable, None)
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Ranks outnumber the cores. Gloo's thread spins on a lock if, on waking, it displaces the holder.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# At Python's own 700, the collector takes a twentieth of a worker's time.
gc.set_threshold(20_000)
# No test changes the package, so one reading of its files serves all of this process's plans.
code_snapshot.identify_installation = functools.cache(code_snapshot.identify_installation)

_CORES = os.sched_getaffinity(0)
# The long ones come first, so that short ones are left to even out the workers' ends.
_ORDER = ("lab", "trainer", "workflow", "release", "models", "analysis")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_for_good():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, a file's tests share a worker, and so do all of the lab's."""
    if not hasattr(config, "workerinput"):
        return
    places = {name: place for place, name in enumerate(_ORDER)}

    def package(item):
        return item.path.relative_to(config.rootpath).parts[1]

    items.sort(key=lambda item: places.get(package(item), len(places)))
    for item in items:
        group = "lab" if package(item) == "lab" else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _all_cores_are_left():
    """A worker that stayed bound would slow its later tests, and all that they start."""
    yield
    left = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _CORES)
    assert left == _CORES


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from a family's name to the folder of a tiny model of it."""
    from tests.support import tiny

    return functools.cache(lambda family: tiny.model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def shallow_model(tmp_path_factory):
    """The same with two layers instead of four. A tiny model's time goes by the layer."""
    from tests.support import tiny

    return functools.cache(
        lambda family: tiny.model(tmp_path_factory.mktemp(family), family, num_hidden_layers=2)
    )


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """The same for a vision-language model."""
    from tests.support import tiny_vlms

    return functools.cache(lambda family: tiny_vlms.model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def common(tmp_path_factory, tiny_model):
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("common")
    return {
        "cache_dir": folder / "cache",
        "model.path": tiny_model("llama"),
        "data.train": tiny.write_rows(folder / "train.jsonl", tiny.chats(20)),
        "data.valid": tiny.write_rows(folder / "valid.jsonl", tiny.chats(7, seed=1)),
        "train.steps": 10,
        "train.lr": 2e-3,
        "train.warmup_steps": 2,
        "train.weight_decay": 0.3,
        "cluster.accelerator": "cpu",
        "eval.max_new_tokens": 6,
        "grpo.reward_workers": 1,
    }


@pytest.fixture
def values(common, tmp_path):
    """Config keys for a tiny run, whose results go to a folder of this test's own."""
    return common | {"results_dir": tmp_path / "results"}


@pytest.fixture
def linkless_disk(tmp_path):
    """A real mount without hard links: sshfs, joined to an SFTP server by a pair of sockets."""
    server = "/usr/lib/openssh/sftp-server"
    need(shutil.which("sshfs") and os.path.exists(server) and not os.getuid(), "root and sshfs")
    behind, disk = tmp_path / "behind", tmp_path / "linkless"
    behind.mkdir()
    disk.mkdir()
    options = "passive,disable_hardlink,dir_cache=no"
    # A job's log is reached by a symbolic link with `..`, which newer sshfs refuses by default.
    if "contain_symlinks" in subprocess.getoutput("sshfs -h"):
        options += ",no_contain_symlinks"
    mount = ["sshfs", "-f", "-o", options, f":{behind}", disk]
    ends = zip(([server], mount), socket.socketpair(), strict=True)
    processes = [subprocess.Popen(command, stdin=end, stdout=end) for command, end in ends]
    try:
        wait_until(lambda: disk.is_mount() or processes[1].poll() is not None)
        need(disk.is_mount(), "FUSE, to mount a disk without hard links")
        (disk / "file").touch()
        with pytest.raises(OSError):
            os.link(disk / "file", disk / "link")
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=False)
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=False)
    need(mounted.returncode == 0, "root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
