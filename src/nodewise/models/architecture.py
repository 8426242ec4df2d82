"""A model's shape and maths, read from its config.json with no import of transformers."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from nodewise.errors import UserError
from nodewise.models.families import FAMILIES
from nodewise.models.rope import Rope, read_rope

# Settings that change the maths, each with the only values that the trainer implements.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
}


class Architecture(BaseModel):
    """Fields carry config.json's names."""

    model_config = ConfigDict(frozen=True)

    model_type: str
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    rope: Rope
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    initializer_range: PositiveFloat = 0.02
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    # Windowed attention is not implemented, so sequences must be no longer than this.
    sliding_window: PositiveInt | None = None
    qkv_bias: bool
    qk_norm: bool

    @property
    def qkv_size(self) -> int:
        return (self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_dim

    @property
    def layer_weights(self) -> int:
        """The elements of one layer's matrices."""
        attention = self.qkv_size + self.num_attention_heads * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def weights(self) -> int:
        """The elements of all matrices; norms and biases are too few to count."""
        tables = 1 if self.tie_word_embeddings else 2
        embeddings = tables * self.vocab_size * self.hidden_size
        return self.num_hidden_layers * self.layer_weights + embeddings


def read_architecture(path: Path) -> Architecture:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(config, dict):
            raise ValueError("expected a JSON object")
        return _parse(config)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path}: {problem['loc'][-1]}: {problem['msg']}.") from None
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{path}: {error}.") from None


def _parse(config: dict[str, Any]) -> Architecture:
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise ValueError(
            f"model_type {config.get('model_type')!r} is not supported."
            f" The supported families are {', '.join(FAMILIES)}; docs/extending.md says how to add"
            " one, and another train.engine may know it"
        )
    if (config.get("architectures") or [family.architecture]) != [family.architecture]:
        raise ValueError(f"architectures is {config['architectures']}, not {family.architecture}")
    given = {key: value for key, value in (family.defaults | config).items() if value is not None}
    for code in dict(given.get("auto_map", {})).values():
        # A reference may start with the repository that holds the code.
        if str(code).rpartition("--")[2] not in family.adopted_code:
            raise ValueError(f"auto_map names the model's own code, {code}, which is never run")
    rope = read_rope(given)
    given["rope_type"] = rope.rope_type
    for key, allowed in (IMPLEMENTED | {k: (value,) for k, value in family.only.items()}).items():
        if key in given and given[key] not in allowed:
            only = f"; only {json.dumps(allowed[0])} is" if allowed else ""
            raise ValueError(f"{key} = {json.dumps(given[key]):.60} is not implemented{only}")
    if family.window_switch and not given.get(family.window_switch):
        given.pop("sliding_window", None)
    heads = given.get("num_attention_heads", 1)
    derived = {
        "num_key_value_heads": heads,
        "head_dim": given.get("hidden_size", heads) // heads,
        "dtype": given.get("torch_dtype", "float32"),
    }
    fixed = {"rope": rope, "qkv_bias": family.qkv_bias, "qk_norm": family.qk_norm}
    model = Architecture.model_validate(derived | given | fixed)
    if model.num_attention_heads % model.num_key_value_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    return model
