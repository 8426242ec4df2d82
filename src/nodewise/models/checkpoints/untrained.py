"""Tensors that no run trains, which go from a model to its exports as they are. No torch here.

They are those of a multi-token prediction head, which Hugging Face files have as further layers. A
converted model keeps them beside its weights. A run's checkpoints only name that model.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from nodewise.core.specs.architecture import Architecture
from nodewise.core.storage.files import read_json, write_json
from nodewise.core.storage.manifest import Manifest
from nodewise.core.text_files import read_users_json
from nodewise.errors import UserError
from nodewise.models.checkpoints import folders
from nodewise.models.checkpoints.stored_forms import SCALES, is_untrained
from nodewise.models.checkpoints.tensor_location import Stored
from nodewise.models.checkpoints.weight_files import SHARD_INDEX, safetensors_in

FOLDER = "untrained"
_POINTER = "untrained.json"


class Untrained:
    """Those that go with the checkpoints in `root`, which may be a converted model."""

    def __init__(self, root: Path) -> None:
        self.tensors: dict[str, Stored] = {}
        if holder := _holder(root):
            self._manifest = Manifest(holder)
            self._manifest.check_quickly()
            for path in sorted((holder / FOLDER).glob("*.safetensors")):
                self._manifest.check(path, 0, 1)
                self.tensors |= (own := safetensors_in(path))
                self._manifest.check(path, 0, min(tensor.start for tensor in own.values()))

    def checked(self, name: str) -> Stored:
        own = self.tensors[name]
        self._manifest.check(own.path, own.start, own.stop)
        return own


def point_to_untrained(entry: Path, assets: Path) -> None:
    """For a run's checkpoints, whose model is the cache's `entry`."""
    if (entry / FOLDER).is_dir():
        write_json(assets / _POINTER, {"model": str(entry)})
    else:
        (assets / _POINTER).unlink(missing_ok=True)


def _holder(root: Path) -> Path | None:
    if (root / FOLDER).is_dir():
        return root
    if not (pointer := root / folders.ASSETS / _POINTER).exists():
        return None
    entry = Path(read_json(pointer)["model"])
    # The results may have moved, with the cache in them. An entry is named by its content.
    moved = (above / "cache" / "models" / entry.name for above in root.absolute().parents)
    if found := next((own for own in (entry, *moved) if (own / FOLDER).is_dir()), None):
        return found
    raise UserError(
        f"the multi-token prediction head of {root} was kept in {entry}, which is gone. Run the"
        f" rule `convert` with the run's config to have it again, or delete {pointer} to do"
        " without it."
    )


def stored_names(source: Path, is_megatron: bool) -> Iterable[str]:
    """Enough of a model's tensor names to hold the untrained ones, as far as its files are here."""
    if is_megatron:
        return Untrained(source.parent).tensors
    if (single := source / "model.safetensors").exists():
        return safetensors_in(single)
    return list(read_users_json(source / SHARD_INDEX).get("weight_map", ()))


def untrained_warnings(names: Iterable[str], model: Architecture) -> list[str]:
    own = [name for name in names if is_untrained(name, model) and not name.endswith(SCALES)]
    layers = sorted({re.sub(r"(\.\d+\.).*", r"\1*", name) for name in own})
    if not layers:
        return []
    return [
        f"the {len(own)} tensors of the multi-token prediction head, {' and '.join(layers)}, are"
        " not trained. Exports have them as they were, so it may fit a trained model less well"
    ]
