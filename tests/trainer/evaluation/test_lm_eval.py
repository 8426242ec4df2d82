"""The tasks' work on a rank, against a direct call of lm-evaluation-harness."""

import shutil

import pytest

from nodewise.analysis.lm_eval_scores import MODELS, scores_of
from nodewise.core.specs.tasks import HarnessTask
from nodewise.core.storage.files import read_json, write_json
from nodewise.errors import UserError
from nodewise.trainer.entrypoints import harness as rank
from nodewise.trainer.evaluation.lm_eval_run import fill_entry
from nodewise.workflow.plan.lm_eval_files import freeze_tasks
from nodewise.workflow.plan.make_plan import make_plan
from tests.support import harness, runs, tiny

_MANY_SHOTS = {"fewshot": 50}


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(rank, "use_entry", lambda entry: None)
    with harness.offline(tmp_path / "datasets"):
        yield harness.write_tasks(tmp_path / "tasks")


def test_scores_are_lm_evals_own_though_the_tasks_files_and_data_are_gone(own, values, tmp_path):
    files, prepared = [own / "pick.yaml", own / "say.yaml"], runs.prepare(values)
    settings = {"eval.task_fewshot": 2, "eval.task_limit": 7, "eval.task_chat_template": True}
    config = runs.config_of(values | settings | {"eval.tasks": [*map(str, files)]})
    plan = make_plan(config, {"train"}, on_slurm=False)
    folder, tasks = plan.folder, plan.harness.tasks
    tiny.model(folder.export, "qwen3")
    options = {"num_fewshot": 2, "limit": 7, "apply_chat_template": True}
    expected = [
        harness.directly(m, files, tmp_path / "datasets", **options)
        for m in (prepared.model.source, folder.export)
    ]
    assert list(fill_entry(tasks, tmp_path / "partial")) == []
    shutil.move(tmp_path / "partial", tasks.entry)
    for gone in (own, tmp_path / "datasets"):
        shutil.rmtree(gone)

    folder.tasks.mkdir()
    for model in MODELS:
        rank.run(HarnessTask(run=plan.run, harness=plan.harness, model=model, output=folder.tasks))
    found = scores_of("", *(read_json(folder.tasks / f"{model}.json") for model in MODELS))
    folder.scores.write_text(found.model_dump_json())
    for model, direct in zip(MODELS, expected, strict=True):
        harness.assert_same(folder, model, direct)
    assert [(s.task, s.metric, s.shots, s.samples) for s in found.scores] == [
        ("pick", "acc", 2, 7),
        ("pick", "acc_norm", 2, 7),
        ("say", "exact_match,first", 2, 7),
    ]
    assert found.is_partial and found.chat_template

    shutil.rmtree(tasks.entry / "data")
    with pytest.raises(UserError, match="asks for data that was not fetched"):
        rank.run(HarnessTask(run=plan.run, harness=plan.harness, model="trained", output=tmp_path))


def test_after_another_trainer_the_base_is_read_as_it_came_and_must_be_whole(own, values, tmp_path):
    model = shutil.copytree(values["model.path"], tmp_path / "model")
    # The same key may name a kernel, which transformers would fetch from the hub and run.
    kernel = {"attn_implementation": "flash_attention_2"}
    write_json(model / "config.json", read_json(model / "config.json") | kernel)
    original = values["model.path"]
    values |= {"train.engine": "swift", "model.path": model, "eval.tasks": str(own / "pick.yaml")}
    plan = make_plan(runs.config_of(values), {"train"}, on_slurm=False, dry_run=True)
    list(fill_entry(plan.harness.tasks, plan.harness.tasks.entry))
    task = HarnessTask(run=plan.run, harness=plan.harness, model="base", output=tmp_path)
    rank.run(task)
    expected = harness.directly(original, [own / "pick.yaml"], tmp_path / "datasets")
    assert read_json(task.result)["results"] == expected["results"]
    with pytest.raises(UserError, match=r"Sample larger.*eval\.task_fewshot, now 50"):
        rank.run(task.model_copy(update={"harness": plan.harness.model_copy(update=_MANY_SHOTS)}))

    shutil.copytree(model, plan.folder.export)
    write_json(model / "config.json", read_json(model / "config.json") | {"num_hidden_layers": 5})
    with pytest.raises(UserError, match="has changed since the job was submitted"):
        rank.run(task)
    shutil.copy(model / "config.json", plan.folder.export)
    with pytest.raises(UserError, match=r"lacks model\.layers\.4.* random weights"):
        rank.run(task.model_copy(update={"model": "trained"}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("doc_to_text: '{{nothing}}'", "cannot load a.yaml.*nothing"),
        ("doc_to_text: !function prompts.absent", "cannot load a.yaml.*absent"),
        ("dataset_path: some/name\ndataset_kwargs: {}", "cannot load a.yaml or its data"),
        ("unsafe_code: true", "a runs the code that a model writes"),
    ],
)
def test_a_task_that_cannot_run_is_refused_when_it_is_fetched(own, tmp_path, keys, message):
    (own / "a.yaml").write_text(f"include: say.yaml\ntask: a\n{keys}")
    with pytest.raises(UserError, match=message):
        list(fill_entry(freeze_tasks([str(own / "a.yaml")], tmp_path), tmp_path / "entry"))


def test_a_task_whose_scoring_fails_is_warned_of_when_it_is_fetched(own, tmp_path):
    (own / "a.yaml").write_text(
        "include: say.yaml\ntask: a\nprocess_results: !function prompts.ask"
    )
    (warning,) = fill_entry(freeze_tasks([str(own / "a.yaml")], tmp_path), tmp_path / "entry")
    assert "TypeError" in warning
