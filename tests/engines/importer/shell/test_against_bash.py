"""Each snippet calls `show`. In bash that is a function that prints its arguments."""

import subprocess

import pytest

from nodewise.engines.importer.shell.paste import Paste
from nodewise.engines.importer.shell.script import read_script
from tests.engines.importer.shell.snippets import SNIPPETS

SHOW = "show() { printf '%s\\0' \"$@\" '<end>' >&3; }; exec 3>&1 >/dev/null\n"
ARGUMENTS = ["one", "two words", "3"]


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_words_are_those_of_bash(snippet, tmp_path):
    printed = subprocess.run(
        ["bash", "-c", SHOW + snippet, "script", *ARGUMENTS],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={"PATH": "/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
    ).stdout
    expected = [call.split("\0")[:-1] for call in printed.split("<end>\0")[:-1]]
    script = read_script("\n".join(Paste(snippet).rows), ARGUMENTS)
    assert expected
    assert [[word.text for word in command.words[1:]] for command in script.commands] == expected
