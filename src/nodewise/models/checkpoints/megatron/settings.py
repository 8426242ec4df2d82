"""Holds the settings that a checkpoint was saved with against the config.json named for it.

Tensors' shapes do not show these, and any one of them gives another model from the same weights.
"""

import math
from collections.abc import Iterator
from typing import Any

from nodewise.core.specs.architecture import Architecture, Rope
from nodewise.errors import UserError
from nodewise.models.checkpoints.megatron.sublayer_settings import (
    latent_attention_of,
    sublayer_differences,
)
from nodewise.models.checkpoints.torch_archive import whole_numbers
from nodewise.models.expert_checks import router_of
from nodewise.models.rope import read_rope

# Each with the only values that the trainer implements. None always means that it was not set.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "position_embedding_type": ("rope",),
    "softmax_type": ("vanilla",),
    "task_type": ("causal_lm",),
    **dict.fromkeys(("swiglu", "gated_linear_unit"), (True,)),
    **dict.fromkeys(("rotary_scale_factor", "mup_embedding_mult", "mup_output_mult"), (1,)),
    **dict.fromkeys(
        (
            *("rotary_interleaved", "no_rope_freq", "mrope_section", "use_mup"),
            *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "qk_l2_norm"),
            *("apply_residual_connection_post_layernorm", "enable_mhc_connections"),
            *("squared_relu", "openai_gelu", "quick_geglu", "glu_linear_offset"),
            *("activation_func_clamp_value", "activation_func_tanh_clamp_scale"),
            *("activation_func_tanh_clamp_scale_linear", "attn_logit_softcapping"),
            *("attention_output_gate", "experimental_attention_variant"),
            *("mtp_num_layers", "wide_residual_num_streams", "moe_router_topk_limited_devices"),
            *("moe_apply_probs_on_input", "moe_latent_size", "moe_use_norm_before_up_proj"),
            *("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"),
            *("moe_shortcut_connection", "moe_num_hash_layers", "moe_router_force_load_balancing"),
            *("hybrid_override_pattern", "hybrid_layer_pattern"),
        ),
        (False,),
    ),
}
_PLAIN_ROPE = {"rotary_base": 10000, "use_rope_scaling": False}
# Megatron's names, and config.json's.
_SAME = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "norm_epsilon": "rms_norm_eps",
    "layernorm_epsilon": "rms_norm_eps",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
}


def check_settings(saved: dict[str, Any], model: Architecture, where: object) -> None:
    given = _respelled(saved)
    for key, allowed in _IMPLEMENTED.items():
        if key in given and given[key] not in allowed:
            raise UserError(
                f"{where} was saved with {key} = {given[key]}, which is not implemented."
            )
    # The tensors' shapes show the MLPs' widths, and latent attention has settings of its own.
    unused = ["ffn_hidden_size"] if router_of(model) else []
    if latent_attention_of(model):
        unused += ["kv_channels", "num_query_groups", "softmax_scale", "use_rope_scaling"]
    given = {key: value for key, value in given.items() if key not in unused}
    problems = [*_differences(given, model), *_rope_differences(given, model.rope)]
    if problems := [*problems, *sublayer_differences(saved, model)]:
        raise UserError(
            f"{where} is not the model that config.json describes: {'; '.join(problems)}. Name the"
            " right model in model.config or --model, or correct a copy of its config.json."
        )


def names_rotary_base(saved: dict[str, Any]) -> bool:
    return "rotary_base" in _respelled(saved)


def vocabulary_multiple(saved: dict[str, Any]) -> int | None:
    """What the run padded its vocabulary to a multiple of."""
    if not (multiple := saved.get("make_vocab_size_divisible_by")):
        return None
    return math.prod(whole_numbers([multiple, saved.get("tensor_model_parallel_size") or 1]))


def _respelled(saved: dict[str, Any]) -> dict[str, Any]:
    """As Megatron's own start-up would complete them."""
    given = {key: value for key, value in saved.items() if value is not None}
    if given.get("use_rotary_position_embeddings"):
        given["position_embedding_type"] = "rope"
    if given.get("group_query_attention") is False and "num_attention_heads" in given:
        given["num_query_groups"] = given["num_attention_heads"]
    if "norm_epsilon" in given:
        given.pop("layernorm_epsilon", None)
    if "rope_theta" in given and given.get("rotary_base", 10000) == 10000:
        # A fork's name for it.
        given["rotary_base"] = given["rope_theta"]
    if isinstance(given.get("rope_scaling"), bool):
        given["use_rope_scaling"] = given.pop("rope_scaling")
    if "rotary_percent" in given:
        # Before these were arguments, they were constants.
        given = _PLAIN_ROPE | given
    if given.get("consumed_train_samples") == 0 and _PLAIN_ROPE.items() <= given.items():
        # Megatron-LM's converter leaves these at their defaults, whatever config.json says.
        given = {key: value for key, value in given.items() if key not in _PLAIN_ROPE}
    return given


def _differences(given: dict[str, Any], model: Architecture) -> Iterator[str]:
    def differs(theirs: str, ours: str) -> str:
        return f"it has {theirs} = {given[theirs]}, against {ours} = {getattr(model, ours)}"

    for theirs, ours in _SAME.items():
        if theirs in given and given[theirs] != getattr(model, ours):
            yield differs(theirs, ours)
    if given.get("untie_embeddings_and_output_weights") == model.tie_word_embeddings:
        yield differs("untie_embeddings_and_output_weights", "tie_word_embeddings")
    if given.get("vocab_size", 0) > model.vocab_size:
        yield differs("vocab_size", "vocab_size")
    if "softmax_scale" in given and abs(given["softmax_scale"] ** 2 * model.head_dim - 1) > 1e-6:
        yield differs("softmax_scale", "head_dim")
    # Its window does not count the token itself, though scripts often give it config.json's.
    behind = given["window_size"][0] if given.get("window_size") else -1
    if behind >= 0 and model.sliding_window not in (behind, behind + 1):
        yield differs("window_size", "sliding_window")


def _rope_differences(given: dict[str, Any], ours: Rope) -> Iterator[str]:
    if given.get("rotary_base", ours.rope_theta) != ours.rope_theta:
        yield f"it has rotary_base = {given['rotary_base']}, against rope_theta = {ours.rope_theta}"
    factors = ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor")
    linear = next((key for key in factors if given.get(key, 1) != 1), None)
    if given.get("rope_scaling"):
        # ms-swift passes config.json's own setting on, or only its type.
        keys, scaling = ["rope_scaling"], given["rope_scaling"]
        if scaling == ours.rope_type:
            return
    elif given.get("use_rope_scaling"):
        given = {"rope_scaling_factor": 8} | given
        keys = ["use_rope_scaling", "rope_scaling_factor"]
        scaling = {"rope_type": "llama3", "factor": given["rope_scaling_factor"]}
        scaling |= {"low_freq_factor": 1, "high_freq_factor": 4}
        scaling |= {"original_max_position_embeddings": 8192}
    elif linear:
        keys, scaling = [], {"rope_type": "linear", "factor": given[linear]}
    elif "use_rope_scaling" in given:
        keys, scaling = ["use_rope_scaling"], {}
    else:
        return
    try:
        theirs = read_rope({"rope_scaling": scaling, "rope_theta": ours.rope_theta})
    except (ValueError, TypeError):
        theirs = None
    if theirs != ours or (linear and ours.rope_type != "linear"):
        said = " and ".join(f"{key} = {given[key]}" for key in (*keys, linear) if key)
        yield f"it has {said}, against the RoPE settings {ours.model_dump(exclude_unset=True)}"
