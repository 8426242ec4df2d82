"""What is known of a teacher, and refused, before anything is submitted."""

import json
import shutil

import pytest
from pytest import approx

from nodewise.cli.plan import show_plan
from nodewise.cli.preview import show_preview
from nodewise.core.specs.tasks import TrainTask
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError
from nodewise.workflow.plan.as_begun import model_to_plan
from nodewise.workflow.plan.checks import input_warnings
from nodewise.workflow.plan.identity import RunState, length_keys, training_identity
from nodewise.workflow.plan.make_plan import make_plan
from tests.support import runs, tiny
from tests.support.runs import layout


def _plan(values, goal="train"):
    return make_plan(runs.config_of(values), {goal}, on_slurm=False, dry_run=True)


def _copy(source, target, **keys):
    shutil.copytree(source, target)
    stored = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(stored | keys))
    return target


def test_it_is_converted_sent_and_identified_by_content(distilling, teacher, tmp_path):
    plan = _plan(distilling | {"cache_dir": tmp_path / "cache"})
    run = plan.run
    assert plan.models == [run.model, run.teacher]
    assert run.teacher.entry in TrainTask(run=run, steps=1).inputs
    moved = shutil.copytree(teacher, tmp_path / "moved")
    other = _copy(teacher, tmp_path / "other", rms_norm_eps=1e-3)
    found = [
        training_identity(_plan(distilling | {"distill.teacher": t}).run) for t in (moved, other)
    ]
    assert [each == training_identity(run) for each in found] == [True, False]
    assert run.train_data.key == _plan(distilling | {"train.method": "sft"}).run.train_data.key


def test_a_teacher_stays_on_the_backend_that_the_run_began_with(distilling, tiny_model):
    values = distilling | {"distill.teacher": tiny_model("qwen3_moe"), "model.backend": "megatron"}
    assert not _plan(values).run.teacher.on_transformers
    begun = _plan(values | {"distill.teacher_backend": "transformers"}).run
    assert begun.teacher.on_transformers and not begun.model.on_transformers
    known = {"identity": training_identity(begun), "length": length_keys(begun), "steps": 1}
    state = RunState(id="a", decay_steps=None, evaluation="", status="finished", **known)
    state.save(RunFolder(begun.folder))

    assert training_identity(_plan(values).run) == state.identity
    assert model_to_plan(runs.config_of(values))[0].distill.teacher_backend == "transformers"
    assert not _plan(values | {"seed": 77}).run.teacher.on_transformers


def test_a_sweep_has_each_teacher_and_only_layouts_that_it_can_take(distilling, teacher, tmp_path):
    narrow = tiny.model(tmp_path / "narrow", num_key_value_heads=1)
    space = {"distill.teacher": [str(teacher), str(narrow)], "parallel.tensor": [1, 2]}
    sweep = _plan(distilling | layout(data=2) | {"sweep.space": space}, "sweep").sweep
    assert len({run.teacher.key for run in sweep.variants.values()}) == 2
    assert [bool(sweep.why_invalid(point)) for point in sweep.grid()] == [False] * 3 + [True]
    with pytest.raises(UserError, match=r"distill\.teacher changes what train/loss measures"):
        _plan(distilling | {"sweep.space": space, "sweep.objective": "train/loss"}, "sweep")


def test_another_tokenizer_is_refused_and_an_added_token_is_warned_of(
    distilling, teacher, tmp_path
):
    def with_tokenizer(name, **options):
        tiny.tokenizer(**options).save_pretrained(shutil.copytree(teacher, tmp_path / name))
        return distilling | {"distill.teacher": tmp_path / name}

    with pytest.raises(UserError, match=r"Id 258 is '<\|turn\|>' to the model, and '<\|end\|>'"):
        _plan(with_tokenizer("swapped", specials=["<s>", "</s>", "<|end|>", "<|turn|>"]))
    with pytest.raises(UserError, match="its tokenizer is not the model's"):
        _plan(with_tokenizer("shifted", filler=1))
    run = _plan(with_tokenizer("added", specials=[*tiny.SPECIALS, "<think>"], template="")).run
    assert any("'<think>'" in text for text in input_warnings(run))


def test_a_teacher_without_a_tokenizer_is_not_told_to_set_the_models(distilling, teacher, tmp_path):
    bare = shutil.copytree(teacher, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match=r"^distill.teacher: .*bare has no tokenizer .* beside it"):
        _plan(distilling | {"distill.teacher": bare})


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({"distill.teacher": None}, None, "needs distill.teacher"),
        ({"distill.teacher": "/nowhere"}, None, "^distill.teacher: there is no folder"),
        ({"distill.on_policy": True, "train.export": "best"}, None, "learns on its own"),
        (
            layout(pipeline=2),
            {"model_type": "gemma2"},
            "^distill.teacher: .*parallel.shard: weights",
        ),
        ({"train.engine": "swift"}, None, "the swift engine has no distill"),
    ],
)
def test_what_cannot_run_is_refused(keys, changes, message, distilling, teacher, tmp_path):
    if changes:
        distilling["distill.teacher"] = _copy(teacher, tmp_path / "changed", **changes)
    with pytest.raises(UserError, match=message):
        _plan(distilling | keys)


def test_the_planner_counts_its_weights_its_passes_and_generation(values, tmp_path, capsys):
    def folder(name, hidden, layers):
        shape = {
            "hidden_size": hidden,
            "intermediate_size": 3 * hidden,
            "num_hidden_layers": layers,
        }
        shape |= {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128}
        shape |= {"model_type": "qwen3", "vocab_size": 151936, "tie_word_embeddings": False}
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(shape))
        return tmp_path / name

    def planned(**keys):
        given = {"results_dir": tmp_path, "model.path": student, "cluster.device": "H100"}
        given |= {"data.train": values["data.train"]} | layout(2, 1, 2, **keys)
        show_plan([runs.write_config(tmp_path / "plan.yaml", given)], [], as_json=True)
        return json.loads(capsys.readouterr().out)

    student, teacher = folder("student", 1024, 4), folder("teacher", 4096, 3)
    keys = {"train__method": "distill", "distill__teacher": teacher}
    found, own = planned(**keys), planned(**keys, distill__on_policy=True)["current"]
    weights = 3 * 4096 * (3 * 12288 + 2 * 4096 + 2 * 256) + 2 * 151936 * 4096
    assert found["current"]["memory_parts_gb"]["teacher"] == approx(weights / 2**30, rel=0.05)
    assert found["current"]["step_parts_s"]["teacher"] > 0
    assert "gen" in own["step_parts_s"].keys() - found["current"]["step_parts_s"].keys()
    assert max(each["pipeline"] * each["interleave"] for each in found["layouts"]) == 2
    assert max(each["pipeline"] for each in planned()["layouts"]) == 4


def test_preview_shows_answers_or_prompts(distilling, tmp_path, capsys):
    for on_policy, text in ((False, "at the trained tokens"), (True, "at the model's own answers")):
        values = distilling | {"distill.on_policy": on_policy}
        show_preview([runs.write_config(tmp_path / "given.yaml", values)], [], 1)
        shown = capsys.readouterr().out
        assert text in shown
        assert ("<|end|>\u27e7" in shown) != on_policy
