"""The rotary settings of a config.json, in any of their spellings."""

import math
from typing import Any

from nodewise.core.specs.architecture import Rope

_ORIGINAL = "original_max_position_embeddings"
# Those that each type requires, and those that it may have.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL}, set()),
    "yarn": ({"factor", _ORIGINAL}, {"attention_factor", "beta_fast", "beta_slow", "truncate"}),
}


def read_rope(config: dict[str, Any]) -> Rope:
    """transformers 4 wrote `rope_theta` and `rope_scaling`; 5 writes `rope_parameters`."""
    written = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    given = {key: value for key, value in written.items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    theta = given.pop("rope_theta", config.get("rope_theta", 10000.0))
    if dict(config.get("rope_parameters") or {}).get("rope_theta", theta) != theta:
        raise ValueError(
            "rope_scaling replaces rope_parameters, so the model would lose its rope_theta. Put"
            " all the RoPE settings in rope_parameters"
        )
    if kind not in _KEYS:
        raise ValueError(f"rope_type {kind!r} is not implemented; only {', '.join(_KEYS)} are")
    required, optional = _KEYS[kind]
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    if _ORIGINAL in required:
        # As in transformers, one beside the rotary settings counts for more than one among them.
        length = config.get(_ORIGINAL, given.get(_ORIGINAL, config.get("max_position_embeddings")))
        given |= {_ORIGINAL: length} if length else {}
    for key in sorted((set(given) - optional) ^ required):
        problem = "is not implemented" if key in given else "is required"
        raise ValueError(f"the RoPE setting {key} {problem} for rope_type {kind!r}")
    if kind == "yarn":
        given.setdefault("attention_factor", 1 + 0.1 * math.log(max(given["factor"], 1)))
    return Rope(rope_type=kind, rope_theta=theta, **given)
