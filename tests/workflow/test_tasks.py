"""lm-evaluation-harness's tasks as a stage."""

import importlib.util
import re
import shutil

import pytest
from mlflow import MlflowClient

from nodewise.analysis.lm_eval_scores import read_scores
from nodewise.core.config import loader
from nodewise.core.storage.files import read_json, write_text
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError
from nodewise.workflow.plan.lm_eval_files import freeze_tasks
from nodewise.workflow.plan.make_plan import make_plan
from nodewise.workflow.plan.plan import STAGES
from nodewise.workflow.submit.summary import plan_summary
from tests.support import browser, harness, runs
from tests.support.commands import contents, finish, link_checkout, nodewise, start

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def own(tmp_path):
    return harness.write_tasks(tmp_path / "tasks")


def _plan(values, goal="train"):
    return make_plan(runs.config_of(values), {goal}, on_slurm=False, dry_run=True)


def _markers(values):
    plan = _plan(values)
    return {stage: plan.marker(stage) for stage in STAGES if stage != "doctor"}


def _redone(before, values):
    return {stage for stage, marker in _markers(values).items() if marker != before[stage]}


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ({"eval.tasks": ["arc_easy", "piqa"]}, {"fetch", "tasks"}),
        ({"eval.task_fewshot": 0}, {"tasks"}),
        ({"eval.task_limit": 5}, {"tasks"}),
        ({"eval.task_chat_template": True}, {"tasks"}),
        ({"eval.task_batch_size": 1}, set()),
        ({"eval.max_samples": 3}, {"train"}),
        ({"train.steps": 11}, {"train", "tasks"}),
    ],
    ids=lambda value: "+".join(sorted(value)),
)
def test_a_change_redoes_just_the_stages_that_depend_on_it(values, change, stages):
    values |= {"eval.tasks": "piqa"}
    assert _redone(_markers(values), values | change) == stages


def test_tasks_restart_no_study_and_cannot_be_swept(values):
    values |= {"sweep.objective": "eval/loss", "sweep.space": {"train.lr": [1, 2]}}
    before = _plan(values, "sweep").sweep.identity
    assert _plan(values | {"eval.tasks": "piqa"}, "sweep").sweep.identity == before
    with pytest.raises(UserError, match="trials run no tasks"):
        _plan(values | {"sweep.space": {"eval.task_limit": [1, 2]}}, "sweep")


def test_a_task_counts_by_all_that_it_reads_and_by_nothing_else(values, own, tmp_path):
    values |= {"eval.tasks": str(own / "both.yaml")}
    for name in ("both.yaml", "pick.yaml", "again.yaml", "rows.yaml", "prompts.py", "rows.jsonl"):
        before = _markers(values)
        (own / name).write_text((own / name).read_text() + "\n")
        assert _redone(before, values) == {"fetch", "tasks"}, name
    before = _markers(values)
    (own / "say.yaml").write_text("no: [task")
    moved = shutil.copytree(own, tmp_path / "moved")
    assert not _redone(before, values | {"eval.tasks": str(moved / "both.yaml")})


@pytest.mark.parametrize(
    "options",
    [
        "dataset_path: json\ndataset_kwargs: {data_dir: rows}",
        "dataset_path: json\ndataset_kwargs: {data_dir: rows, data_files: {test: '*/*.jsonl'}}",
        "dataset_path: .\ndataset_kwargs: {data_dir: rows}",
        "dataset_path: rows",
    ],
)
def test_a_tasks_data_counts_by_its_path_too(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [tmp_path / "rows" / name for name in ("dev/1.jsonl", "dev/2.jsonl", "test/3.jsonl")]
    for file in files:
        write_text(file, file.name)
    write_text(tmp_path / "a.yaml", f"task: a\n{options}")
    before = freeze_tasks(["a.yaml"], tmp_path / "cache")
    assert [file.path for file in before.data] == files
    files[1].rename(files[2].with_name(files[1].name))
    assert freeze_tasks(["a.yaml"], tmp_path / "cache").key != before.key


def test_a_group_counts_by_the_data_of_every_member(own, tmp_path):
    rows = [shutil.copy(own / "rows.jsonl", tmp_path / f"{n}.jsonl") for n in (1, 2)]
    first, second = (f"dataset_kwargs: {{data_files: {{test: {file}}}}}" for file in rows)
    # One is first met as another's include, and one gets its data from the group.
    write_text(own / "a.yaml", f"include: pick.yaml\ntask: a\n{first}")
    write_text(own / "g.yaml", f"group: g\ntask: [a, pick, {{task: again, {second}}}]")
    write_text(own / "again.yaml", "include: a.yaml\ntask: again")
    watched = {file.path for file in freeze_tasks([str(own / "g.yaml")], tmp_path).data}
    assert watched == {*rows, own / "rows.jsonl"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read .*a.yaml: No such file"),
        ("task: a\n\tb: c", "cannot read .*a.yaml: .*line 2"),
        ("- a", "must hold a task's keys"),
        ("include: rows.yaml", "has no `task:`"),
        ("include: a.yaml", "includes itself"),
        ("task: &a [*a]", "inside the value it names"),
        ("task: a\ninclude: /tasks/rows.yaml", "by an absolute path"),
        ("task: a\ndataset_path: json\ndataset_kwargs: {data_files: b.json}", "reads b.json, but"),
        ("include: pick.yaml", "two are named pick"),
    ],
)
def test_a_bad_task_file_is_refused_by_the_plan(values, own, text, message):
    if text:
        (own / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=f"eval.tasks: .*{message}"):
        _plan(values | {"eval.tasks": [str(own / "pick.yaml"), str(own / "a.yaml")]})


