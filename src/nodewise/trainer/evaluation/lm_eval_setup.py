"""What a process needs before it imports lm-evaluation-harness."""

import importlib.util
import os
import socket
import sys
import threading
import time
from pathlib import Path

import psutil

from nodewise.cluster.agent import mailbox
from nodewise.core.specs.lm_eval_tasks import INSTALL
from nodewise.errors import UserError

_BUSY_S = 0.1


def use_entry(entry: Path) -> None:
    if not all(map(importlib.util.find_spec, ("lm_eval", "accelerate"))):
        raise UserError(
            f"eval.tasks needs lm-evaluation-harness, which the ranks' Python, {sys.executable} on"
            f" {socket.gethostname()}, lacks. Install it there with: {INSTALL}"
        )
    # The code and word lists that metrics fetch go with the data. Nothing is reported to the hub.
    os.environ["HF_MODULES_CACHE"] = str(entry / "modules")
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    (entry / "nltk").mkdir(exist_ok=True)
    os.environ["NLTK_DATA"] = os.pathsep.join(
        filter(None, [str(entry / "nltk"), os.environ.get("NLTK_DATA")])
    )
    threading.Thread(target=_pulse_while_busy, daemon=True).start()


def _pulse_while_busy() -> None:
    """lm-eval tells nobody of its progress, and a lone rank has no peer to wait for."""
    process, spent = psutil.Process(), 0.0
    while True:
        time.sleep(1)
        before, spent = spent, sum(process.cpu_times()[:2])
        # It estimates errors in processes of their own.
        if spent - before > _BUSY_S or process.children():
            mailbox.report_progress()
