"""Size and nesting, and properties that hold for any config."""

import random

import pytest
import yaml

from nodewise.core.config import loader, yaml_text
from nodewise.core.config.schema import KEYS
from nodewise.errors import UserError
from tests.core.config.examples import ODD_VALUES, REQUIRED, SHIPPED

ARGS = REQUIRED + "engine:\n args:\n"


def _multiplied(line):
    rows = (f"  a{n + 1}: &a{n + 1} {line.format(', '.join([f'*a{n}'] * 9))}\n" for n in range(20))
    return ARGS + "  a0: &a0 {x: 1}\n" + "".join(rows)


BEYOND = {
    "aliases": (_multiplied("[{}]"), ":10: .*over 100,000 keys and values"),
    "merges": (_multiplied("{{<<: [{}]}}"), ":10: .*over 100,000 keys and values"),
    "long aliases": (ARGS + f"  a: &a {'x' * 9999}\n  b: [{'*a, ' * 500}]", ":6: .*4 MiB of text"),
    "recursion": (ARGS + "  a: &a [*a]", r":5: \*a is inside the value it names"),
    "merged into itself": (REQUIRED + "train: &a {<<: *a}", r":3: \*a is inside"),
    "brackets": ("seed: " + "[" * 100_000, ":1: .*more than 32 levels"),
    "indentation": ("".join(f"{' ' * n}a:\n" for n in range(999)), ":32: .*more than 32 levels"),
    "nested aliases": (
        "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(999)),
        ":32: .*more than 32 levels",
    ),
    "long key": (f"? {'k' * 2000}\n: 1", ":1: this key is over 1,000"),
    "size": ("#" * (4 * 2**20 + 1), "is over 4 MiB"),
    "integer": (REQUIRED + f"train: {{steps: {2**63}}}", "train.steps: is too large a number"),
    "float": (ARGS + "  a: 1e999", "engine.args.a: this number is too large"),
    "nodes": (REQUIRED + "cluster: {nodes: 1000000000000}", "less than or equal to 100000"),
}


@pytest.mark.parametrize(("text", "message"), BEYOND.values(), ids=BEYOND)
def test_what_is_beyond_a_limit_is_refused_with_that_limit(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_a_large_config_with_anchors_is_within_the_limits(load):
    shards = [f"/data/shard-{number:05}.jsonl" for number in range(2000)]
    config = load(f"model: {{path: m}}\ndata: {{train: &all {shards}, valid: *all}}")
    assert [source.path for source in config.data.valid] == shards


def _loads_or_is_refused(load, text):
    """Whether it loads. What does, means the same once it has been written."""
    try:
        config = load(REQUIRED, text)
    except UserError as error:
        assert len(str(error)) < 3000, text
        return False
    assert load(loader.to_yaml(config)) == config, text
    return True


def test_any_value_of_any_key_loads_or_is_refused(load):
    chance = random.Random(0)
    texts = [f"{key}: {value}" for key in KEYS for value in chance.sample(ODD_VALUES, 2)]
    texts += ["cluster.device: 0.5"]
    assert {_loads_or_is_refused(load, text) for text in texts} == {True, False}


def test_a_damaged_config_loads_or_is_refused(load):
    chance, outcomes = random.Random(1), set()
    marks = [*"\t\n\r :-#&*!|>'\"[]{},?%@`\\\0\u00a0\uff1a\u201c\ufeff\u2028", "", "<<: ", "---\n"]
    for _ in range(100):
        chars = list(chance.choice(SHIPPED).read_text())
        for _ in range(chance.randint(1, 6)):
            chars[chance.randrange(len(chars))] = chance.choice(marks)
        outcomes.add(_loads_or_is_refused(load, "".join(chars)))
    assert outcomes == {True, False}


def test_what_is_written_reads_back_the_same_by_our_rules_and_by_pyyamls():
    chance = random.Random(2)
    pieces = [*"01e-.:_ #'\"\\\n\t~[{,实\u201c\u00a0", "no", "null", "None", "true", "<<", "8:00"]

    def value(depth):
        text = "".join(chance.choices(pieces, k=chance.randint(0, 4)))
        number = chance.choice([1, -1]) * 10.0 ** chance.randint(-20, 20)
        if depth and chance.random() < 0.5:
            inner = [value(depth - 1) for _ in range(chance.randint(0, 3))]
            return chance.choice([inner, {f"k{n}{text}": v for n, v in enumerate(inner)}])
        return chance.choice([text, text, text, number, int(number), None, True])

    for tree in ({"key": value(3)} for _ in range(1000)):
        text = yaml_text.dump(tree)
        assert repr(yaml_text.parse(text, "", is_config=True)[0]) == repr(tree)
        assert repr(yaml.safe_load(text)) == repr(tree)
