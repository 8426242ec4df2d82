"""Megatron's loader, kept from running code that a checkpoint holds."""

import os
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing


def load_shards(wanted: dict[str, Any], folder: Path, **options: Any) -> Any:
    """torch unpickles the entries that are not tensors with no limits, unless it is forced."""
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    before = {name: os.environ.get(name, "0") for name in forced}
    os.environ.update(forced)
    try:
        return dist_checkpointing.load(wanted, str(folder), **options)
    finally:
        os.environ.update(before)
