"""Real sshd on the network that scripts/lab-bare-hosts describes, with a private disk on each."""

import contextlib
import re
import shlex
import shutil
import time
from pathlib import Path

import pytest
from pytest import approx

from nodewise.core import entry_points
from nodewise.core.storage.files import read_json, read_lines, write_text
from nodewise.models.checkpoints import folders
from tests.support import poison, reference, runs, tiny
from tests.support.commands import finish, wait_until
from tests.support.lab import folder_of

HOSTS = {"cluster__hosts": ["h1", "h2"]}


@pytest.mark.slow
@pytest.mark.ci
def test_it_trains_with_no_network_settings_and_stops_and_resumes_across_private_disks(lab):
    odd, secret = 'it\'s "$(odd)" *', "hf_0123456789abcdef"
    values = lab.tiny_run("bare", f"private/{odd}", **HOSTS, train__steps=150, train__save_every=40)
    values |= {"cluster.devices_per_node": [1, 2], "data.valid": values["data.train"]}
    values |= {"cluster.env": {"ODD": odd, "HF_TOKEN": secret}}
    values |= {"cluster.setup": [f"export MY_SECRET={secret}x; echo $MY_SECRET; cat"]}
    config, folder = lab.config(values), folder_of(values)

    assert "Started" in lab.ask("nodewise", "run", config, "--detach")
    ranks = wait_until(
        lambda: len(found := lab.processes(entry_points.RANK, folder.root)) == 3 and found
    )
    assert [rank.environ()["ODD"] for rank in ranks] == [odd] * 3
    assert lab.ask("nodewise", "status", folder.root).startswith("bare  running")
    stopped = re.search(r"Step (\d+) is saved", lab.ask("nodewise", "stop", config))
    assert 0 < int(stopped[1]) == runs.column(folder, "step")[-1] < 150
    assert not lab.processes(entry_points.AGENT, folder.root)
    assert lab.ask("nodewise", "status", folder.root).startswith("bare  stopped")

    assert f"Resuming after step {stopped[1]}" in finish(lab.start("nodewise", "run", config))
    expected = reference.train(runs.config_of(values))
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert lab.steps_in_mlflow(values) == list(range(1, 151))
    assert folders.last_whole_step(folder.checkpoints) == 150
    assert len(folders.saved_steps(folder.checkpoints)) <= 3
    assert read_json(folder.export / "conversion.json")["logit_difference"] < 1e-5

    preflight, links = read_json(folder.preflight), read_json(folder.links)
    assert [host["chosen"]["GLOO_SOCKET_IFNAME"] for host in preflight["hosts"]] == [
        "bond0.137",
        "bond0.201",
    ]
    assert [rank["host"] for rank in links["ranks"]] == ["h1", "h2", "h2"]
    assert min(links["groups"]["data"][key] for key in ("latency_s", "bus_gb_per_s")) > 0
    assert "(hidden)" in (folder.logs / "train-node1.log").read_text()
    for path in (
        *folder.logs.iterdir(),
        folder.provenance,
        folder.preflight,
        folder.root.parent / "mlflow.db",
    ):
        assert secret.encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_a_run_rolls_back_and_exports_its_best_step_across_private_disks(lab):
    values = lab.tiny_run("spike", "private/results", **HOSTS, train__save_every=5)
    (rows := lab.home / "poisoned").mkdir()
    values |= poison.keys(rows) | {"train.export": "best", "eval.every": 2}
    values["data.valid"] = tiny.write_rows(rows / "valid.jsonl", [poison.chat("q", "axyzw")])
    values |= {"train.warmup_steps": 2, "train.weight_decay": 0.3, "train.keep_checkpoints": 1}
    values["model.path"] = shutil.copytree(values["model.path"], lab.home / "two-templates")
    named = Path(folders.NAMED_TEMPLATES, "tool_use.jinja")
    write_text(values["model.path"] / named, tiny.TEMPLATE)
    folder = folder_of(values)

    said = finish(lab.start("nodewise", "run", lab.config(values)))

    assert (folder.export / named).read_text() == tiny.TEMPLATE
    assert f"The rows of step {poison.POISONED} are passed over: rows.jsonl:" in said
    batches = [batch for batch in range(1, poison.STEPS + 2) if batch != poison.POISONED]
    expected = reference.train(runs.config_of(values), batches=batches)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert lab.steps_in_mlflow(values) == list(range(1, poison.STEPS + 1))
    losses = {x["step"]: x["eval/loss"] for x in read_lines(folder.metrics) if "eval/loss" in x}
    assert (best := min(losses, key=losses.get)) < poison.STEPS
    assert f"The export is step {best}" in said
    assert read_json(folder.eval_metrics)["trained"]["loss"] == approx(losses[best], abs=1e-5)
    assert folders.saved_steps(folder.checkpoints)[0] == best


