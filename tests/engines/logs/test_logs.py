import time
import tracemalloc

import pytest

from nodewise.engines.logs.read import read_log
from nodewise.errors import UserError
from tests.engines.logs.made_logs import megatron_arguments, verl_line

STEP = verl_line(1, {"timing_s/step": 2})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Cannot read"),
        ("", "neither verl nor Megatron-LM"),
        ("epoch 1, loss 2.5\n", "neither verl nor Megatron-LM"),
        (verl_line(0, {"val/score": 0.5}), "verl log with no timed step"),
        (verl_line(1, {"timing_s/step": 0}), "verl log with no timed step"),
        (megatron_arguments({"world_size": 16}), "last node's log"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, text, cause):
    path = tmp_path / "job.out"
    if text is not None:
        path.write_text(text)
    with pytest.raises(UserError, match=cause) as refusal:
        read_log(path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize("start", ["", "step:2 - a:", "iteration 1/2 | ", "data.", "{'a': "])
def test_long_lines_take_little_time(tmp_path, start):
    fillers = ["1", " ", ".", "'", "\x1b[", "step:", "iteration ", "(pid=1"]
    path = tmp_path / "job.out"
    path.write_text("".join(f"{start}{filler * 200_000}\n" for filler in fillers) + STEP)
    began = time.process_time()
    assert len(read_log(path).steps) == 1
    assert time.process_time() - began < 5


def test_a_file_with_few_line_ends_is_streamed(tmp_path):
    path = tmp_path / "job.out"
    path.write_text("x" * 40_000_000 + "\n" + STEP)
    tracemalloc.start()
    try:
        assert len(read_log(path).steps) == 1
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
