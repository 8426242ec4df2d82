"""Which launcher is taken, and what it is given. No real Slurm is called."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from nodewise.cluster import launch
from nodewise.cluster.detect import resolve_cluster
from nodewise.cluster.launchers import ssh
from nodewise.cluster.launchers.base import LocalLauncher
from nodewise.cluster.launchers.env import NodeRank, node_rank_from_env
from nodewise.cluster.launchers.remote import HostUnreachable
from nodewise.cluster.shell_functions import FIND_MODULES, save_exported_functions
from nodewise.cluster.slurm import allocation
from nodewise.core.config.sections.cluster import Cluster
from nodewise.errors import UserError
from tests.support import runs
from tests.support.programs import stand_in

_TRAINER = {"PET_NODE_RANK": "1", "PET_NNODES": "2", "PET_NPROC_PER_NODE": "8"}
_PET_MASTER = {"PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": "29500"}
_MASTER = {"MASTER_ADDR": "job-node-0-0.job", "MASTER_PORT": "29500", "RANK": "1"}


def _resolved(monkeypatch, variables, **keys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return resolve_cluster(Cluster(accelerator="cpu", **keys), False, None, dry_run=True)


@pytest.mark.parametrize(
    "more",
    [_PET_MASTER, _MASTER | {"WORLD_SIZE": "16"}, _PET_MASTER | _MASTER | {"PET_NNODES": "2:2"}],
)
def test_kubeflows_pods_are_nodes(more, monkeypatch):
    cluster = _resolved(monkeypatch, _TRAINER | more, nodes=2, devices_per_node=8)
    assert cluster.launcher == "env"
    assert node_rank_from_env(cluster) == NodeRank(1, "job-node-0-0.job", 29500)


@pytest.mark.parametrize(
    ("count", "said"), [("2", "PET_NNODES is 2, but cluster.nodes is 1"), ("1:2", "a whole number")]
)
def test_kubeflows_pods_never_train_apart(count, said, monkeypatch):
    with pytest.raises(UserError, match=said):
        _resolved(monkeypatch, _TRAINER | _PET_MASTER | {"PET_NNODES": count})


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ({}, "slurm"),
        ({"SLURMD_NODENAME": "g1"}, "local"),
        ({"SLURMD_NODENAME": "g1", "SLURM_STEP_NUM_TASKS": "1"}, "local"),
        ({"SLURMD_NODENAME": "g1", "SLURM_STEP_NUM_TASKS": "8"}, "slurm"),
        ({"SLURMD_NODENAME": "g2", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5"}, "local"),
    ],
)
def test_one_node_of_an_allocation_needs_a_step_from_the_login_node_or_from_one_of_its_tasks(
    variables, launcher, monkeypatch
):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "g1"}
    assert _resolved(monkeypatch, job | variables).launcher == launcher


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"srun_args": "--ntasks=8"}, "must leave out --ntasks"),
        ({"srun_args": ["-N2"]}, "must leave out -N"),
        ({"srun_args": "--mpi=pmix python"}, "python is none"),
        ({"srun_args": "--comment 'a"}, "No closing quotation"),
        ({"srun_args": "--container-image a", "image": "b.sif"}, "each name a container"),
    ],
)
def test_srun_options_that_cannot_work_are_refused(keys, said, tmp_path):
    with pytest.raises(UserError, match=said):
        runs.config_of(
            {"results_dir": tmp_path, "model.path": "m", "data.train": "d"}
            | {f"cluster.{key}": value for key, value in keys.items()}
        )


def test_cpu_work_gets_only_the_container_and_on_the_login_node_not_even_that(monkeypatch):
    launched = []
    monkeypatch.setattr(launch, "launch", lambda task, cluster, *_: launched.append(cluster))
    options = ["--container-image 'a b.sqsh' --gpu-bind=none"]
    cluster = _resolved(monkeypatch, {}, launcher="slurm", srun_args=options)
    launch.launch_on_local_cpu(None, cluster, None, None, None)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    launch.launch_on_local_cpu(None, cluster, None, None, None)
    assert [(each.launcher, each.python) for each in launched] == [
        ("local", sys.executable),
        ("slurm", "python3"),
    ]
    assert launched[1].srun_args == ["'--container-image=a b.sqsh'"]


def test_modules_that_no_function_brings_along_are_set_up_at_their_first_use(tmp_path):
    (init := tmp_path / "l mod" / "init").mkdir(parents=True)
    (init / "bash").write_text('echo set up; module() { echo "module $*"; }')
    script = f"{FIND_MODULES}\necho first; module load a; module load b"
    output = subprocess.check_output(["bash", "-c", script], env={"MODULESHOME": str(init.parent)})
    assert output == b"first\nset up\nmodule load a\nmodule load b\n"


def test_a_cpu_job_knows_the_functions_that_its_batch_shell_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_greet%%", "() { echo hello; }")
    save_exported_functions(tmp_path)
    monkeypatch.delenv("BASH_FUNC_greet%%")
    (script := tmp_path / "preprocess" / "node.sh").parent.mkdir()
    script.write_text("greet")
    (channel,) = LocalLauncher(Cluster()).start(script)
    with channel.send, channel.receive:
        output = channel.receive.read()
    channel.end()
    assert output == b"hello\n"


_LIKE = "64|500000|gpu:h100:8(S:0-1)|ib,rack2"


@pytest.mark.parametrize(
    ("asked", "other", "is_spare"),
    [
        ("", f"idle|{_LIKE}", True),
        ("Features=ib", f"allocated|{_LIKE}", True),
        ("", "idle~|1K|500000|gpu:h100:8|(null)", True),
        ("Reservation=empty", f"idle|{_LIKE}", True),
        ("", f"drained|{_LIKE}", False),
        ("", f"idle*|{_LIKE}", False),
        ("", f"reserved|{_LIKE}", False),
        ("Reservation=ours", f"idle|{_LIKE}", False),
        ("ExcNodeList=c", f"idle|{_LIKE}", False),
        ("ReqNodeList=a,b", f"idle|{_LIKE}", False),
        ("Features=ib&rack1", f"idle|{_LIKE}", False),
        ("", "idle|64|500000|gpu:a100:8|ib", False),
        ("", "idle|64|400000|gpu:h100:8|ib", False),
        ("", "idle|16|500000|gpu:h100:8|ib", False),
    ],
)
def test_a_spare_is_a_node_that_the_job_could_be_given(
    asked, other, is_spare, tmp_path, monkeypatch
):
    job = f"{asked} Partition=p NodeList=a,b ExcNodeList=(null) MinCPUsNode=32 MinMemoryNode=400G"
    scontrol = f"""case $2-$3 in job-*) echo '{job}';; hostnames-*) echo $3 | tr , '\\n';;
        *-ours) echo Nodes=a,b;; *-empty) echo 'Nodes=(null)';; esac"""
    own = "allocated|64|500000|gpu:h100:8(S:0)|ib,rack1"
    sinfo = f"echo 'a|{own}'; echo 'b|{own}'; echo 'c|{other}'"
    stand_in(monkeypatch, tmp_path, scontrol=scontrol, sinfo=sinfo)
    assert allocation.has_spare("7", "b") == is_spare


def test_a_failed_copy_back_says_where_the_results_are_however_short_the_run(monkeypatch, tmp_path):
    def copy(*_):
        raise HostUnreachable("the disk is full")

    monkeypatch.setattr(ssh, "copy_back_results", copy)
    launcher, warnings = ssh.SshLauncher(Cluster(accelerator="cpu", hosts=["h1"])), []
    launcher._task = SimpleNamespace(run=None, output=tmp_path)
    for copies, warned in ((0, 0), (1, 0), (1, 1), (1, 1)):
        if copies:
            launcher.start_copy_back(warnings.append)
        with pytest.raises(HostUnreachable, match=r"on h1 only.*same command.*disk is full"):
            launcher.finish_copy_back()
        assert len(warnings) == warned
    assert "on h1 only, and will be fetched again: the disk is full" in warnings[0]
