"""Whole runs: the cached reference, resuming, the evaluation and what reads it."""

import functools
import math
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM

from nodewise.analysis.comparison.groups import Group
from nodewise.analysis.comparison.results import read_result, why_incomparable
from nodewise.analysis.comparison.verdict import decide
from nodewise.analysis.estimate.run_setup import lengths_of
from nodewise.analysis.report.run import run_section
from nodewise.analysis.report.stored_run import StoredRun
from nodewise.core.config.loader import to_yaml
from nodewise.core.config.methods.dpo import Dpo
from nodewise.core.storage.files import read_json, read_lines, write_json
from nodewise.data.reference_cache import ReferenceCache, stored_parts
from nodewise.data.samples import Samples
from nodewise.errors import UserError
from nodewise.models.checkpoints import folders
from nodewise.trainer.entrypoints.train import run_in_group
from nodewise.trainer.methods.dpo import reference
from nodewise.trainer.methods.dpo.batches import PairPack
from nodewise.trainer.methods.dpo.loss import score
from nodewise.workflow.plan.make_plan import make_plan
from tests.support import dpo, lora, runs, tiny, tiny_vlms
from tests.support.ranks import RanksFailed
from tests.support.runs import layout

LEARNED = ("train/loss", "train/grad_norm", "train/margin", "train/chosen_reward")


def _sums(folder, values):
    """[pairs, 2] of the validation pairs, by transformers on one answer at a time."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = tiny.tokenizer(values["data.chat_template"].read_text())

    def ids(turns, **options):
        return tokenizer.apply_chat_template(turns, return_dict=False, **options)

    def of(row, side):
        start = len(ids(row["prompt"], add_generation_prompt=True))
        whole = torch.tensor(ids(row["prompt"] + row[side]))
        each = model(whole[None]).logits[0, :-1].log_softmax(-1).gather(1, whole[1:, None])
        return each[start - 1 :].sum().item()

    rows = read_lines(values["data.valid"])
    return torch.tensor([[of(row, side) for side in ("chosen", "rejected")] for row in rows])


def _evaluated(values):
    """With the two files that a job's leader adds."""
    folder = runs.train(values, evaluate=True)
    write_json(
        folder.eval_metrics, {m: read_json(folder.evaluation(m)) for m in ("base", "trained")}
    )
    folder.config.write_text(to_yaml(runs.config_of(values)))
    return folder


def test_the_evaluation_is_transformers_and_reaches_the_report_and_comparison(values):
    values |= {"train.steps": 4, "eval.every": 4, "train.lr": 1e-2}
    folder = _evaluated(values)
    base, trained = (read_json(folder.evaluation(model)) for model in ("base", "trained"))

    rewards = 0.1 * (_sums(folder.export, values) - _sums(values["model.path"], values))
    margins = rewards[:, 0] - rewards[:, 1]
    assert (base["loss"], base["margin"], base["accuracy"]) == (approx(math.log(2)), 0, 0.5)
    assert trained["margin"] == approx(margins.mean().item(), abs=1e-4)
    assert trained["chosen_reward"] == approx(rewards[:, 0].mean().item(), abs=1e-4)
    assert trained["loss"] == approx(-margins.sigmoid().log().mean().item(), abs=1e-4)
    assert trained["accuracy"] == approx((margins > 0).float().mean().item())
    assert trained["accuracy"] > 0.5
    assert read_lines(folder.metrics)[-1]["eval/margin"] == approx(trained["margin"])

    section = run_section(StoredRun(folder))
    assert f"margin went from 0.000 to {trained['margin']:.3f}" in section.verdict
    result = read_result(folder)
    assert result.trained.samples["eval/margin"].values == approx(margins.numpy(), abs=1e-4)
    assert {"eval/loss", "eval/accuracy"} <= result.trained.samples.keys()

    # The same figures, as a run with another beta would have stored them.
    folder.config.write_text(to_yaml(runs.config_of(values | {"dpo.beta": 0.2})))
    both = [result, read_result(folder)]
    assert why_incomparable(both, "eval/loss") == "were scored with different losses"
    groups = [Group({}, str(n), {"seed": [own]}) for n, own in enumerate(both)]
    assert decide(groups).metric == "eval/accuracy"
    assert decide([groups[0], groups[0]]).metric == "eval/loss"