@pytest.mark.slow
def test_results_that_could_not_be_brought_home_are_fetched_by_the_next_command(lab):
    (rsync := lab.home / "full" / "rsync").parent.mkdir()
    rsync.write_text(
        '#!/bin/sh\ncase "$*" in *--delete*) echo "No space left on device" >&2; exit 11;; esac\n'
        f'exec {shutil.which("rsync")} "$@"\n'
    )
    rsync.chmod(0o755)
    values = lab.tiny_run("stranded", "private/results", **HOSTS)
    config, folder = lab.config(values), folder_of(values)
    hampered = f'PATH="{rsync.parent}:$PATH" nodewise run "{config}"'
    # The first command fails at its last copy, and the second as it fetches what that left.
    for _ in range(2):
        output = finish(lab.start("sh", "-c", hampered), 1)
        assert re.search(r"error: the newest results are on h1 only.* No space left", output)
        assert not folder.export.exists()

    finish(lab.start("nodewise", "run", config))
    assert len(read_json(folder.provenance)["segments"]) == 1
    assert runs.column(folder, "step") == lab.steps_in_mlflow(values) == list(range(1, 13))
    assert (folder.logs / "train-node0.log").read_text().count("step 1/12") == 1


@contextlib.contextmanager
def _firewall(lab):
    """Between the hosts, only the ports below 1024 are open."""
    rule = shlex.split("from 10.201.0.2 to 10.137.0.2 ipproto tcp dport 1024-65534 prohibit")
    lab.ask("ip", "rule", "add", *rule, role="admin")
    try:
        yield
    finally:
        lab.ask("ip", "rule", "del", *rule, role="admin")


def _doctor(lab, status=2, **keys):
    """Training goes through the same checks, before it starts any rank."""
    values = lab.tiny_run("checked", "private/results", **HOSTS | keys)
    return finish(lab.start("nodewise", "doctor", lab.config(values)), status)


def test_an_interface_that_cannot_work_stops_training_before_any_rank_starts(lab):
    values = lab.tiny_run(
        "bond", "private/results", **HOSTS, cluster__env={"NCCL_SOCKET_IFNAME": "bond0"}
    )
    config, started = lab.config(values), time.monotonic()
    output = finish(lab.start("nodewise", "run", config), 2)
    print(f"{time.monotonic() - started:.1f} s")
    assert re.search(
        r"NCCL_SOCKET_IFNAME=bond0 cannot work on h1: it selects bond0, which has only the"
        r" link-local address fe80:.* What works there is"
        r" NCCL_SOCKET_IFNAME==bond0.137 \(10.137.0.2\)",
        output,
    )
    assert "[rank" not in "".join(log.read_text() for log in folder_of(values).logs.glob("train-*"))


def test_a_blocked_port_is_named(lab):
    with _firewall(lab):
        output = _doctor(lab)
    assert re.search(r"cannot reach h1 on port \d+", output)
    assert "bond0.137 has the address 10.137.0.2, which h2 cannot reach" in output
    assert "docker0 has the address 172.17.0.1, as h2 itself has" in output


def test_a_missing_host_is_named(lab):
    assert re.search(r"ssh to h3 failed: .*resolve", _doctor(lab, 1, cluster__hosts=["h1", "h3"]))


def test_a_host_with_another_version_of_a_package_is_named(lab):
    (other := lab.home / "other" / "megatron_core-0.16.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: megatron-core\nVersion: 0.16.1\n")
    output = _doctor(
        lab, cluster__setup=f'[ "$HOSTNAME" = h1 ] || export PYTHONPATH={other.parent}'
    )
    assert re.search(r"differ in megatron-core: 0.21.\d+ on h1; 0.16.1 on h2", output)


@pytest.mark.slow
def test_doctor_measures_the_links_and_warns_of_a_slow_one(lab):
    limit = ("dev", "vlan201", "root", "tbf", "rate", "20mbit", "burst", "32k", "latency", "200ms")
    lab.ask("/usr/sbin/tc", "qdisc", "add", *limit, role="admin")
    try:
        output = _doctor(lab, 0)
    finally:
        lab.ask("/usr/sbin/tc", "qdisc", "del", *limit[:3], role="admin")
    assert "h2: 1 x CPU; interface bond0.201" in output
    speed = re.search(r"the data parallel link among h1, h2 is slow: (\S+) GB/s", output)
    assert float(speed[1]) == approx(20e6 / 8e9, rel=0.4)
