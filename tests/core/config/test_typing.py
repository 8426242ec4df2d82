"""Configs as they come from an editor, a chat or a web page."""

import json

import pytest

from nodewise.analysis.tracking.sent import TrackingStore
from nodewise.core.config import loader
from nodewise.errors import UserError
from tests.core.config.examples import REQUIRED

BASE = "model: {path: m}\ndata:\n  train: t.jsonl\n"


@pytest.mark.parametrize(
    "text",
    [
        "train:\t\n  lr:\t1e-4\t# peak\n\t\n\t# a note\n  steps: 1000\t",
        "train: {lr: 1e-4,\tsteps: 1_000}",
        "train: {lr: !!float 1e-4, steps: 1e3}",
        "train:\r  lr: '0.0001'\r  steps: '1000' # 步数\uff1a\u201c一千\u201d\r",
        "train.lr: 1.E-4\ntrain: {<<: {steps: 1000}}\ncluster:\n  # nodes: 2",
    ],
)
def test_other_ways_to_write_the_same(load, text):
    assert load(REQUIRED + text) == load(REQUIRED + "train: {lr: 0.0001, steps: 1000}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        # YAML itself would take these, and mean something else.
        ("  system_prompt: \u201cBe brief.\u201d", ":4: data.system_prompt: \u201c is no quote"),
        ('  system_prompt: "Use \\boxed{}"', r":4: .*\\boxed.*single"),
        ("  system_prompt: End with #### and a number", ":4: .*starts a comment"),
        ("  system_prompt: None", ":4: .*write null"),
        ("cluster:\n  qos: high\u00a0# for now", r":5: cluster.qos: .*U\+00A0 \(no-break space\)"),
        ("cluster:\n  qos: high\u200b", r":5: .*zero width space"),
        ("cluster:\n\u3000qos: high", r":5: .*ideographic space"),
        ("cluster: {env: {CUDA_VISIBLE_DEVICES: 0,1}}", ":4: cluster.env: `1` has no value"),
        ("cluster: {env: {A=1}}", "`A=1` has no value"),
        ("engine: {args: {lora_rank\uff1a8}}", "has no value.*fullwidth colon"),
        ("results_dir: $SCRATCH/runs", ":4: results_dir: holds a variable"),
        ("cache_dir: /x/${USER}", ":4: cache_dir: holds a variable"),
        ("results_dir: \uff5e/runs", "start it with ~/.*fullwidth tilde"),
        # And these it refuses, at another line or in words of its own.
        ("train:\n  lr\uff1a1e-5", ":4: train must hold keys.*fullwidth colon"),
        ("train:\n  lr\uff1a1e-5\n  steps: 3", ":5: .*fullwidth colon"),
        ("train:\n  steps: 3\n  lr\uff1a1e-5\n\n  min_lr: 0", ":6: .*fullwidth colon"),
        ("train:\u00a0\n  steps: 3", ":4: .*no-break space"),
        ("train:\n  lr:1e-5\n  steps: 3", ":5: .*space after the colon"),
        ("train:\n  steps: 3\n  lr = 1e-5\n", ":6: .*with a colon"),
        ("train:\n  steps: 3\n\tlr: 1", ":6: .*not tabs"),
        ("train:\n  steps: 3\n  \tlr: 1", ":6: .*not tabs"),
        ("train: {lr: 1e\u22125}", ":4: train.lr: .*minus sign"),
        ("train: {method: \uff53\uff46\uff54}", "fullwidth latin small letter s"),
        ("train: {LR: 1}", r"Did you mean train.lr\?"),
        ("cluster: {time: 8\uff1a00\uff1a00}", "must be a time.*fullwidth colon"),
        ("  system_prompt: Answer: briefly", ":4: .*Put the value in quotes"),
        ("  valid: *.jsonl", ":4: .*Put the value in quotes"),
        ('  valid: "C:\\data"', ":4: .*Use single quotes"),
        ('  valid: "a.jsonl\nseed: 1\nname: b\n', ":4: not valid YAML"),
        ("name: {{ name }}", ":4: .*quotes"),
        ("```\n", ":4: .*code fence"),
        ("results_dir: ~", ":4: results_dir: has no value.*lone ~"),
        ("name: my first run", "try my-first-run"),
        ("seed: 1\n\x1b[0m", r":5: U\+001B is not text"),
        ("train.lr: 1\ntrain: {lr: 2}", ":5: train.lr is already set on line 4"),
    ],
)
def test_a_slip_is_refused_with_its_line_and_the_remedy(load, text, message):
    with pytest.raises(UserError, match=message):
        load(BASE + text)


@pytest.mark.parametrize(
    "prompt", ["\u201c你好\u201d", "None", "a\u00a0", "a #### b", "\\boxed{}", "a: b", "\U0001f642"]
)
def test_any_text_can_be_given_in_quotes_and_survives_being_written(load, prompt):
    config = load(f"{BASE}  system_prompt: '{prompt}'")
    assert config.data.system_prompt == prompt
    assert load(loader.to_yaml(config)) == config
    assert load(json.dumps(config.model_dump(mode="json"), indent="\t")) == config


def test_a_hash_in_an_override_is_text(load):
    config = load(REQUIRED, sets=["data.system_prompt=End with #### 1", "data.valid=a #2.jsonl"])
    assert config.data.system_prompt == "End with #### 1"
    assert config.data.valid[0].path == "a #2.jsonl"


def test_a_tilde_is_the_home_folder(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = load(REQUIRED + "results_dir: ~/我的 结果\ntracking: {uri: 'sqlite:///~/m.db'}")
    assert load(REQUIRED + "engine: {entry: ~/a.py}").engine.entry == f"{tmp_path}/a.py"
    assert config.cache == tmp_path / "我的 结果" / "cache"
    assert TrackingStore.of(config).database == tmp_path / "m.db"


def test_a_folder_that_has_a_dollar_in_its_name_can_be_used(load, tmp_path):
    (tmp_path / "$odd").mkdir()
    assert load(f"{REQUIRED}results_dir: {tmp_path}/$odd/r").results_dir == tmp_path / "$odd" / "r"


@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le", "utf-32"])
def test_other_encodings_are_named_as_the_cause(load, encoding):
    with pytest.raises(UserError, match=r"0.yaml:\d: .*UTF-8"):
        load(f"{REQUIRED}name: 实验".encode(encoding))


def test_digits_stay_as_typed_where_the_key_takes_text(load):
    config = load(BASE + "name: 20250101_001\nseed: 1_000\ncluster: {env: {A: +1}}")
    assert (config.name, config.seed, config.cluster.env) == ("20250101_001", 1000, {"A": "+1"})
    assert load(BASE, sets=["name=20250101_001"]).name == "20250101_001"
    (source,) = load(BASE, sets=["data.train={path: 1_000, split: 2_000, weight: 3}"]).data.train
    assert (source.path, source.split, source.weight) == ("1_000", "2_000", 3)


def test_none_in_an_override_is_refused_as_in_a_file(load):
    with pytest.raises(UserError, match="write null"):
        load(BASE, sets=["data.system_prompt=None"])


@pytest.mark.parametrize("command", ["text{}", "times", "right)", "neq", "end{}", "Pi"])
def test_latex_between_double_quotes_is_refused(load, command):
    with pytest.raises(UserError, match="Use single"):
        load(f'{BASE}  system_prompt: "Use \\{command}"')
    config = load(f'{BASE}  system_prompt: "Use\\n\\t\\\\{command}"')
    assert config.data.system_prompt == f"Use\n\t\\{command}"
