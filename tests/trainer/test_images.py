"""Training on images, against transformers on one sample at a time."""

import json
import pickle
import shutil

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytest import approx

from nodewise.core.config import loader
from nodewise.core.specs.verdict import FILE, read_verdict
from nodewise.core.storage.files import read_json, read_lines
from nodewise.data.images.processor import ImageProcessor
from nodewise.data.preprocessing.tokenizer import load_tokenizer
from nodewise.errors import UserError
from nodewise.models.checkpoints import folders
from nodewise.models.layout import Layout
from nodewise.trainer.batches import StepSamples, make_batch
from nodewise.trainer.entrypoints.train import run_in_group
from nodewise.trainer.methods.grpo.advantages import advantages
from nodewise.trainer.methods.grpo.learner import Learner
from nodewise.trainer.model.transformers import images, proof
from nodewise.trainer.rollout.interface import Request
from nodewise.trainer.rollout.page_table import Shape
from nodewise.trainer.rollout.scheduler import Scheduler
from nodewise.workflow.plan.inputs import resolve_inputs
from nodewise.workflow.plan.model_checks import check_models
from tests.support import corpus, reference, runs, tiny, tiny_vlms
from tests.support.image_training import (
    REWARD,
    ROWS,
    grpo_values,
    labelled,
    load,
    mean_loss,
    own_inputs,
    sft_values,
)
from tests.support.needs import CHECKOUT
from tests.support.runs import layout
from tests.support.tiny_vlms import FAMILIES, PLACEHOLDER


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    rows = tiny_vlms.chats(folder, ROWS)
    # The same tokens as another row's, but not the same prompt.
    (folder / "twin.png").write_bytes(tiny_vlms.png(7, (32, 16)))
    (folder / rows[1]["images"][0]).write_bytes(tiny_vlms.png(8, (32, 16)))
    rows[4] = rows[1] | {"images": ["twin.png"]}
    rows = [row | {"number": number, "solution": "1"} for number, row in enumerate(rows)]
    (folder / "reward.py").write_text(REWARD)
    return tiny.write_rows(folder / "rows.jsonl", rows)


@pytest.fixture
def values_for(values, data, tiny_vlm):
    return lambda family, **keys: values | sft_values(tiny_vlm(family), data) | layout(**keys)


def assert_first_gradients(folder, expected, scale):
    """Adam's first moment is so many times the gradient."""
    stored = runs.read_checkpoint(folders.iteration_folder(folder.checkpoints, 1))
    assert any("vis" in name for name in expected)
    for name, gradient in expected.items():
        found = stored[f"optimizer.exp_avg.{name}"] / scale
        assert (found - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
@pytest.mark.ci
def test_sft_follows_transformers_in_packs_and_resumes_on_two_ranks(values_for, family):
    """On two ranks, some micro-batches have images where the other rank's have none."""
    values = values_for(family, train__micro_batch_size=3, train__clip_grad=1e9)
    rows, base = labelled(values), load(values["model.path"])
    expected = reference.train(runs.config_of(values), rows, loss_of=mean_loss, model=base)
    assert_first_gradients(runs.train(values, stop_after=1), expected.first_gradients, 0.1)
    apart = {"parallel__shard": "weights", "parallel__recompute": "full"} if "3" in family else {}
    folder = runs.train(values | layout(data=2, train__micro_batch_size=1, **apart), evaluate=True)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=1e-4)
    with torch.no_grad():
        wanted, exported = (mean_loss(m, rows).item() for m in (base, load(folder.export)))
    assert read_json(folder.evaluation("trained"))["loss"] == approx(wanted, abs=1e-4)
    assert exported == approx(wanted, abs=1e-4)

    tokenizer = ImageProcessor(folder.export, load_tokenizer(folder.export)).tokenizer
    answers = read_lines(folder.evaluation("trained").with_suffix(".samples.jsonl"))
    for asked, row in zip(own_inputs(values, prompt=True), answers, strict=True):
        vars(base.model)["rope_deltas"] = None
        ids = base.generate(**asked, max_new_tokens=6, do_sample=False, eos_token_id=257)[0]
        said = tokenizer.decode(ids[asked["input_ids"].shape[1] :])
        assert row["completion"] == said.removesuffix(tokenizer.eos_token)


def test_each_family_takes_the_fastest_path_that_is_right_for_it(values_for):
    def paths(family):
        found = read_verdict(runs.prepare(values_for(family)).model.entry).with_images
        return found.packs, found.images.shares, bool(found.kv_shapes), found.pads_prompts

    assert {family: paths(family) for family in FAMILIES} == {
        **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "internvl"), (True, True, True, False)),
        "gemma3": (True, False, True, False),
        "qwen3_5": (False, False, False, True),
    }