def test_without_lm_eval_the_plan_says_how_to_get_it(values, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: n != "lm_eval" and find(n))
    assert _plan(values).harness is None
    with pytest.raises(UserError, match=r"needs lm-evaluation-harness.*pip install 'lm-eval"):
        _plan(values | {"eval.tasks": "piqa"})


def test_the_job_asks_for_one_device_of_one_node(values):
    values |= {"cluster.accelerator": "cuda", "cluster.nodes": 2, "cluster.devices_per_node": 4}
    asked = _plan(values | {"eval.tasks": "piqa"}).resources
    assert [(asked[s]["nodes"], asked[s]["gres"]) for s in ("train", "tasks")] == [
        (2, "gpu:4"),
        (1, "gpu:1"),
    ]


def test_a_dry_run_shows_the_tasks_and_their_job(values):
    shown = plan_summary(_plan(values | {"eval.tasks": "piqa"}), "train", on_slurm=True)
    assert "tasks:\n  - piqa" in shown
    assert re.findall(r"Slurm job (\w+)", shown)[-2:] == ["train", "tasks"]


@pytest.mark.slow
def test_a_whole_run_from_a_windows_config_with_odd_paths_and_then_other_tasks(common, tmp_path):
    home = tmp_path / "张 三 (it's)"
    own, env = harness.write_tasks(home / "我的 任务"), OFFLINE | {"HOME": str(home)}
    model = shutil.copytree(common["model.path"], home / "小 模型")
    shutil.copy(common["data.train"], home / "训练 数据.jsonl")
    (home / "配置 1.yaml").write_text(
        "name: 实验一\nresults_dir: ~/结果 [1]\t# 注释\nmodel: {path: ~/小 模型}\n"
        "data: {train: 训练 数据.jsonl}\ntrain: {steps: 6, lr: 1e-2, schedule: constant}\n"
        "cluster: {accelerator: cpu, time: 8:00:00}\n"
        "eval:\n  max_new_tokens: 0\n  tasks: [~/我的 任务/pick.yaml, 我的 任务/say.yaml]\n",
        encoding="utf-16",
        newline="\r\n",
    )
    folder = RunFolder(home / "结果 [1]" / "实验一")

    def run(*changes, status=0):
        sets = [word for change in changes for word in ("--set", change)]
        return nodewise("run", "配置 1.yaml", *sets, cwd=home, env=env, status=status)

    def trained():
        return contents(folder.train) | contents(folder.export) | contents(folder.eval)

    assert "has no task arc_esay. Did you mean arc_easy?" in run("eval.tasks=arc_esay", status=2)
    assert not folder.train.exists()

    output, files = run(), [own / "pick.yaml", own / "say.yaml"]
    for name, weights in (("base", model), ("trained", folder.export)):
        harness.assert_same(folder, name, harness.directly(weights, files, tmp_path))
    first = read_scores(folder).scores[0]
    assert re.search(rf"pick +acc +0 +12 +{first.base:.4f} \S+ \S+ +{first.trained:.4f}", output)
    client = MlflowClient(f"sqlite:///{folder.root.parent}/mlflow.db")
    assert client.search_runs(["1"])[0].data.metrics["tasks/trained/pick/acc"] == first.trained
    verdict, charts = browser.sections(folder.report)["tasks"]
    assert f"acc on pick went from {first.base:.4f} to {first.trained:.4f}" in verdict
    assert charts == ["Scores"]

    before = trained()
    output = run("eval.tasks=我的 任务/both.yaml", "eval.task_limit=5")
    assert "do not compare with published figures" in output
    assert re.search(r"both +acc +0 +10 ", output)
    assert not re.search(r"pick +acc", output)
    assert trained() == before
    (kept,) = folder.earlier.glob("*/tasks/scores.json")
    assert read_json(kept)["scores"][0]["trained"] == first.trained
    assert "tasks/base/both/acc" in client.search_runs(["1"])[0].data.metrics
    assert loader.load([folder.config]).eval.task_limit == 5
    assert "nothing to rerun" in nodewise("run", folder.config, cwd=tmp_path, env=env)

    # More steps make another export, of which the scores say nothing.
    link_checkout(home)
    longer = runs.write_config(home / "longer.yaml", {"train.steps": 7})
    finish(start("snakemake", "train", "--configfile", folder.config, longer, cwd=home, env=env))
    assert runs.column(folder, "step")[-1] == 7
    assert not folder.tasks.exists()
    assert 'id="tasks"' not in folder.report.read_text()
