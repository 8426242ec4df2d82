"""Which Hugging Face tensors make up each Megatron tensor. Names and shapes only: no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from nodewise.core.specs.architecture import Architecture
from nodewise.errors import UserError
from nodewise.models.families import FAMILIES

Shape = tuple[int, ...]

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
HF_EMBEDDING = "model.embed_tokens.weight"
HF_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Fused:
    """One Megatron tensor, or one layer's slice of it: Megatron stacks layers on axis 0.

    Each section is cut into `groups` blocks of rows, and the blocks are interleaved. That gives
    `linear_qkv` its order, which is queries, key and value for each KV group in turn.
    """

    key: str
    parts: dict[str, Shape]
    layer: int | None = None
    groups: int = 1
    # The rows of each section, if the only part holds several. Otherwise each part is one.
    stacked: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """The key with its layer's number."""
        return self.key.replace(".layers.", f".layers.{self.layer}.")

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def fused_tensors(model: Architecture) -> list[Fused]:
    table = (model.vocab_size, model.hidden_size)
    tensors = [Fused(EMBEDDING, {HF_EMBEDDING: table})]
    for layer in range(model.num_hidden_layers):
        tensors += _layer_tensors(model, layer)
    norm = {"model.norm.weight": (model.hidden_size,)}
    tensors.append(Fused("decoder.final_layernorm.weight", dict(norm)))
    if not model.tie_word_embeddings:
        tensors.append(Fused(HEAD, {HF_HEAD: table}))
    return tensors


def _layer_tensors(model: Architecture, layer: int) -> list[Fused]:
    hidden, inner, groups = model.hidden_size, model.intermediate_size, model.num_key_value_heads
    keys, modules = groups * model.head_dim, FAMILIES[model.model_type].modules
    rows = {"q": model.num_attention_heads * model.head_dim, "k": keys, "v": keys}

    def fuse(key: str, parts: Mapping[str, Shape], groups: int = 1) -> Fused:
        named, sections = {}, tuple(shape[0] for shape in parts.values())
        for name, shape in parts.items():
            module, _, kind = name.rpartition(".")
            named[f"model.layers.{layer}.{modules.get(module, module)}.{kind}"] = shape
        if len(named) == len(parts):
            return Fused(f"decoder.layers.{key}", named, layer, groups)
        ((name, shape),) = named.items()
        whole = {name: (sum(sections), *shape[1:])}
        return Fused(f"decoder.layers.{key}", whole, layer, groups, sections)

    tensors = [
        fuse("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": (hidden,)}),
        fuse(
            "self_attention.linear_qkv.weight",
            {f"self_attn.{x}_proj.weight": (n, hidden) for x, n in rows.items()},
            groups,
        ),
        fuse("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": (hidden, rows["q"])}),
        fuse("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": (hidden,)}),
        fuse(
            "mlp.linear_fc1.weight",
            {"mlp.gate_proj.weight": (inner, hidden), "mlp.up_proj.weight": (inner, hidden)},
        ),
        fuse("mlp.linear_fc2.weight", {"mlp.down_proj.weight": (hidden, inner)}),
    ]
    if model.qkv_bias:
        biases = {f"self_attn.{x}_proj.bias": (n,) for x, n in rows.items()}
        tensors.append(fuse("self_attention.linear_qkv.bias", biases, groups))
    if model.qk_norm:
        for x in "qk":
            norm = {f"self_attn.{x}_norm.weight": (model.head_dim,)}
            tensors.append(fuse(f"self_attention.{x}_layernorm.weight", norm))
    return tensors


def huggingface_shapes(model: Architecture) -> dict[str, Shape]:
    return {name: shape for t in fused_tensors(model) for name, shape in t.parts.items()}


def check_tensors(expected: Mapping[str, Shape], found: Mapping[str, Shape], where: str) -> None:
    problems = [f"{name} is missing" for name in expected if name not in found]
    problems += [f"{name} is unknown" for name in found if name not in expected]
    problems += [
        f"{name} has shape {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise UserError(
            f"{where}: the weights do not match config.json: {'; '.join(problems[:5])}{more}."
        )