def test_the_proof_finds_wrong_positions_and_falls_back(values_for, monkeypatch):
    entry = runs.prepare(values_for("qwen2_5_vl")).model.entry
    monkeypatch.setattr(images.ImageInputs, "position_shift", lambda *_: 0)
    found = proof.prove(entry).with_images
    assert (found.packs, found.kv_shapes, found.generates) == (True, None, True)
    monkeypatch.setattr(images.ImageInputs, "positions", lambda _, pack: pack.position_ids[None])
    found = proof.prove(entry)
    assert found.packs and not found.with_images.packs
    assert "samples with images cannot be packed" in found.with_images.warnings[0]
    monkeypatch.setattr(images, "_joined", lambda parts: torch.cat(parts[::-1]))
    found = proof.prove(entry)
    assert found.with_images is None and "each sample's own logits" in found.image_refusal


def test_context_parallel_is_refused_for_images_alone(values_for, values):
    seeing = values_for("internvl", context=2)
    with pytest.raises(UserError, match=r"parallel.context is 2, but the data has images"):
        check_models(runs.prepare(seeing))
    check_models(runs.prepare(seeing | {key: values[key] for key in ("data.train", "data.valid")}))


def test_a_model_that_fails_the_proof_is_refused_for_images_alone(values_for, values, tmp_path):
    seeing = values_for("internvl")
    shutil.copytree(seeing["model.path"], folder := tmp_path / "model")
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 5}))
    run = runs.prepare(seeing | {"model.path": folder})
    assert (run.model.entry / FILE).exists()
    with pytest.raises(UserError, match=r"cannot be trained on them: .*do not match"):
        check_models(run)
    check_models(runs.prepare(values | {"model.path": folder}))


@pytest.mark.parametrize(
    ("keys", "unchanged"),
    [
        ({"train__freeze": "vision"}, {"vision_tower"}),
        ({"train__freeze": ["projector", "vision"]}, {"vision_tower", "multi_modal_projector"}),
        ({"train__freeze": ["projector"], "train__precision": "bf16"}, {"multi_modal_projector"}),
    ],
    ids=["vision", "both", "projector"],
)
@pytest.mark.slow
@pytest.mark.ci
def test_frozen_parts_stay_as_they_are(values_for, keys, unchanged):
    values = values_for("gemma3", data=2, train__steps=1, train__lr=0.05, **keys)
    before, after = load(values["model.path"]).model, load(runs.train(values).export).model
    for part in ("vision_tower", "multi_modal_projector", "language_model"):
        pairs = zip(*(getattr(m, part).parameters() for m in (before, after)), strict=True)
        is_same = all(torch.equal(old.to(new.dtype), new) for old, new in pairs)
        assert is_same == (part in unchanged), part


def test_only_a_model_with_a_tower_can_freeze_it(values):
    with pytest.raises(UserError, match="for a model with a vision tower"):
        runs.prepare(values | {"train.freeze": ["vision"]})


def _run_and_keep_answers(task, device):
    learn, steps, leads = Learner.learn, [], dist.get_rank() == 0

    def keep(self, groups, share):
        steps.append(
            [group._replace(question=group.question.columns["number"]) for group in groups]
        )
        return learn(self, groups, share)

    Learner.learn = keep
    run_in_group(task, device)
    if leads:
        (task.run.folder / "answers").write_bytes(pickle.dumps(steps))


def _grpo(values, monkeypatch, **options):
    monkeypatch.setattr(runs, "run_in_group", _run_and_keep_answers)
    own = grpo_values(values["data.train"].parent / "reward.py")
    folder = runs.train(values | own, **options)
    return folder, pickle.loads((folder.root / "answers").read_bytes())


def _log_probs(model, asked, tokens):
    """As transformers generates, which is the only way in which it takes a stray placeholder."""
    vars(model.model)["rope_deltas"] = None
    result, tokens = model(**asked, use_cache=True), torch.from_numpy(tokens)
    logits = [result.logits[0, -1]]
    for token in tokens[:-1]:
        result = model(input_ids=token.view(1, 1), past_key_values=result.past_key_values)
        logits.append(result.logits[0, -1])
    return -F.cross_entropy(torch.stack(logits), tokens, reduction="none")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
