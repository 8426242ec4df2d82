"""Vision-language models on a GPU, against transformers on the CPU."""

import pytest
from pytest import approx

from tests.support import reference, runs, tiny, tiny_vlms
from tests.support.image_training import (
    REWARD,
    ROWS,
    grpo_values,
    labelled,
    load,
    mean_loss,
    sft_values,
)


@pytest.mark.parametrize("family", tiny_vlms.FAMILIES)
def test_sft_follows_transformers_and_the_sampler_the_update(
    family, values, tiny_vlm, tmp_path, monkeypatch
):
    # In fp32, cuDNN would embed the patches in TF32.
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny_vlms.chats(tmp_path, ROWS))
    (reward := tmp_path / "reward.py").write_text(REWARD)
    values |= sft_values(tiny_vlm(family), data)
    values |= {"train.micro_batch_size": 3, "cluster.accelerator": "cuda"}
    sampling = grpo_values(reward) | {"train.steps": 2}
    cases = {"exact": {"train.precision": "fp32"}, "rounded": {}, "grpo": sampling}
    exact, rounded, sampled = runs.train_each(
        [values | keys | {"name": name} for name, keys in cases.items()]
    )
    config, model = runs.config_of(values), load(values["model.path"])
    expected = reference.train(config, labelled(values), loss_of=mean_loss, model=model)
    assert runs.column(exact, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(exact, "train/grad_norm") == approx(expected.norms, rel=1e-3)
    assert runs.column(rounded, "train/loss") == approx(expected.losses, rel=0.02)
    assert max(runs.column(sampled, "rollout/logprob_gap")) < 0.05
