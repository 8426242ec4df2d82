"""The shell script that each node runs: the site's set-up lines, then the node's launcher."""

import shlex
from pathlib import Path

from nodewise.config.schema import Cluster

# Ranks need no network beyond each other, and report to nobody.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def log_path(prefix: Path, node: int) -> Path:
    return Path(f"{prefix}-node{node}.log")


def node_script(cluster: Cluster, folder: Path, code: Path, cache: Path, log_prefix: Path) -> str:
    """The node's number is the script's argument, or else Slurm's number for the task."""
    quote = shlex.quote
    python = quote(str(cluster.python))
    variables = _OFFLINE | ({"CUDA_VISIBLE_DEVICES": ""} if cluster.accelerator == "cpu" else {})
    lines = [
        "#!/bin/bash",
        "nodewise_node=${1:-$SLURM_PROCID}",
        "set --",
        f'exec >>{quote(f"{log_prefix}-node")}"$nodewise_node".log 2>&1',
        "nodewise_fail() {",
        '    echo "cannot start on $HOSTNAME: $1" |',
        f'        tee {quote(str(folder))}/setup-"$nodewise_node"',
        "    exit 2",
        "}",
        "# Snakemake sets these for its own process.",
        "unset OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS GOTO_NUM_THREADS",
        *(
            f"{{ {line}\n}} || nodewise_fail {quote(f'this line of cluster.setup failed: {line}')}"
            for line in cluster.setup
        ),
        f"command -v {python} >/dev/null || nodewise_fail"
        f" {quote(f'there is no {cluster.python}. Set cluster.python.')}",
        f'[ -n "$TRITON_CACHE_DIR" ] || export TRITON_CACHE_DIR={quote(str(cache / "triton"))}',
        "# Packs vary in size, which fragments memory that is allocated in fixed segments.",
        '[ -n "$PYTORCH_ALLOC_CONF$PYTORCH_CUDA_ALLOC_CONF" ] ||'
        " export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        *(f"export {name}={quote(value)}" for name, value in (variables | cluster.env).items()),
        f'export PYTHONPATH={quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        f'exec {python} -P -m nodewise.launch.node {quote(str(folder))} "$nodewise_node"',
    ]
    return "\n".join(lines) + "\n"
