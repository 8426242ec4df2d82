"""The tasks' work on a rank, against a direct call of lm-evaluation-harness."""

import shutil

import datasets
import huggingface_hub.constants
import pytest

from nodewise.errors import UserError
from nodewise.evaluation.harness import fill_entry
from nodewise.evaluation.scores import MODELS, scores_of
from nodewise.pipeline.plan import make_plan
from nodewise.pipeline.task_files import freeze_tasks
from nodewise.ranks import harness as rank
from nodewise.specs.tasks import HarnessTask
from nodewise.storage.files import read_json
from tests.support import harness, runs, tiny


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(rank, "use_entry", lambda entry: None)
    # Describing the environment takes seconds each time.
    monkeypatch.setattr("torch.utils.collect_env.get_pretty_env_info", str)
    return harness.write_tasks(tmp_path / "tasks")


def test_scores_are_lm_evals_own_though_the_tasks_files_and_data_are_gone(own, values, tmp_path):
    files, runs_as = [own / "pick.yaml", own / "say.yaml"], runs.prepare(values)
    settings = {"eval.task_fewshot": 2, "eval.task_limit": 7, "eval.task_chat_template": True}
    config = runs.config_of(values | settings | {"eval.tasks": [*map(str, files)]})
    plan = make_plan(config, {"train"}, on_slurm=False)
    folder, tasks = plan.folder, plan.harness.tasks
    tiny.model(folder.export, "qwen3")
    options = {"num_fewshot": 2, "limit": 7, "apply_chat_template": True}
    expected = [
        harness.directly(m, files, tmp_path / "datasets", **options)
        for m in (runs_as.model.source, folder.export)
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
