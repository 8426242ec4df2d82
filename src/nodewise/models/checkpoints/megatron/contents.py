"""Reads a checkpoint of either format, and checks that it is the model that it is said to be."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nodewise.core.specs.architecture import Architecture
from nodewise.core.text_files import read_text
from nodewise.errors import UserError
from nodewise.models.checkpoints.megatron.distributed import read_distributed
from nodewise.models.checkpoints.megatron.legacy import read_per_rank
from nodewise.models.checkpoints.megatron.settings import (
    check_settings,
    names_rotary_base,
    vocabulary_multiple,
)
from nodewise.models.checkpoints.megatron.shards import Contents, usual_name
from nodewise.models.checkpoints.tensor_location import check_dtype
from nodewise.models.checkpoints.torch_archive import Pickles
from nodewise.models.weight_map import EMBEDDING, HEAD, check_tensors, fused_tensors

# More spare rows than this are tokens, unless the run is known to have padded further.
_PADDING = 1024


def read_contents(folder: Path, model: Architecture, pickles: Pickles) -> Contents:
    """No tensor's bytes are read. A tied head that was saved counts as a copy of the embedding."""
    with _refusing_odd_values(folder):
        return _checked_contents(folder, model, pickles)


@contextlib.contextmanager
def _refusing_odd_values(folder: Path) -> Iterator[None]:
    """A pickle may hold anything in any place, such as a list where a setting is a number."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"{folder} holds a value that Megatron would not have saved ({type(error).__name__}:"
            f" {error!s:.100}). If it is damaged, copy it again."
        ) from None


def _checked_contents(folder: Path, model: Architecture, pickles: Pickles) -> Contents:
    read = read_distributed if (folder / ".metadata").exists() else read_per_rank
    contents = read(folder, pickles)
    ours = {usual_name(tensor.name): tensor.name for tensor in fused_tensors(model)}
    tensors = {ours.get(name, name): copies for name, copies in contents.tensors.items()}
    settings = contents.settings or _verls_settings(folder)
    if not tensors:
        raise UserError(f"{folder} holds no model, at most its optimizer. Look beside it for one.")
    check_settings(settings, model, folder)
    if model.tie_word_embeddings and EMBEDDING in tensors:
        tensors[EMBEDDING] += tensors.pop(HEAD, [])

    found = {name: copies[0].shape for name, copies in tensors.items()}
    for name in sorted(found.keys() & {EMBEDDING, HEAD}):
        # Training pads the vocabulary so that it divides among tensor parallel ranks.
        rows = found[name][0] if found[name] else 0
        if not 0 <= rows - model.vocab_size < max(_PADDING, vocabulary_multiple(settings) or 0):
            raise UserError(
                f"{folder}: {name} has {rows} rows, but config.json has a vocab_size of"
                f" {model.vocab_size}. If the model is the right one, set it to {rows} in a copy."
            )
        found[name] = (model.vocab_size, *found[name][1:])
    check_tensors({t.name: t.shape for t in fused_tensors(model)}, found, str(folder))
    for name, copies in tensors.items():
        for copy in copies:
            check_dtype(copy.dtype, name, folder)
            if copy.shape != copies[0].shape:
                raise UserError(f"{folder}: the copies of {name} differ in shape.")
            if not copy.is_covered:
                raise UserError(f"{folder} lacks part of {name}.")
    return Contents(tensors, settings)


def doubts(contents: Contents, model: Architecture, folder: Path, is_named: bool) -> Iterator[str]:
    """What could not be checked. A config.json that came with the checkpoint is taken on trust."""
    settings = contents.settings
    if is_named and not names_rotary_base(settings):
        what = "RoPE settings" if "num_layers" in settings else "heads, norms or RoPE settings"
        yield f"{folder} does not record its {what}, so config.json's are taken unchecked"
    spare = contents.tensors[EMBEDDING][0].shape[0] - model.vocab_size
    if spare >= (vocabulary_multiple(settings) or _PADDING):
        yield (
            f"{folder} has {spare} embedding rows beyond vocab_size, more than padding explains."
            " They are dropped, so if tokens were added, name a model that has them"
        )
    if settings.get("spec") not in (None, ["local"]):
        with _refusing_odd_values(folder):
            spec = str(settings["spec"])
        yield f"{folder} was built by the layer spec {spec}, whose maths is unchecked"


def _verls_settings(folder: Path) -> dict[str, Any]:
    """verl saves no `args`, but its TransformerConfig, above `dist_ckpt` or `model/dist_ckpt`."""
    for above in folder.absolute().parents[:2] if folder.name == "dist_ckpt" else ():
        if (path := above / "transformer_config.json").exists():
            try:
                return dict(json.loads(read_text(path)))
            except (ValueError, TypeError):
                raise UserError(f"{path} is not a JSON object. Copy it again.") from None
    return {}