@pytest.mark.ci
def test_grpo_draws_from_and_learns_of_each_prompts_own_images(values_for, monkeypatch, family):
    ranks = 1 + family.startswith("qwen3")
    values = values_for(family, data=ranks, train__micro_batch_size=9, train__clip_grad=0)
    folder, (groups,) = _grpo(values, monkeypatch, stop_after=1)
    model, prompts = load(values["model.path"]), own_inputs(values, prompt=True)
    assert any(
        PLACEHOLDER in r.answer.tokens[:-1] for g in groups if g.question % 3 for r in g.rollouts
    )
    assert runs.column(folder, "rollout/logprob_gap")[0] < 1e-5
    objective, tokens = 0, sum(len(r.answer.tokens) for g in groups for r in g.rollouts)
    # The cache of linear attention is changed in place, and so has no gradient.
    with torch.set_grad_enabled(family != "qwen3_5"):
        for group in groups:
            for rollout, advantage in zip(group.rollouts, advantages(group, True), strict=True):
                wanted = _log_probs(model, prompts[group.question], rollout.answer.tokens)
                assert rollout.answer.log_probs == approx(wanted.detach().numpy(), abs=1e-4)
                objective += advantage * wanted.sum() / tokens
    if objective.requires_grad:
        (-objective).backward()
        gradients = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
        assert_first_gradients(folder, gradients, 0.1)


@pytest.mark.parametrize(
    "family",
    ["qwen2_5_vl", *(pytest.param(f, marks=pytest.mark.slow) for f in ("gemma3", "qwen3_5"))],
)
@pytest.mark.slow
@pytest.mark.ci
def test_carried_answers_keep_their_images_over_a_resume(values_for, monkeypatch, family):
    values = values_for(family, train__micro_batch_size=9, train__lr=1e-30, grpo__tokens_per_step=4)
    _grpo(values, monkeypatch, stop_after=1)
    folder, (groups,) = _grpo(values | layout(data=2), monkeypatch, stop_after=2)
    model, prompts = load(values["model.path"]), own_inputs(values, prompt=True)
    assert {group.question for group in groups if group.age} == set(range(ROWS))
    assert runs.column(folder, "rollout/stale_logprob_gap")[1] < 1e-5
    with torch.no_grad():
        for group in groups:
            wanted = _log_probs(model, prompts[group.question], group.rollouts[0].answer.tokens)
            assert group.rollouts[0].answer.log_probs == approx(wanted.numpy(), abs=1e-4)


def test_the_same_tokens_with_another_image_are_another_prompt(values_for):
    samples = corpus.samples_of(resolve_inputs(runs.config_of(values_for("internvl"))).train_data)
    one, twin = (samples[n]._replace(targets=samples[1].targets) for n in (1, 4))
    assert one.inputs.tolist() == twin.inputs.tolist()
    step = StepSamples.of([one, twin, samples[1], twin])
    (pack,) = make_batch(step, Layout(micro_batch_size=4), 0, int, share_prompts=True).packs
    assert pack.sharing.prefixes == (None, 0, 0, None, 3, 3)
    assert {own.images for own in pack.images} == {one.images, twin.images}
    asked = [Request(s.inputs.tolist(), 2, images=s.images) for s in (one, samples[1], twin)]
    starts = Scheduler(asked, Shape(4, 1, 1), 99, 1).admit(999)
    assert [(len(s.members), s.images) for s in starts] == [(2, one.images), (1, twin.images)]


@pytest.mark.slow
@pytest.mark.ci
def test_recipe_4_trains(values, data, tiny_vlm):
    files = [CHECKOUT / "config/recipes/grpo-internvl-native.yaml"]
    recipe = loader.load(files).model_dump(mode="json", exclude_defaults=True)
    flat = {
        f"{s}.{k}": v for s in ("data", "train", "parallel", "grpo") for k, v in recipe[s].items()
    }
    flat |= {"model.path": tiny_vlm("internvl"), "data.train": data, "data.valid": data}
    flat |= {"train.steps": 1, "train.global_batch_size": 2, "grpo.max_new_tokens": 4}
    assert runs.column(runs.train(values | flat), "rollout/logprob_gap")[0] < 1e-5


@pytest.mark.slow
def test_a_tiny_internvl_learns_what_only_the_image_tells(values, tmp_path):
    folder = runs.train(values | tiny_vlms.colour_task(tmp_path) | layout(data=2), evaluate=True)
    base, trained = (read_json(folder.evaluation(name)) for name in ("base", "trained"))
    assert (base["accuracy"], trained["accuracy"]) == (0.5, 1)
    assert sum(runs.column(folder, "reward/mean")[-5:]) / 5 > 0.9


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
@pytest.mark.slow
def test_under_lora_peft_and_the_export_have_the_loss_of_the_next_step(values_for, family):
    values = values_for(family, lora__rank=4, train__schedule="constant", train__lr=1e-2)
    rows, base = labelled(values), values["model.path"]
    folder = runs.train(values | {"train.steps": 2})
    with torch.no_grad():
        before, merged = (float(mean_loss(load(own), rows)) for own in (base, folder.export))
        adapted = float(mean_loss(peft.PeftModel.from_pretrained(load(base), folder.adapter), rows))
    first, _, third = runs.column(runs.train(values), "train/loss")
    assert (first, third, third) == approx((before, merged, adapted), abs=1e-4)
    assert third < first - 1e-2
