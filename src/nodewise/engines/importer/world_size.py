"""How many nodes a script uses, and how many ranks on each."""

import re
from collections.abc import Iterator, Sequence

from nodewise.engines.importer.find_command import Training, is_unknown_options
from nodewise.engines.importer.shell.script import Script
from nodewise.engines.word import Word

_HOSTS = ("--hostfile", "-hostfile", "--machinefile", "-machinefile", "--host", "-host", "-H")
_TASKS_A_NODE = ("--ntasks-per-node", "--tasks-per-node")


class Size:
    def __init__(self, script: Script, training: Training) -> None:
        self._training, self._launcher = training, training.launcher
        self._env, wrappers = training.command.env, training.command.wrappers
        self._slurm = {option: word for option, word in script.sbatch if word.text}
        self._srun = [w for each in wrappers if each[0].text == "srun" for w in each]
        self._mpi = [
            w for each in wrappers if each[0].text.endswith(("mpirun", "mpiexec")) for w in each
        ]
        self._has_launcher = any(
            re.search("torchrun|distributed|deepspeed|accelerate", w.text) for w in self._launcher
        )

    def nodes(self) -> Word | None:
        """None where nothing suggests more than one."""
        launcher, included = self._launcher, self._included()
        hosts = (
            _option(launcher, *_HOSTS, "--config-file")
            or _option(self._mpi, *_HOSTS)
            or self._slurm.get("--nodelist")
        )
        is_one_host = (
            hosts and hosts is self._slurm.get("--nodelist") and not {*",["} & {*hosts.text}
        )
        found = (
            _option(launcher, "--nnodes", "--num-nodes", "--num-machines"),
            included and Word(str(included.text.count("@") + 1), included.line, included.unknown),
            self._env.get("NNODES"),
            self._slurm.get("--nodes"),
            _option(self._srun, "--nodes", "-N"),
            _share(self._tasks(), self._tasks_a_node()),
            Word("", hosts.line, (hosts.text,)) if hosts and not is_one_host else None,
            *(w for place, w in enumerate(launcher) if is_unknown_options(launcher, place)),
        )
        return _first_known(found)

    def ranks(self) -> Word | None:
        launcher, nodes = self._launcher, self.nodes() or Word("1", 0)
        given = _option(launcher, "--nproc-per-node", "--num-gpus")
        if given and given.text in ("gpu", "auto"):
            given = None
        # These leave no doubt, so the devices that are merely there do not stand in for them.
        if total := _option(launcher, "--num-processes"):
            return _share(total, nodes)
        if (included := self._included()) and ":" in included.text:
            counts = {host.count(",") + 1 for host in included.text.split("@")}
            unknown = included.unknown or (included.text,) * (len(counts) > 1)
            return Word(str(max(counts)), included.line, unknown)
        is_task_a_rank = not self._has_launcher and (
            self._mpi or (self._srun and self._training.framework == "megatron-lm")
        )
        tasks = self._tasks_a_node() or _share(self._tasks(), nodes)
        is_alone = self._training.framework == "swift" and not self._has_launcher
        found = [given, self._env.get("NPROC_PER_NODE"), tasks if is_task_a_rank else None]
        if is_alone:
            # ms-swift starts one rank unless it is told otherwise; the others take every device.
            return _first_known(found) or Word("1", self._training.command.line)
        return _first_known([*found, self.devices()])

    def devices(self) -> Word | None:
        """Those that a node has, whether or not each gets a rank."""
        return next(self._devices(), None)

    def _devices(self) -> Iterator[Word]:
        for kind in ("CUDA", "ASCEND_RT", "HIP"):
            word = self._env.get(f"{kind}_VISIBLE_DEVICES")
            if word and word.text and not word.unknown:
                yield Word(str(len(word.text.strip(", ").split(","))), word.line)
        for option in ("--gres", "--gpus-per-node", "--gpus"):
            if (word := self._slurm.get(option)) and (
                match := re.search(r"(?:^|:)(\d+)$", word.text)
            ):
                nodes = self.nodes() if option == "--gpus" else None
                yield _share(count := Word(match[1], word.line), nodes) or count

    def _included(self) -> Word | None:
        """DeepSpeed's `host:0,1@host:0,1`."""
        return _option(self._launcher, "--include", "-i") if self._has_launcher else None

    def _tasks(self) -> Word | None:
        if self._mpi:
            return _option(self._mpi, "-np", "--np", "-n")
        return _option(self._srun, "--ntasks", "-n") or self._slurm.get("--ntasks")

    def _tasks_a_node(self) -> Word | None:
        if self._mpi:
            return _option(self._mpi, "-npernode", "--npernode", "-N", "-ppn", "--ppn")
        asked = map(self._slurm.get, _TASKS_A_NODE)
        return _option(self._srun, *_TASKS_A_NODE) or next(filter(None, asked), None)


def _share(total: Word | None, parts: Word | None) -> Word | None:
    if total is None or parts is None:
        return None
    if all(re.fullmatch(r"[1-9]\d{0,8}", word.text) for word in (total, parts)):
        each, rest = divmod(int(total.text), int(parts.text))
        if not rest or not each:
            return Word(str(each or 1), total.line)
    unknown = (*total.unknown, *parts.unknown) or (f"how {total.text} divides by {parts.text}",)
    return Word("", total.line, unknown)


def _option(words: list[Word], *names: str) -> Word | None:
    for place, word in reversed(list(enumerate(words))):
        name, equals, value = word.text.partition("=")
        if name.replace("_", "-") in names and (equals or words[place + 1 :]):
            return Word(value, word.line, word.unknown) if equals else words[place + 1]
    return None


def _first_known(words: Sequence[Word | None]) -> Word | None:
    given = [word for word in words if word]
    return next((word for word in given if not word.unknown), given[0] if given else None)
