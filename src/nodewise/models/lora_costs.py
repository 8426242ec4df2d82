"""What LoRA adds to each layer and spares it, as far as config.json and the config tell."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nodewise.core.config.schema import Config
from nodewise.core.config.sections.lora import ALL
from nodewise.core.specs.architecture import Architecture
from nodewise.core.specs.outline import LayerOutline
from nodewise.errors import UserError
from nodewise.models.checkpoints.column_tiles import BY_COLUMNS
from nodewise.models.families.base import Shape
from nodewise.models.peft_files import read_peft
from nodewise.models.weight_map import fused_tensors

_EMBEDDINGS, _HEADS = (
    ("embed_tokens", "wte", "word_embeddings", "embed_in"),
    ("lm_head", "embed_out"),
)
# Of an adapter in `lora.init` that cannot be read, which is for the run's plan to report.
_USUAL_RANK = 16


class Tuning(NamedTuple):
    """The `lora` keys, or what `lora.init` has in their place. Modules go by their last word."""

    rank: int
    targets: frozenset[str]
    whole: frozenset[str]

    def trains_embedding(self, model: Architecture) -> bool:
        return not self.whole.isdisjoint(_EMBEDDINGS + _HEADS * model.tie_word_embeddings)

    def trains_head(self, model: Architecture) -> bool:
        return not self.whole.isdisjoint(_HEADS + _EMBEDDINGS * model.tie_word_embeddings)


class AdapterCosts(NamedTuple):
    """Of one layer on one tensor parallel rank, in elements."""

    # Of its adapters; of those of its own matrices that are trained whole; and of the joined
    # copies of the adapters, which a pass on Megatron keeps for its backward pass.
    weights: float = 0
    whole: float = 0
    joined: float = 0
    # For each token: the products with the As, and the inputs that nothing keeps any more. A frozen
    # matrix keeps no input, but an adapter beside it does.
    kept: float = 0
    spared: float = 0
    # For each token, the widths that adapters read and add to.
    inputs: float = 0
    outputs: float = 0


class _Linear(NamedTuple):
    """Matrices that read the same input."""

    parts: Mapping[str, Shape]
    # Whether tensor parallel splits their outputs, and not their input.
    is_column: bool


def tuning_of(config: Config) -> Tuning | None:
    lora = config.lora
    if lora.init:
        with contextlib.suppress(UserError, OSError):
            return _given(lora.init, lora.init.stat().st_mtime_ns)
    if not lora.is_on:
        return None
    return Tuning(
        lora.rank or _USUAL_RANK, _last_words(lora.targets), _last_words(lora.train_whole)
    )


@functools.lru_cache
def _given(folder: Path, _changed: int) -> Tuning:
    found = read_peft(folder)
    whole = _last_words(name.rpartition(".")[0] for name in found.whole)
    return Tuning(found.rank, _last_words(found.linears), whole)


def _last_words(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.rpartition(".")[2] for name in names)


def trained_weights(model: Architecture, tuning: Tuning) -> int:
    has_own_head = tuning.trains_head(model) and not model.tie_word_embeddings
    tables = tuning.trains_embedding(model) + has_own_head
    layers = sum(layer.weights + layer.whole for layer in adapter_costs(model, tuning))
    return int(layers) + tables * model.vocab_size * model.hidden_size


@functools.lru_cache
def adapter_costs(
    model: Architecture, tuning: Tuning, tensor: int = 1, sequence_shards: int = 1
) -> tuple[AdapterCosts, ...]:
    layers = _linears(model)
    known = _last_words(name for own in layers for linear in own for name in linear.parts)
    if ALL in tuning.targets or not tuning.targets <= known:
        # An outline has Llama's names, so with others nothing less than all is sure to be enough.
        tuning = tuning._replace(targets=known)
    is_joined = model.backend == "megatron"
    return tuple(
        summed(_costs(linear, tuning, tensor, sequence_shards, is_joined) for linear in layer)
        for layer in layers
    )


def summed(costs: Iterable[AdapterCosts]) -> AdapterCosts:
    return AdapterCosts(*map(sum, zip(*costs, strict=True)))


def _costs(
    linear: _Linear, tuning: Tuning, tensor: int, sequence_shards: int, is_joined: bool
) -> AdapterCosts:
    by_output, by_input = (tensor, 1) if linear.is_column else (1, tensor)
    inputs = next(iter(linear.parts.values()))[1] / by_input
    rows = {name: shape[0] / by_output for name, shape in linear.parts.items()}
    whole = [name for name in rows if not tuning.whole.isdisjoint(name.split("."))]
    adapted = [n for n in rows if n not in whole and n.rpartition(".")[2] in tuning.targets]
    ranks, outputs = tuning.rank * len(adapted), sum(rows[name] for name in adapted)
    # Under sequence parallel, the side that faces the residual stream has only this rank's tokens.
    read, written = (sequence_shards, 1) if linear.is_column else (1, sequence_shards)
    # Attention keeps its own output.
    is_spared = not (whole or adapted) and (linear.is_column or "mlp." in min(rows))
    found = AdapterCosts(
        weights=ranks * inputs + tuning.rank * outputs,
        whole=inputs * sum(rows[name] for name in whole),
        kept=ranks / written,
        spared=is_spared * inputs / read,
        inputs=len(adapted) * inputs / read,
        outputs=outputs / written,
    )
    if not (is_joined and adapted and linear.is_column):
        return found
    width = sum(rows.values())
    return found._replace(joined=ranks * (inputs + width), inputs=inputs / read, outputs=width)


@functools.lru_cache
def _linears(model: Architecture) -> list[list[_Linear]]:
    if model.outline:
        return [list(_outlined(layer, model.hidden_size)) for layer in model.outline.layers]
    layers: list[list[_Linear]] = [[] for _ in range(model.num_hidden_layers)]
    for fused in (own for own in fused_tensors(model) if own.is_linear):
        parts = {name.removesuffix(".weight"): shape for name, shape in fused.parts.items()}
        is_column = not fused.key.endswith(BY_COLUMNS)
        layers[int(fused.name.split(".")[2])].append(_Linear(parts, is_column))
    return layers


def _outlined(layer: LayerOutline, hidden: int) -> Iterator[_Linear]:
    """As if it were Llama's. Experts get no adapters."""
    if queries := layer.query_width + layer.linear_width:
        rows = {"q": queries, "k": layer.kv_width // 2, "v": layer.kv_width // 2}
        yield _Linear({f"self_attn.{x}_proj": (n, hidden) for x, n in rows.items() if n}, True)
        yield _Linear({"self_attn.o_proj": (hidden, queries)}, False)
    if layer.mlp_width and not layer.chosen_experts:
        names = ("up", "gate")[: 1 + layer.is_gated]
        yield _Linear({f"mlp.{x}_proj": (layer.mlp_width, hidden) for x in names}, True)
        yield _Linear({"mlp.down_proj": (hidden, layer.mlp_width)}, False)
