"""A toy family: Qwen3-MoE where every expert takes every token, and some layers are dense."""

from dataclasses import dataclass

from nodewise.models.families.base import Costs, Family, Layer, Sublayer, Weight, total
from nodewise.models.families.dense import GroupedQueryAttention, SwiGLU

EXPERTS = 2


@dataclass(frozen=True)
class Blend(Sublayer):
    module = "nodewise.trainer.model.megatron.blend:Blend"

    expert: SwiGLU

    def weights(self):
        found = [Weight("mlp.router", {"mlp.gate.weight": (EXPERTS, self.expert.hidden)})]
        for n in range(EXPERTS):
            for own in self.expert.weights():
                parts = {k.replace("mlp.", f"mlp.experts.{n}."): v for k, v in own.parts.items()}
                key = own.key.replace("mlp.", f"mlp.expert{n}.")
                found.append(own._replace(key=key, parts=parts))
        return found

    @property
    def costs(self):
        router = Costs(weights=EXPERTS * self.expert.hidden)
        return total([router, *[self.expert.costs] * EXPERTS])

    @property
    def tensor_multiple(self):
        return self.expert.width


def _layers(model):
    own, attention = model.family_settings, GroupedQueryAttention.of(model)
    dense = SwiGLU(model.hidden_size, model.intermediate_size)
    blend = Blend(SwiGLU(model.hidden_size, own["moe_intermediate_size"]))
    return [
        Layer(attention, dense if number in own["mlp_only_layers"] else blend)
        for number in range(model.num_hidden_layers)
    ]


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    _layers,
    qk_norm=True,
    settings=("moe_intermediate_size", "mlp_only_layers"),
    only={
        **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), EXPERTS),
        "decoder_sparse_step": 1,
    },
)
