"""Nothing is run, and odd input ends in a message."""

import random

import pytest

from nodewise.engines.importer.shell import reading
from nodewise.engines.importer.shell.script import read_script
from nodewise.errors import UserError
from tests.engines.importer.shell.snippets import SNIPPETS


def test_nothing_is_executed_or_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings").write_text("A=1\n")
    script = read_script(
        "touch a\nX=$(touch b) Y=`touch c`\necho 1 > d\ncat <(touch e) > >(touch f)\n"
        "eval 'touch g'\nbash -c 'touch h'\ncat <<E | tee i\n$(touch j)\nE\n"
        "echo $((k[$(touch k)])) ${Z:-$(touch l)}\n"
        "source settings\nx $A $(cat settings) $(<settings)"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["settings"]
    assert all(word.unknown for word in script.commands[-1].words[1:])


@pytest.mark.parametrize(
    "part",
    ['x "a', "x 'a", "x $(a", "x ${a", "if a; then b", "done", "x a(b)", "x <<E", "A=(a", "| x"],
)
def test_the_part_that_is_not_understood_is_named(part):
    with pytest.raises(UserError) as error:
        read_script(f"a=1\n{part}\n")
    assert str(error.value).startswith("line 2: ")
    assert part in str(error.value)


HOSTILE = {
    "recursion": "f() { f; }; f",
    "forks": "f() { f | f & }; f",
    "eval": "a='eval $a'; eval $a",
    "variable": "a=a; x $((a))",
    "doubling": "a=x; for i in {1..99}; do a=$a$a; done",
    "array": "a=(x); for i in {1..99}; do a+=(${a[@]}); done",
    "holes": "a=$U; for i in {1..99}; do a=$a$a; done",
    "endless": "i=0; while true; do ((i += 1)); done",
    "range": "x {1..999999999999}",
    "seq": "x $(seq 999999999999)",
    "braces": "x " + "{a,b}" * 50,
    "substitutions": "x " + "$(" * 999 + ")" * 999,
    "sums": "x " + "$((" * 40 + "a) " * 40,
    "subshells": "( " * 999 + "x" + " )" * 999,
    "brackets": "x $((" + "(" * 999 + "1" + ")" * 999 + "))",
    "binary": "\0\1",
}


@pytest.mark.parametrize("text", HOSTILE.values(), ids=HOSTILE)
def test_work_is_bounded(text, monkeypatch):
    monkeypatch.setattr(reading, "MAX_STEPS", 10_000)
    with pytest.raises(UserError, match=r"^line 1: "):
        read_script(text)


def test_patterns_and_powers_do_not_explode():
    text = f"a={'a' * 60}; [[ $a == {'*a' * 30}b ]]; [[ $a =~ (a+)+b ]]; x $((9**9**9**2 * 0))"
    assert read_script(text).commands


def test_damaged_scripts_give_a_result_or_a_message():
    chance = random.Random(0)
    for _ in range(200):
        chars = list(chance.choice(SNIPPETS))
        for _ in range(2):
            chars[chance.randrange(len(chars))] = chance.choice([*"\"'`$(){}[]\\\n;&|<>#= é", ""])
        try:
            read_script("".join(chars))
        except UserError as error:
            assert str(error).startswith("line ")
