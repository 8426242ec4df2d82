"""The README and the manual's pages, and the code in them."""

import re
import shlex

from tests.support.needs import CHECKOUT

PAGES = [CHECKOUT / "README.md", CHECKOUT / "config/README.md", *CHECKOUT.glob("docs/**/*.md")]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [code for kind, code in _BLOCK.findall(page.read_text()) if kind == language]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def commands(block):
    """Each as its words, up to a redirection."""
    lines = [re.sub(r" > \S+", "", line) for line in block.replace("\\\n", "").splitlines()]
    return [words for line in lines if (words := shlex.split(line, comments=True))]
