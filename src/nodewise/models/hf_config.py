"""Reads a model's config.json, with no import of transformers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nodewise.core.specs.architecture import Architecture
from nodewise.core.text_files import read_utf8
from nodewise.errors import UserError
from nodewise.models.families.base import Family
from nodewise.models.families.registry import FAMILIES, family_of
from nodewise.models.rope import read_rope

# Settings that change the maths, each with the only values that the trainer implements.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
}
# Fields of `Architecture` that are nodewise's own. A key of such a name means something else.
_OURS = ("backend", "is_outline", "assumed", "outline", "paths")


def read_architecture(path: Path) -> Architecture:
    """Of a model that the Megatron backend implements."""
    return read_config(path, parse_architecture)


def read_config[T](path: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    try:
        config = json.loads(read_utf8(path))
        if not isinstance(config, dict):
            raise ValueError("expected a JSON object")
        return parse(config)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path}: {problem['loc'][-1]}: {problem['msg']}.") from None
    except TypeError as error:
        quoted = [key for key, own in config.items() if isinstance(own, str) and own.isdigit()]
        cause = f"write {', '.join(quoted)} without quotes" if quoted else error
        raise UserError(f"{path}: {cause}.") from None
    except (ValueError, ZeroDivisionError) as error:
        raise UserError(f"{path}: {error}.") from None


def parse_architecture(config: dict[str, Any]) -> Architecture:
    """From config.json's content. Raises ValueError."""
    family = family_of(config.get("model_type"))
    if family is None:
        raise ValueError(
            f"model_type {config.get('model_type')!r} is not supported by the Megatron backend,"
            f" whose families are {', '.join(FAMILIES)}"
        )
    if (config.get("architectures") or [family.architecture]) != [family.architecture]:
        raise ValueError(f"architectures is {config['architectures']}, not {family.architecture}")
    config = family.defaults | _respelled(config, family)
    given = {key: value for key, value in config.items() if value is not None and key not in _OURS}
    for code in dict(given.get("auto_map", {})).values():
        # A reference may start with the repository that holds the code.
        if str(code).rpartition("--")[2] not in family.adopted_code:
            raise ValueError(f"auto_map names the model's own code, {code}, which is never run")
    rope = read_rope(given, "partial_rotary_factor" in family.settings)
    given["rope_type"] = rope.rope_type
    for key, allowed in (IMPLEMENTED | {k: (value,) for k, value in family.only.items()}).items():
        if key in given and key not in family.settings and given[key] not in allowed:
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
    fixed |= {"model_type": family.model_type, "rotary_dim": None, "fp8_block": _fp8_block(given)}
    fixed |= family.derive(given)
    fixed["family_settings"] = {key: (given | fixed).get(key) for key in family.settings}
    model = Architecture.model_validate(derived | given | fixed)
    if model.num_attention_heads % model.num_key_value_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    if (rotary := model.rotary_dim) and (rotary % 2 or rotary > model.head_dim):
        raise ValueError(f"{rotary} of a head's {model.head_dim} elements cannot rotate in pairs")
    # The family checks its own settings as it reads them.
    family.layers(model)
    return model


def _respelled(config: dict[str, Any], family: Family) -> dict[str, Any]:
    respelled = dict(config)
    for other, usual in family.spellings.items():
        if other in config and respelled.setdefault(usual, config[other]) != config[other]:
            raise ValueError(f"{other} is another name for {usual}, but the two differ")
    return respelled


def _fp8_block(given: dict[str, Any]) -> Any:
    if "quantization_config" not in given:
        return None
    own = dict(given["quantization_config"])
    block = own.get("weight_block_size", (128, 128))
    kind = own.get("quant_method"), own.get("fmt", "e4m3"), own.get("activation_scheme", "dynamic")
    if not block or kind != ("fp8", "e4m3", "dynamic"):
        raise ValueError(
            f"quantization_config = {json.dumps(own):.60} is not implemented; only FP8 is, with a"
            " weight_block_size and no stored scales for activations"
        )
    return block
