import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator

from nodewise.cli.starter import write_starter
from nodewise.core.config import loader, yaml_text
from nodewise.core.config.json_schema import json_schema
from nodewise.core.config.schema import KEYS
from nodewise.errors import UserError
from tests.core.config.examples import ODD_VALUES, REQUIRED, SHIPPED
from tests.support.commands import nodewise

EDITOR = Draft7Validator(json_schema())


def _faults(tree):
    return [error.message for error in EDITOR.iter_errors(tree)]


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_every_shipped_config_is_valid_as_either_version_of_yaml_reads_it(file):
    assert _faults(yaml.safe_load(file.read_text())) == _faults(yaml_text.read(file)[0]) == []


@pytest.mark.parametrize(
    "text",
    [
        "",
        "parallel: auto\ntrain:\ncluster: {setup: module load a, env: {A: 1, B: true, C: null}}",
        "data: {train: [a, {path: b, split: c}], valid: {path: d}}\nscale: {nodes: 2}",
        "train.lr: 1e-5\ncluster.env.A: b\nengine: {args.c: 1}",
        "train: {lr: 1e-5, steps: 1e3, packing: no}\ncluster: {time: 8:00:00, mem: 64000}",
    ],
)
def test_short_forms_and_partial_layers_are_valid(load, text):
    load(REQUIRED, text)
    assert _faults(yaml.safe_load(text)) == []


@pytest.mark.parametrize(
    "text",
    [
        *("train: {lrr: 1}", "train.lrr: 1", "lr: 1", "train: {lr: fast}", "train: {steps: 0}"),
        *("train: {method: ppo}", "parallel: fast", "train: 5", "data: {train: {split: a}}"),
        *("train.steps: 1.5", "cluster: {nodes: true}", "data: {train: []}"),
    ],
)
def test_mistakes_are_marked(load, text):
    with pytest.raises(UserError):
        load(REQUIRED, text)
    assert _faults(yaml.safe_load(text))


def test_whatever_the_loader_accepts_for_a_key_is_valid():
    accepted = 0
    for text in ODD_VALUES:
        for key in KEYS:
            try:
                value = yaml_text.parse(text, "")[0]
                loader.from_values({"model.path": "m", "data.train": "t", key: value})
            except UserError:
                continue
            accepted += 1
            # A decimal number where text is wanted is better quoted, and editors may say so.
            assert isinstance(value, float) or not _faults(loader.nested({key: value})), (key, text)
    assert accepted > len(KEYS)


def test_every_key_is_offered_with_its_description(tmp_path):
    Draft7Validator.check_schema(schema := json.loads(nodewise("schema", cwd=tmp_path)))
    for key, field in KEYS.items():
        found = schema
        for part in key.split("."):
            found = found["properties"][part]
        assert found["description"].startswith(field.description)


def test_init_points_editors_at_the_schema(tmp_path):
    write_starter(tmp_path)
    text = (tmp_path / "config.yaml").read_text()
    named = re.match(r"# yaml-language-server: \$schema=(\S+)\n", text)[1]
    assert Draft7Validator(json.loads((tmp_path / named).read_text())).is_valid(
        yaml.safe_load(text)
    )
