"""Stands between the node's agent and another framework's trainer, as one rank."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import deque

from nodewise.cluster import failures
from nodewise.cluster.agent import mailbox
from nodewise.cluster.binding import bind_as_before
from nodewise.cluster.preflight.engine_env import interpreter
from nodewise.cluster.preflight.probe import reserve_port
from nodewise.core import entry_points
from nodewise.core.specs.tasks import DoctorTask, TrainTask
from nodewise.core.storage.files import write_json
from nodewise.engines.runtime import hook
from nodewise.engines.runtime.long_steps import GpuActivity, StepAllowance
from nodewise.engines.runtime.process import EngineProcess
from nodewise.engines.runtime.ray import Ray
from nodewise.engines.runtime.record import EngineRecorder

_LAST_LINES = 25


def run(task: TrainTask) -> None:
    assert task.handover is not None
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Megatron-LM's last rank is the one that prints its steps.
    record = (
        EngineRecorder(task) if rank == (task.handover.log == "megatron-lm") * (world - 1) else None
    )
    if not task.remaining:
        return record.export() if record else None
    server = None if rank else socket.socket(fileno=int(os.environ["NODEWISE_STORE_FD"]))
    # The trainer listens on this port only after its imports, which can take minutes.
    with reserve_port(server) if server else contextlib.nullcontext():
        _check_links(task, rank, server)
        if task.handover.log != "verl":
            bind_as_before(int(os.environ["LOCAL_RANK"]))
            _train(task, dict(os.environ), record)
        elif rank == 0:
            with (ray := Ray(task.run.config)).head():
                _train(task, ray.variables, record)
        elif os.environ["LOCAL_RANK"] == "0":
            Ray(task.run.config).serve()
    return None


def _check_links(task: TrainTask, rank: int, server: socket.socket | None) -> None:
    """In a process of its own, which leaves the device and the port free for the trainer."""
    box, held = mailbox.folder(), [server.fileno()] if server else []
    assert box is not None
    write_json(
        file := box / f"doctor-{rank}.json", DoctorTask(run=task.run).model_dump(mode="json")
    )
    command = [sys.executable, "-P", "-u", "-m", entry_points.RANK, str(file)]
    checking = subprocess.Popen(command, pass_fds=held)
    if server:
        server.close()
    if checking.wait():
        os._exit(1)


def _train(task: TrainTask, variables: dict[str, str], record: EngineRecorder | None) -> None:
    handover, last = task.handover, deque[str](maxlen=_LAST_LINES)
    assert handover is not None
    python = interpreter(task.run.config.engine.python)
    command = [python, hook.__file__, handover.log, handover.entry]
    trainer = EngineProcess([*command, *handover.arguments], handover.variables | variables)
    signal.signal(signal.SIGUSR2, lambda number, _: trainer.signal(number))
    cluster, is_verl = task.run.config.cluster, handover.log == "verl"
    allowance = StepAllowance(task.done, cluster.hang_timeout)
    activity = GpuActivity(cluster.accelerator, cluster.hang_timeout)
    for line in trainer.lines():
        if is_verl and record:
            allowance.tick(record.step)
            activity.tick()
        if line:
            last.append(line.rstrip())
        if record:
            record.read(line) if line else record.on_idle()
        if line is None and mailbox.is_asked_to_save():
            # verl cannot be asked, and falls back on its last checkpoint. The hook asks itself.
            if is_verl:
                return
            if handover.log == "megatron-lm":
                trainer.signal(signal.SIGTERM)
    if trainer.status:
        failure = failures.from_exit(trainer.status, int(os.environ["RANK"]), "\n".join(last))
        if is_verl and failure.kind == "hardware" and cluster.nodes > 1:
            # Ray's driver prints the errors of every node's workers. The check at the next start
            # finds a device that is still broken, on its own node.
            failure = failure.model_copy(update={"kind": "fault"})
        mailbox.post("failure", failure.model_dump_json())
        os._exit(1)
    if record:
        record.close(mailbox.is_asked_to_save())