@pytest.mark.slow
@pytest.mark.ci
def test_under_lora_the_reference_is_the_first_adapter_by_its_content(values, tmp_path):
    values |= {"lora.init": tmp_path / "start", "train.steps": 2, "train.lr": 1e-2}
    for name, alpha in (("a", 6), ("b", 60)):
        lora.made_by_peft(values["model.path"], tmp_path / "start", lora_alpha=alpha)
        runs.train(values | {"name": name}, stop_after=1)
        folder = runs.train(values | layout(2) | {"name": name}, evaluate=True)
        assert runs.column(folder, "train/loss")[0] == approx(math.log(2), abs=1e-5)
    merged = lora.loaded(values["model.path"], tmp_path / "start").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    rewards = 0.1 * (_sums(folder.export, values) - _sums(tmp_path / "merged", values))
    margin = read_json(folder.evaluation("trained"))["margin"]
    assert margin == approx((rewards[:, 0] - rewards[:, 1]).mean().item(), abs=1e-4)
    assert abs(margin) > 1e-3


def _counting(log, most, task, device):
    """Notes each pair whose reference is computed, and fails after `most` parts."""
    own, parts = reference.answer_sums, []

    def counted(model, read, numbers):
        assert len(parts) < most, "killed"
        parts.append(numbers)
        if torch.distributed.get_rank() == 0:
            with log.open("a") as file:
                file.write("".join(f"{number}\n" for number in numbers))
        return own(model, read, numbers)

    # Another host may have a disk of its own, and so must do without the cache.
    cache = None if torch.distributed.get_rank() else ReferenceCache
    changes = {"answer_sums": counted, "PAIRS_IN_A_PART": 2, "ReferenceCache": cache}
    with mock.patch.multiple(reference, **changes):
        run_in_group(task, device)


@pytest.mark.slow
@pytest.mark.ci
def test_the_reference_is_computed_once_and_outlives_a_kill_damage_and_its_loss(
    values, tmp_path, monkeypatch
):
    values |= {"train.steps": 5, "train.global_batch_size": 4, "train.micro_batch_size": 2}
    values |= {"data.valid": None, "data.valid_share": 0, "train.keep_checkpoints": 5}
    whole = runs.train(values | {"name": "whole", "train.save_every": 3})
    values |= {"cache_dir": tmp_path / "cache"}
    run, log = runs.prepare(values), tmp_path / "computed"

    def computed(keys, stop_after, most=99):
        log.write_text("")
        monkeypatch.setattr(runs, "run_in_group", functools.partial(_counting, log, most))
        runs.train(values | keys, stop_after)
        return log.read_text().split()

    with pytest.raises(RanksFailed, match="killed"):
        computed({}, 1, most=1)
    before = log.read_text().split()
    assert (len(before), stored_parts(run)) == (2, 1)
    first = computed({}, 1)
    assert len({*before, *first}) == len(before + first) == 4
    # From here on the weights at hand are not the reference's.
    assert sorted(before + first + computed(layout(data=2), 2)) == list("01234567")
    for part in ReferenceCache(run, run.train_data).parts()[1:]:
        part.write_bytes(part.read_bytes()[:-1] + b"\x41")
    assert computed({}, 3)
    shutil.rmtree(tmp_path / "cache" / "reference")
    origin = folders.iteration_folder(whole.checkpoints, 3)
    assert computed({"name": "branch", "train.resume_from": origin}, 5)
    assert not computed({}, 5)

    for name in LEARNED:
        expected = runs.column(whole, name)
        for own, steps in (("run", 5), ("branch", 2)):
            found = runs.column(type(whole)(whole.root.with_name(own)), name)
            assert found == approx(expected[-steps:], rel=1e-4, abs=1e-5), (own, name)


