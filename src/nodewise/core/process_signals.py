"""What ends a process of a job, and what does not."""

import ctypes
import signal
import sys

# The signals that say that a job's time is nearly up.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def die_with_parent() -> None:
    """Nothing may outlive whatever holds the run's lock, however that was killed."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def ignore_stop_signals() -> None:
    """Slurm sends them to every process of a job. The agent alone acts on them."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
