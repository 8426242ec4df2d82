"""Local tasks for lm-evaluation-harness, and what it makes of them when it is called directly."""

import contextlib
import random

import pytest
from pytest import approx

from nodewise.analysis.lm_eval_scores import read_scores
from nodewise.core.storage.files import read_lines
from tests.support import tiny

_FILES = {
    "rows.yaml": """dataset_path: json
dataset_kwargs: {data_files: {test: 'ROWS'}}
test_split: test
""",
    "pick.yaml": """include: rows.yaml
task: pick
output_type: multiple_choice
doc_to_text: !function prompts.ask
doc_to_choice: choices
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
""",
    "say.yaml": """include: rows.yaml
task: say
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{choices[label]}}"
generation_kwargs: {until: ["\\n"], max_gen_toks: 4}
filter_list: [{name: first, filter: [{function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
""",
    "again.yaml": "include: pick.yaml\ntask: again\ntag: more\ndoc_to_text: question\n",
    "both.yaml": """group: both
task: [pick, more]
aggregate_metric_list: [{metric: acc}]
""",
    "prompts.py": "def ask(doc):\n    return f\"问 {doc['question']}:\"\n",
}


def write_tasks(folder):
    draw = random.Random(0)

    def word():
        return "".join(draw.choices("abcdexyzQ", k=draw.randint(1, 4)))

    folder.mkdir(parents=True)
    rows = [
        {"question": word(), "choices": [word(), word(), word()], "label": n % 3} for n in range(12)
    ]
    quoted = str(tiny.write_rows(folder / "rows.jsonl", rows)).replace("'", "''")
    for name, text in _FILES.items():
        (folder / name).write_text(text.replace("ROWS", quoted))
    return folder


@contextlib.contextmanager
def offline(cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", cache)
        # Describing the environment takes seconds each time.
        patch.setattr("torch.utils.collect_env.get_pretty_env_info", str)
        yield


def directly(model, tasks, cache, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    with offline(cache):
        return lm_eval.simple_evaluate(
            model="hf",
            model_args={"pretrained": str(model), "dtype": "float32"},
            tasks=list(map(str, tasks)),
            task_manager=TaskManager(include_defaults=False),
            device="cpu",
            **options,
        )


def assert_same(folder, model, expected):
    """The scores, and each sample's prompt and log-probabilities or answer."""
    scores = [score for score in read_scores(folder).scores if score.task in expected["results"]]
    assert {score.task for score in scores} == expected["results"].keys()
    for score in scores:
        metric, _, applied = score.metric.partition(",")
        wanted = expected["results"][score.task]
        assert getattr(score, model) == approx(wanted[f"{metric},{applied or 'none'}"])
        error = wanted[f"{metric}_stderr,{applied or 'none'}"]
        assert getattr(score, f"{model}_stderr") == approx(error)
    ours = read_lines(folder.tasks / f"{model}.samples.jsonl")
    for task, rows in expected["samples"].items():
        for got, row in zip([r for r in ours if r["task"] == task], rows, strict=True):
            assert got["arguments"][0][0] == row["arguments"][0][0]
            assert _answers(got) == approx(_answers(row), abs=1e-4)


def _answers(row):
    return [each if isinstance(each, str) else each[0] for each in row["filtered_resps"]]