@pytest.mark.slow
@pytest.mark.ci
def test_the_cache_is_by_model_data_and_precision_and_needs_no_writable_cache(
    values, tiny_model, tmp_path
):
    def entry(keys):
        run = runs.prepare(values | keys)
        return ReferenceCache(run, run.train_data)

    others = [{"model.path": tiny_model("qwen3")}, {"data.max_length": 60}]
    others += [{"train.precision": "bf16"}]
    assert len({entry(keys).folders[0] for keys in [{}, *others]}) == 4
    same = {"dpo.loss": "ipo", "dpo.beta": 0.5, "seed": 7, "train.lr": 1.0} | layout(2)
    assert entry(same).folders[0] == entry({}).folders[0]

    cache = entry({"cache_dir": tmp_path / "cache"})
    (tmp_path / "cache" / "reference").write_text("no folder can be made here")
    cache.add([2], np.array([[-1.0, -2.0]]))
    cache.add([2, 0], np.array([[-1.5, -2.5], [-3.0, -4.0]]))
    np.testing.assert_equal(cache.read(3), [[-3, -4], [np.nan, np.nan], [-1, -2]])


def test_a_pack_and_the_planner_have_each_prompt_once(values):
    run = runs.prepare(values)
    samples, numbers = Samples.of(run.train_data), range(dpo.PAIRS)
    tokenizer = tiny.tokenizer(values["data.chat_template"].read_text())
    expected = 0
    for row in read_lines(values["data.train"]):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
        # Each answer has a token a letter, and before them the prompt's last token.
        letters = sum(len(row[side][0]["content"]) for side in ("chosen", "rejected"))
        expected += len(prompt["input_ids"]) - 1 + letters + 2
    pack = PairPack.of(numbers, list(map(samples.pair, numbers)), expected).pack
    assert (len(pack), len(pack.lengths)) == (expected, 3 * dpo.PAIRS)
    assert lengths_of(run).mean == expected / dpo.PAIRS


def test_orpo_stays_finite_where_an_answer_is_certain():
    sums = torch.tensor([[0.0, -3.0], [-3.0, 0.0]], dtype=torch.float64, requires_grad=True)
    loss = score(Dpo(loss="orpo"), sums, torch.ones(2, 2), None).loss.sum()
    assert loss.isfinite() and torch.autograd.grad(loss, sums)[0].isfinite().all()


def test_a_sweep_does_not_rank_betas_by_their_losses(values):
    def plan(objective):
        keys = {"sweep.space": {"dpo.beta": [0.1, 0.2]}, "sweep.objective": objective}
        return make_plan(runs.config_of(values | keys), {"sweep"}, on_slurm=False)

    assert plan("eval/accuracy")
    with pytest.raises(UserError, match=r"dpo\.beta changes what eval/loss measures"):
        plan("eval/loss")


@pytest.mark.slow
@pytest.mark.parametrize("family", list(tiny_vlms.FAMILIES)[:2])
def test_pairs_with_images_have_transformers_rewards(family, values, tiny_vlm, tmp_path):
    from nodewise.data.images.processor import ImageProcessor
    from nodewise.data.preprocessing.tokenizer import load_tokenizer
    from tests.support.image_training import load

    rows = [row | {"rejected_response": "zyx"} for row in tiny_vlms.chats(tmp_path, 4)]
    path, model = tiny.write_rows(tmp_path / "seen.jsonl", rows), tiny_vlm(family)
    values |= {"model.path": model, "data.train": path, "data.valid": path, "train.steps": 1}
    values |= {"data.chat_template": None, "dpo.loss": "simpo", "dpo.beta": 1}
    folder = runs.train(values | {"train.global_batch_size": 4, "train.micro_batch_size": 2})

    tokenizer, own = load_tokenizer(model), load(model)
    processor = ImageProcessor(model, tokenizer).own

    def mean(row, answer):
        turns = [*row["messages"][:-1], row["messages"][-1] | {"content": answer}]
        inputs = tiny_vlms.own_inputs(processor, tmp_path, row | {"messages": turns})
        ids = inputs["input_ids"][0]
        end = int((ids == tokenizer.eos_token_id).nonzero()[-1]) + 1
        each = own(**inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return each[end - len(tokenizer.tokenize(answer)) - 2 : end - 1].mean().item()

    chosen = np.mean([mean(row, row["messages"][-1]["content"]) for row in rows])
    assert runs.column(folder, "train/chosen_reward") == approx([chosen], abs=1e-4)
    rejected = np.mean([mean(row, "zyx") for row in rows])
    assert runs.column(folder, "train/rejected_reward") == approx([rejected], abs=1e-4)
