"""Kills and freezes a run's processes at seeded moments: python -m tests.support.soak, as root.

Every run must end with an unbroken run's weights, and with each step once in its file and MLflow.
"""

import argparse
import collections
import contextlib
import itertools
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from nodewise.core import entry_points
from nodewise.core.storage.files import last_lines, read_json
from nodewise.core.storage.run_folder import RunFolder
from tests.support import runs
from tests.support.commands import finish
from tests.support.lab import ON_SLURM, Lab, folder_of, weights

_STEPS, _HANG_S, _FROZEN_S, _MOMENTS_A_RUN = 300, 15, 5, 5
_HARMS = list(itertools.product(("kill", "freeze"), ("rank", "node", "controller", "leader")))


class Moment(NamedTuple):
    verb: str
    victim: str
    node: int
    during_save: bool
    # How many steps the run makes first.
    steps: int


class Outcome(NamedTuple):
    launcher: str
    moment: Moment
    # Until the run was past the step that it had reached.
    seconds: float


def soak(lab, moments, seed):
    draw, outcomes = random.Random(seed), []
    harms = [harm for _ in range(moments) for harm in draw.sample(_HARMS, len(_HARMS))][:moments]
    waiting = collections.deque(
        Moment(*harm, draw.randrange(2), number % 2 == 0, draw.randint(1, 25))
        for number, harm in enumerate(harms)
    )
    unbroken = _values(lab, "soak", "ssh")
    finish(lab.start("nodewise", "run", lab.config(unbroken)))
    for number, launcher in enumerate(itertools.cycle(("slurm", "ssh"))):
        if not waiting:
            break
        run = _Run(lab, _values(lab, f"soak{number}", launcher), launcher)
        for _ in range(min(_MOMENTS_A_RUN, -(-moments // 2))):
            if waiting and (seconds := run.suffer(waiting[0])) is not None:
                outcomes.append(Outcome(launcher, waiting.popleft(), seconds))
                print(outcomes[-1], flush=True)
        run.finish()
        assert weights(run.values) == weights(unbroken)
        steps = runs.column(run.folder, "step"), lab.steps_in_mlflow(run.values)
        assert steps == (list(range(1, _STEPS + 1)),) * 2
        goodput = read_json(run.folder.state)["goodput"]
        print(
            f"{launcher}: whole, after {run.commands} command(s); goodput {goodput:.0%}", flush=True
        )
    return outcomes


def _values(lab, name, launcher):
    hosts = {"cluster__hosts": ["h1", "h2"], "results": "private/soak"} if launcher == "ssh" else {}
    keys = {"train__steps": _STEPS, "train__save_every": 10, "cluster__hang_timeout": _HANG_S}
    return lab.tiny_run(name, **hosts, **keys)


class _Run:
    def __init__(self, lab, values, launcher):
        self.lab, self.values, self.folder = lab, values, folder_of(values)
        self._on_slurm, self.commands = launcher == "slurm", 0
        self._command = ("nodewise", "run", lab.config(values), *(ON_SLURM * self._on_slurm))
        self._start()

    def _start(self):
        self._process, self.commands = self.lab.start(*self._command), self.commands + 1

    def finish(self):
        finish(self._process)
        assert not self.lab.processes(entry_points.AGENT, self.folder.root)

    def suffer(self, moment):
        """The seconds that it cost, or None if the run ended first."""
        if not (ranks := self._reach(self._step() + moment.steps)):
            return None
        first = ranks[0]
        while moment.during_save and not any(self._seen_by(first).checkpoints.glob(".iter_*")):
            if not first.is_running() or self._step() >= _STEPS:
                return None
        reached, started = self._step(), time.monotonic()
        try:
            self._harm(moment, ranks)
        except psutil.NoSuchProcess:
            return None
        is_fatal = moment.victim in ("rank", "node") or moment[:2] == ("kill", "leader")
        self._reach(reached + 1, unlike=first if is_fatal else None)
        return time.monotonic() - started

    def _harm(self, moment, ranks):
        rank = ranks[moment.node]
        victims = {
            "rank": [rank],
            "node": [rank, rank.parent()],
            "controller": psutil.Process(self._process.pid).children(),
            "leader": self.lab.processes(entry_points.LEADER, self.folder.root),
        }[moment.victim]
        for victim in victims:
            victim.suspend()
        if moment[:2] == ("kill", "node") and self._on_slurm:
            update = ("scontrol", "update", f"NodeName=g{moment.node + 1}", "Reason=soak")
            self.lab.ask(*update, "State=DOWN", role="admin")
            # Refused if the node has already come back by itself.
            self.lab.start(*update, "State=RESUME", role="admin").communicate(timeout=120)
        is_ours = moment.victim in ("controller", "leader")
        time.sleep(_FROZEN_S if moment.verb == "freeze" and is_ours else 0.2)
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                if moment.verb == "kill":
                    victim.kill()
                elif is_ours:
                    victim.resume()
        # nsenter stops when its child does.
        self._process.send_signal(signal.SIGCONT)
        # Only these two need the user, who types the same command again.
        if moment.verb == "kill" and is_ours:
            self._process.wait(300)
            self._start()

    def _ranks(self):
        with contextlib.suppress(psutil.Error, KeyError):
            found = self.lab.processes(entry_points.RANK, self.folder.root)
            return sorted(found, key=lambda rank: rank.environ()["RANK"])
        return []

    def _seen_by(self, rank):
        own = self.folder.root if self._on_slurm else self.folder.remote_folder
        return RunFolder(Path(f"/proc/{rank.pid}/root{own}"))

    def _step(self):
        with contextlib.suppress(OSError, IndexError):
            return last_lines(self._seen_by(self._ranks()[0]).metrics)[-1]["step"]
        return 0

    def _reach(self, step, unlike=None):
        """The two ranks, once they have come so far."""
        deadline = time.monotonic() + 400
        while self._process.poll() is None and not self.folder.export.exists():
            ranks = self._ranks()
            if len(ranks) == 2 and ranks[0] != unlike and step <= self._step() < _STEPS:
                return ranks
            assert time.monotonic() < deadline, f"{self.folder.root} does not reach step {step}"
            time.sleep(0.1)
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    with Lab.running(Path(tempfile.mkdtemp(prefix="soak-")) / "lab") as lab:
        print(f"The cluster's files are in {lab.folder}.", flush=True)
        outcomes = soak(lab, given.moments, given.seed)
    print("| Harm | Times | During a save | Median seconds lost | Most |\n|---|--:|--:|--:|--:|")
    for harm in _HARMS:
        if own := [outcome for outcome in outcomes if outcome.moment[:2] == harm]:
            seconds, saves = [o.seconds for o in own], sum(o.moment.during_save for o in own)
            cells = (len(own), saves, round(statistics.median(seconds)), round(max(seconds)))
            print(f"| {' '.join(harm)} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
