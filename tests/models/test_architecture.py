import json

import pytest

from nodewise.errors import UserError
from nodewise.models.costs import step_flops
from nodewise.models.hf_config import read_architecture
from nodewise.models.rope import rope_warnings
from tests.models.against_transformers import assert_is_transformers_model
from tests.support.needs import shared

SIZES = {
    **{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 512, "vocab_size": 100},
    **{"intermediate_size": 64, "num_attention_heads": 32, "pad_token_id": None},
}
PHI3_CODE = {"AutoConfig": "microsoft/Phi-3-mini-4k-instruct--configuration_phi3.Phi3Config"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LATENT = {"model_type": "deepseek_v3", "num_key_value_heads": 32}
LLAMA3 = {
    **{"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "original_max_position_embeddings": 1024,
}


@pytest.fixture
def read(tmp_path):
    def read(**settings):
        (tmp_path / "config.json").write_text(json.dumps(SIZES | settings))
        return read_architecture(tmp_path / "config.json")

    return read


@pytest.mark.parametrize(
    "name",
    ["Llama-3.2-3B", "DeepSeek-R1-Distill-Llama-70B", "Qwen2-0.5B", "Qwen3-0.6B", "Qwen3-8B"],
)
def test_real_configs_give_transformers_shapes_and_rotary_frequencies(name):
    folder = shared(f"configs/{name}")
    assert_is_transformers_model(read_architecture(folder / "config.json"), folder)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Mixtral-8x7B", "Qwen3-30B-A3B"])
def test_so_do_the_first_layers_of_real_mixtures(name, tmp_path):
    config = json.loads(shared(f"configs/{name}/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    assert_is_transformers_model(read_architecture(tmp_path / "config.json"), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"head_dim": 24},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 16.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 1e5},
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 256},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN, "rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e6}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 1e6, "head_dim": 128},
        {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}},
        {"rope_scaling": YARN | {"attention_factor": 1.5, "original_max_position_embeddings": 4}},
        {"rope_scaling": YARN | {"attn_factor": 0.9, "finetuned": True}},
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
        {"model_type": "phi3", "sliding_window": 2047, "auto_map": PHI3_CODE},
        {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": False},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen3_moe", "num_local_experts": 8, "decoder_sparse_step": 2},
        {"model_type": "qwen2_moe", "num_experts": 4, "qkv_bias": False, "mlp_only_layers": None},
        {"model_type": "mixtral", "num_experts": 4, "sliding_window": 99},
        {"model_type": "glm4_moe", "n_routed_experts": 8, "partial_rotary_factor": 0.25},
        {"model_type": "glm4_moe", "rope_parameters": YARN | {"partial_rotary_factor": 0.75}},
        LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1, "num_local_experts": 16},
    ],
    ids=str,
)
def test_defaults_and_settings_are_read_as_transformers_reads_them(settings, read, tmp_path):
    assert_is_transformers_model(read(**settings), tmp_path)


def test_a_yarn_setting_that_only_vllm_applies_is_warned_of_until_the_two_agree():
    # 0.5 * (1 + 0.1 * ln 4)
    (warning,) = rope_warnings({"rope_scaling": YARN | {"attn_factor": 0.5}})
    assert '"attention_factor": 0.569315' in warning
    agreed = YARN | {"attn_factor": 0.5, "attention_factor": 0.569315}
    assert rope_warnings({"rope_scaling": agreed}) == rope_warnings({"rope_scaling": YARN}) == []


def test_old_and_new_spellings_give_one_model(read):
    old = read(rope_theta=5e5, rope_scaling=LLAMA3, torch_dtype="bfloat16")
    assert old == read(rope_parameters=LLAMA3 | {"rope_theta": 5e5}, dtype="bfloat16")
    assert (old.rope.factor, old.rope.rope_theta, old.dtype) == (32, 5e5, "bfloat16")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "olmoe"}, "'olmoe' is not supported"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.01}, "router_jitter_noise"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "only 8 experts to pick from"),
        ({"model_type": "qwen3_moe", "num_experts": 0}, "num_experts: .* greater than 0"),
        ({"model_type": "qwen3_moe", "num_experts": 8, "num_local_experts": 16}, "the two differ"),
        ({"model_type": "qwen3_moe", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "glm4_moe", "partial_rotary_factor": 0.2}, "3 of a head's 16"),
        ({"model_type": "glm4_moe", "n_group": 3}, "n_group = 3"),
        (LATENT | {"scoring_func": "softmax"}, "scoring_func"),
        (LATENT | {"topk_method": "greedy"}, "topk_method"),
        (LATENT | {"moe_layer_freq": 2}, "moe_layer_freq"),
        (LATENT | {"attention_bias": True}, "attention_bias"),
        (LATENT | {"num_key_value_heads": 8}, "num_key_value_heads must equal"),
        (LATENT | {"head_dim": 192}, "head_dim must equal"),
        (LATENT | {"rope_scaling": YARN | {"mscale_all_dim": 1.0}}, "mscale_all_dim is not"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "only FP8"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "'dynamic' is not implemented"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale is not implemented.* takes .*beta_fast"),
        ({"model_type": "phi3", "rope_scaling": YARN}, "rope_type"),
        ({"model_type": "phi3", "resid_pdrop": 0.1}, "resid_pdrop"),
        ({"auto_map": PHI3_CODE}, "auto_map"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is not"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "high_freq_factor is required"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "would lose its rope_th"),
        ({"vocab_size": None}, "vocab_size"),
        ({"hidden_size": "64"}, "write hidden_size without quotes"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(settings, message, read):
    with pytest.raises(UserError, match=message):
        read(**settings)


def test_flops_of_a_step_worked_out_by_hand():
    model = read_architecture(shared("configs/Qwen2-0.5B/config.json"))
    matrices = 24 * (896 * 1152 + 896 * 896 + 3 * 896 * 4864) + 151936 * 896
    assert step_flops(model, [4096], 4096) == 4096 * (6 * matrices + 6 * 24 * 896 * 4096)


@pytest.mark.parametrize(
    "stray",
    [
        *({"backend": "transformers"}, {"backend": "vllm"}, {"is_outline": True}),
        *({"outline": "A"}, {"assumed": ["vocab_size"]}, {"paths": ["/data"]}),
    ],
)
def test_a_key_of_the_file_that_is_named_like_one_of_our_fields_sets_nothing(read, stray):
    assert read(**stray) == read()
