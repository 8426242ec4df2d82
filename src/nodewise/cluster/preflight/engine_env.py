"""What a node finds out about the environment of another framework's trainer."""

import json
import os
import subprocess
import sys

from nodewise.cluster.preflight.host_info import HostInfo

# What must be importable. Megatron-LM is often not installed, but lies beside its script.
_MODULES = {"swift": "swift", "llamafactory": "llamafactory", "verl": "verl ray", "megatron-lm": ""}
_COMPARED = "torch transformers ms-swift llamafactory verl ray megatron-core deepspeed vllm"
_INSPECT_SCRIPT = """
import importlib.metadata as m, importlib.util, json, sys
def version(name):
    try:
        return m.version(name)
    except m.PackageNotFoundError:
        return None
absent = [name for name in sys.argv[1].split() if not importlib.util.find_spec(name)]
print(json.dumps([absent, {name: version(name) for name in sys.argv[2].split()}]))
"""


def interpreter(given: str | None) -> str:
    return os.path.expanduser(given or sys.executable)  # noqa: PTH111


def with_engine_info(host: HostInfo, name: str, python: str | None, entry: str | None) -> HostInfo:
    python = interpreter(python)
    command, fault = [python, "-c", _INSPECT_SCRIPT, f"torch {_MODULES[name]}", _COMPARED], None
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        absent, versions = json.loads(answer.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        absent, versions = [], {}
        fault = f"{python} is no Python 3.9 or newer that can be run. Change engine.python."
    if absent:
        fault = (
            f"{python} lacks {', '.join(absent)}. Point engine.python at an environment that has"
            f" the trainer, such as one made from envs/{name}.txt."
        )
    if entry and entry.endswith(".py") and not os.access(entry, os.R_OK):
        fault = f"engine.entry, {entry}, cannot be read."
    packages = host.packages | {f"the engine's {n}": version for n, version in versions.items()}
    return host.model_copy(update={"packages": packages, "engine_fault": fault})
