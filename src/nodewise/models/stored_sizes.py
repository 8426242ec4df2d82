"""What a model's files tell of its sizes, where config.json leaves them to defaults."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nodewise.core.specs.architecture import Architecture
from nodewise.core.specs.model import ModelSpec
from nodewise.core.specs.outline import Paths
from nodewise.core.specs.verdict import Verdict, verdict_of
from nodewise.core.text_files import read_users_json
from nodewise.errors import UserError
from nodewise.models.checkpoints.weight_files import SHARD_INDEX, safetensors_in
from nodewise.models.hf_config import read_config
from nodewise.models.outline import outline

_OF_A_TOWER = re.compile(r"vision|visual|audio|projector|\bmtp\b")
_LAYER = re.compile(r"\b(?:layers|h|blocks)\.(\d+)\.")


def outline_in(
    folder: Path, config: dict[str, Any], verdict: Verdict | None = None
) -> Architecture:
    """The outline of the model in this folder, whose weights need not be there."""
    known: dict[str, int] = {}
    # What is wrong with the files is for the conversion to say.
    with contextlib.suppress(UserError, OSError, KeyError, TypeError, AttributeError, ValueError):
        known = _stored_sizes(folder, config)
    if verdict:
        known |= {"vocab_size": verdict.vocab_size, "num_hidden_layers": len(verdict.blocks)}
        for heads, size in (verdict.kv_shapes or ())[:1]:
            known |= {"num_key_value_heads": heads, "head_dim": size}
    return outline(config, known)


def as_proven(spec: ModelSpec, with_images: bool = False) -> Architecture:
    """With what its cache entry knows, once it has been converted."""
    model = spec.architecture
    if not (verdict := verdict_of(spec)):
        return model
    verdict = (verdict.with_images if with_images else None) or verdict
    if model.outline and model.outline.guessed:
        with contextlib.suppress(UserError):
            path = spec.assets / "config.json"
            model = read_config(path, lambda config: outline_in(spec.assets, config, verdict))
    paths = Paths(
        **verdict.model_dump(include={"packs", "shares", "has_plain_head"}),
        decodes=verdict.kv_shapes is not None,
        pads_prompts=verdict.kv_shapes is not None or verdict.pads_prompts,
        keeps_scores=not verdict.packs and verdict.attention == "eager",
        context_multiple=1 if verdict.context_refusal else verdict.context_multiple,
        are_proven=True,
    )
    return model.model_copy(update={"paths": paths})


def slower_paths(spec: ModelSpec) -> list[str]:
    """The verdict's warnings. A plan that was made before the conversion has none of them."""
    return verdict.warnings if (verdict := verdict_of(spec)) else []


def _stored_sizes(folder: Path, config: dict[str, Any]) -> dict[str, int]:
    index = read_users_json(folder / SHARD_INDEX)
    files = [folder / name for name in {*index.get("weight_map", {}).values()}]
    files = files or [folder / "model.safetensors"]
    if all(map(Path.exists, files)):
        shapes = {n: tensor.shape for file in files for n, tensor in safetensors_in(file).items()}
        count = sum(map(math.prod, shapes.values()))
        return _of_names(shapes) | _of_shapes(shapes) | {"weights": count}
    facts, element = index["metadata"], 2
    if config.get("dtype", config.get("torch_dtype")) == "float32":
        element = 4
    count = int(facts.get("total_parameters") or facts["total_size"] // element)
    return _of_names(index["weight_map"]) | {"weights": count}


def _of_names(names: Iterable[str]) -> dict[str, int]:
    own = [name for name in names if not _OF_A_TOWER.search(name)]
    layers = {found[1] for name in own if (found := _LAYER.search(name))}
    has_head = any(name.endswith(("lm_head.weight", "embed_out.weight")) for name in own)
    return {"tie_word_embeddings": not has_head} | (
        {"num_hidden_layers": len(layers)} if layers else {}
    )


def _of_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """By the names that most models have from Llama."""

    def rows(module: str, axis: int = 0) -> int:
        own = (n for n in shapes if n.endswith(f"{module}.weight") and not _OF_A_TOWER.search(n))
        return shapes[name][axis] if (name := min(own, default=None)) else 0

    found = {"vocab_size": rows("embed_tokens"), "hidden_size": rows("embed_tokens", -1)}
    found["intermediate_size"] = rows("mlp.down_proj", -1)
    # Only a norm for each head shows how attention's width divides.
    if 0 < (size := rows("q_norm")) < (width := rows("self_attn.o_proj", -1)):
        heads = {"num_attention_heads": width, "num_key_value_heads": rows("self_attn.k_proj")}
        found |= {"head_dim": size} | {name: each // size for name, each in heads.items()}
    return {name: size for name, size in found.items() if size}
