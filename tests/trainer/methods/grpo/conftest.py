import pytest

from tests.support import grpo


@pytest.fixture
def values(values, tmp_path_factory):
    return values | grpo.tiny_task(tmp_path_factory.getbasetemp())
