"""Whatever the layout and the backends, distillation gives what plain torch gives."""

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from nodewise.core.storage.files import read_json
from nodewise.data.sampler import Order
from nodewise.data.samples import IGNORE, Samples
from nodewise.trainer.methods.distill.answers import Answerer
from tests.support import any_model, reference, runs, tiny
from tests.support.distill import ON_POLICY, loss_against, loss_and_reference
from tests.support.ranks import on_ranks
from tests.support.runs import layout

SHARDED = layout(data=2) | {"parallel.shard": "weights"}
IN_CI, SLOW = [pytest.mark.slow, pytest.mark.ci], pytest.mark.slow


def _check(values):
    values |= {"eval.every": 4}
    (loss, expected), folder = loss_and_reference(values), runs.train(values)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-5)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, abs=1e-4)
    valid, last = reference.read_labelled(values["data.valid"]), runs.read_lines(folder.metrics)[-1]
    assert last["eval/divergence"] == approx(loss(expected.model, valid).item(), abs=1e-5)
    assert last["eval/loss"] == approx(any_model.mean_loss(expected.model, valid).item(), abs=1e-4)
    trained = dict(expected.model.named_parameters())
    for name, weight in any_model.load(folder.export).named_parameters():
        assert (weight - trained[name]).abs().mean() < 1e-5, name


@pytest.mark.parametrize(
    "keys",
    [
        layout(2, 2, distill__beta=0.4, distill__temperature=1.5),
        pytest.param(SHARDED | {"distill.beta": 1}, marks=IN_CI),
        pytest.param(layout(data=2), marks=IN_CI),
        pytest.param(layout(2), marks=SLOW),
        pytest.param(layout(pipeline=2), marks=SLOW),
        pytest.param(layout(2, parallel__sequence=False, distill__beta=1), marks=SLOW),
        pytest.param(layout(1, 2, parallel__interleave=2, train__last_layers=1), marks=SLOW),
        pytest.param(layout(data=2, model__backend="transformers"), marks=SLOW),
        pytest.param(layout(model__backend="transformers", train__packing=False), marks=SLOW),
    ],
    ids=str,
)
def test_it_matches_plain_torch(keys, distilling):
    _check(distilling | keys)


@SLOW
@pytest.mark.parametrize("keys", [layout(2), layout(pipeline=2), layout(data=2)], ids=str)
def test_the_first_gradients_match(keys, distilling, teacher, tiny_model):
    """Here the student has the larger vocabulary, and an untied head."""
    values = distilling | keys | {"model.path": teacher, "distill.teacher": tiny_model("llama")}
    values |= {"parallel.stage_layers": [3, 2]} if keys["parallel.pipeline"] > 1 else {}
    expected = loss_and_reference(values | {"train.steps": 1})[1].first_gradients
    torch.testing.assert_close(runs.first_gradients(values), expected, atol=1e-6, rtol=1e-4)


@SLOW
@pytest.mark.parametrize("role", ["distill.teacher", "model.path"])
def test_a_model_with_capped_logits_that_megatron_lacks(role, distilling, tmp_path):
    values = distilling | {role: any_model.model(tmp_path / "gemma", "gemma2")}
    values |= SHARDED if role == "model.path" else layout(data=2)
    run = runs.prepare(values)
    assert run.teacher.on_transformers
    assert run.model.on_transformers == (role == "model.path")
    _check(values)


@SLOW
@pytest.mark.parametrize("keys", [layout(2), SHARDED], ids=str)
def test_bf16_stays_near_fp32(keys, distilling):
    values = distilling | keys | {"train.precision": "bf16"}
    expected, folder = loss_and_reference(values)[1], runs.train(values)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=0.02)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=0.05)


@SLOW
@pytest.mark.parametrize("keys", [layout(2), SHARDED], ids=str)
def test_a_student_with_lora_starts_as_the_plain_one_and_learns(keys, distilling):
    values = distilling | keys | {"lora.rank": 4, "train.global_batch_size": 20, "train.lr": 1e-2}
    losses = runs.column(runs.train(values), "train/loss")
    assert losses[0] == approx(
        loss_and_reference(values | {"train.steps": 1})[1].losses[0], abs=1e-5
    )
    assert losses[-1] < losses[0]


def _first_answers(run, device):
    rows = Samples.of(run.train_data)
    numbers = Order([len(rows)], run.config.seed).samples(1, run.config.train.global_batch_size)
    questions = list(map(rows.question, numbers))
    answerer = Answerer(runs.load_model(run, device), run, tiny.VOCABULARY)
    return questions, answerer.answer(questions, f"{run.config.seed} 1").samples


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(layout(2), layout(1, 2), marks=IN_CI),
        pytest.param(SHARDED, layout(), marks=SLOW),
    ],
    ids=str,
)
def test_on_policy_it_learns_on_its_own_answers_through_a_resume_at_another_layout(
    first, second, distilling, tmp_path
):
    rows = [{"prompt": "abc"[: n % 3 + 1] * (n + 1)} for n in range(11)]
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    values = (
        distilling | ON_POLICY | {"data.train": prompts, "data.valid": prompts, "eval.every": 2}
    )
    ((questions, samples),) = on_ranks(1, _first_answers, runs.prepare(values))
    labelled = []
    for question, (inputs, targets, _) in zip(questions, samples, strict=True):
        answer = targets[targets != IGNORE].tolist()
        assert inputs.tolist() == question.prompt + answer[:-1]
        labelled.append((question.prompt + answer, [-100] * len(question.prompt) + answer))
    loss = loss_against(values["distill.teacher"], 1, 0.9)
    expected = loss(any_model.load(values["model.path"]), labelled).item()

    whole = runs.train(values | {"name": "whole"}, evaluate=True)
    runs.train(values | first, stop_after=2)
    folder = runs.train(values | second)

    assert runs.column(whole, "train/loss")[0] == approx(expected, abs=1e-5)
    assert read_json(whole.evaluation("trained"))["samples"] == 11
    assert not folder.earlier.exists()
    for name in ("train/loss", "train/grad_norm", "rollout/length"):
        assert runs.column(folder, name) == approx(runs.column(whole, name), abs=1e-4), name
    last = [runs.read_lines(each.metrics)[-1]["eval/divergence"] for each in (folder, whole)]
    assert last[0] == approx(last[1], abs=1e-5)
    weights = (load_file(each.export / "model.safetensors") for each in (folder, whole))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
