"""Size and nesting, and properties that hold for any script."""

import json
import random
import re

import pytest

from nodewise.core.config import loader, yaml_text
from nodewise.errors import UserError
from tests.engines.importer import scripts

JOBS = [scripts.MEGATRON, scripts.PAI, scripts.VERL, scripts.SWIFT, scripts.LLAMAFACTORY]
SWIFT = "swift sft --model m --dataset d --learning_rate 3e-5"
ALIASES = "model: m\na0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)
)
BEYOND = {
    "bytes": ("job.sh", "#" * (2**20 + 1), "over 1 MiB"),
    "characters": ("job.sh", "#" * 500_001, "longer than 500,000 characters"),
    "lines": ("job.sh", "echo\n" * 10_001, "line 10001: .*longer than 10,000 lines"),
    "calls": ("job.sh", f"f() {{ f; }}; f; {SWIFT}", "line 1: .*more than 64 levels"),
    "lists": ("job.sh", f"{SWIFT} --x '{'[' * 5000}{']' * 5000}'", "nests too deeply"),
    "aliases": ("job.YAML", ALIASES, "over 100,000 keys and values"),
    "written aliases": (
        "job.sh",
        f"cat > a.yaml <<E\n{ALIASES}E\nllamafactory-cli train a.yaml",
        "over 100,000 keys and values",
    ),
    "recursion": ("job.yaml", "model: &a {b: *a}", "inside the value it names"),
    "brackets": ("job.yaml", "model: " + "[" * 9999, "more than 32 levels"),
}
ODD_WORDS = [
    *("0", "-1", "0.5", "1e999", "9" * 25, "9" * 300, "nan", "true", "null", "None", "''", "实验"),
    *("[]", "[1,2]", "1,2", "1:2", "a=b", "'a b'", "'{\"a\":1}'", "$X", "~x", "--x"),
]


@pytest.mark.parametrize(("name", "text", "message"), BEYOND.values(), ids=BEYOND)
def test_what_is_beyond_a_limit_is_refused_with_that_limit(imported, name, text, message):
    with pytest.raises(UserError, match=message):
        imported(text, name=name)


def test_a_long_script_is_within_the_limits(imported):
    settings = "".join(f"A{n}=${{B{n}:-{n}}} # a note\n" for n in range(1500))
    assert imported(f"{settings}{SWIFT} --max_steps $A1234").values["train.steps"] == 1234


def test_any_values_give_a_config_that_reads_back_or_a_message(imported):
    chance, configs = random.Random(0), 0
    for _ in range(60):
        text = chance.choice(JOBS)
        for _ in range(chance.randint(1, 3)):
            word = chance.choice(list(re.finditer(r"(?<=[ =])[\w./][\w./,-]*", text)))
            text = text[: word.start()] + chance.choice(ODD_WORDS) + text[word.end() :]
        try:
            tree = loader.nested(imported(text, engine=chance.choice(["auto", "mcore"])).values)
        except UserError as error:
            assert "job.sh" in str(error), text
            continue
        configs += 1
        assert yaml_text.parse(yaml_text.dump(tree), "", is_config=True)[0] == tree, text
        assert json.loads(json.dumps(tree, allow_nan=False)) == tree, text
    assert configs > 30


@pytest.mark.parametrize("job", JOBS, ids=["megatron", "pai", "verl", "swift", "llamafactory"])
def test_spacing_comments_and_line_ends_change_no_value(imported, job):
    chance, expected = random.Random(1), imported(job).values

    def respaced(line):
        gaps = [" ", "\t", "  ", *([] if line.startswith("#") else [" \\\n "])]
        return re.sub(r" (?=--\w|\w+\.[\w.]+=)", lambda _: chance.choice(gaps), line)

    for _ in range(4):
        text = "".join(map(respaced, job.splitlines(keepends=True)))
        text += chance.choice(["", "\n\n", "# 注释 --lr 1 'x"])
        text = chance.choice(["", "\ufeff"]) + text.replace("\n", chance.choice(["\n", "\r\n"]))
        assert imported(text).values == expected, text
