"""A method lives in its own files. `tests/extending` adds one."""

import ast
import pkgutil

import pytest

from nodewise.core.config.methods.registry import METHODS
from tests.support.needs import CHECKOUT


def _asks_which_method(node):
    """A comparison of something called a method with the name of one."""
    if not isinstance(node, ast.Compare | ast.Match):
        return False
    compared = ast.unparse(node.subject if isinstance(node, ast.Match) else node)
    texts = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
    return "method" in compared and not texts.isdisjoint(METHODS)


def test_no_code_asks_which_method_this_is():
    assert _asks_which_method(ast.parse('config.train.method == "grpo"', mode="eval").body)
    asking = [
        f"{file}:{node.lineno}"
        for file in CHECKOUT.glob("src/**/*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if _asks_which_method(node)
    ]
    assert asking == []


@pytest.mark.parametrize("name", METHODS)
def test_each_names_a_trainer_half_that_is_complete(name):
    from nodewise.trainer.method_steps import Steps

    steps = pkgutil.resolve_name(METHODS[name].trainer)
    assert issubclass(steps, Steps)
    assert not steps.__abstractmethods__
