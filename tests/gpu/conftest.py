import pytest

from nodewise.launch.resources import local_gpus


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not local_gpus():
        pytest.skip("needs a CUDA GPU")
