import math

import pytest
from pytest import approx

from nodewise.engines.logs.read import read_log
from tests.engines.logs.made_logs import RAY, verl_config, verl_line, verl_log

TIMINGS = {"gen": 60.0, "update_actor": 30.0, "step": 100.0}
CONFIG = {
    "actor_rollout_ref.actor.ppo_mini_batch_size": 64,
    "actor_rollout_ref.model.custom_chat_template": "{% if x %}'n': 9, }} " * 9,
    "actor_rollout_ref.rollout.engine": {"a": [{"n": 7}]},
    "actor_rollout_ref.rollout.n": 5,
    "actor_rollout_ref.rollout.val_kwargs.n": 1,
    "critic.ppo_mini_batch_size": 32,
    "data.max_prompt_length": 512,
    "data.max_response_length": 1024,
    "data.train_batch_size": 256,
    "trainer.n_gpus_per_node": 16,
    "trainer.nnodes": 2,
    "trainer.save_freq": 5,
    "trainer.test_freq": 10,
}
SETTINGS = {
    "train.global_batch_size": 256,
    "grpo.group_size": 5,
    "grpo.mini_batch_size": 64,
    "grpo.max_new_tokens": 1024,
    "data.max_length": 512,
    "train.save_every": 5,
    "eval.every": 10,
    "cluster.nodes": 2,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "verl.log"


def read(path, text):
    path.write_text(text)
    return read_log(path)


def test_metrics_get_nodewise_names_and_throughput_covers_all_devices(path):
    extra = {"actor/lr": "np.float64(1e-06)", "perf/mfu/actor": 0.3, "response_length/max": 1024}
    log = read_log(verl_log(path, TIMINGS, steps=2, devices=16, **extra))
    assert (log.framework, log.devices, len(log.steps)) == ("verl", 16, 2)
    assert log.steps[1] == {
        "step": 2,
        "timing_s/step": 100,
        "timing_s/gen": 60,
        "timing_s/update_actor": 30,
        "train/loss": 0.02,
        "train/grad_norm": 0.5,
        "train/lr": 1e-6,
        "train/tokens": 1_000_000,
        "perf/tokens_per_s": 10_000,
        "perf/mfu": 0.3,
        "reward/mean": 0.4,
        "response_length/max": 1024,
    }


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("inside", [(), ("save_checkpoint",), ("testing", "save_checkpoint")])
def test_the_step_excludes_pauses_in_every_version(path, inside, every):
    timings = TIMINGS | {"testing": 40.0, "save_checkpoint": 15.0}
    log = read_log(verl_log(path, timings, devices=8, pause_every=every, inside_step=inside))
    assert [step["timing_s/step"] for step in log.steps] == approx([100] * 5)
    assert (log.devices, log.steps[1]["timing_s/testing"]) == (8, 40)
    assert log.steps[1]["perf/tokens_per_s"] == approx(10_000)


def test_a_short_pause_is_not_taken_for_time_that_every_step_lacks(path):
    log = read_log(verl_log(path, TIMINGS | {"testing": 8.0}, pause_every=2))
    assert log.steps[1]["timing_s/step"] == 100


@pytest.mark.parametrize(
    ("name", "seconds", "key"),
    [
        ("reshard", 2, "detail/reshard"),
        ("agent_loop/tool_calls/max", 2, "detail/agent_loop/tool_calls/max"),
        ("of_a_fork", 9, "timing_s/of_a_fork"),
        ("of_a_fork", 50, "detail/of_a_fork"),
    ],
)
def test_nested_timers_are_details(path, name, seconds, key):
    assert read_log(verl_log(path, TIMINGS | {name: seconds})).steps[0][key] == seconds


def test_a_timer_printed_after_the_step_is_no_part_of_it(path):
    timers = {"gen": 60, "filter": 5, "testing": 30, "step": 95, "eval_total": 30}
    (step,) = read(path, verl_line(1, {f"timing_s/{k}": s for k, s in timers.items()})).steps
    assert (step["timing_s/step"], step["timing_s/filter"]) == (65, 5)
    assert step["detail/eval_total"] == 30


@pytest.mark.parametrize("prefix", ["", RAY, "0: ", f"2025-03-01T12:00:00Z {RAY}"])
def test_the_printed_config_outranks_overrides(path, prefix):
    lines = verl_config(CONFIG, prefix).splitlines(keepends=True)
    text = "(WorkerDict pid=7) kwargs: {'n': 1, 'logprobs': 0}\n".join(lines)
    log = read(path, "+ main_ppo trainer.nnodes=4\n" + text + verl_line(1, {"timing_s/gen": 1}))
    assert (log.settings, log.devices) == (SETTINGS, 32)


def test_echoed_overrides(path):
    echo = " ".join(f"{key}={value}" for key, value in CONFIG.items() if isinstance(value, int))
    echo += " trainer.save_freq=-1 trainer.test_freq=-1\n"
    log = read(path, echo + verl_line(1, {"timing_s/step": 10, "perf/throughput": 100}))
    expected = SETTINGS | {"eval.every": 0}
    del expected["train.save_every"]
    assert (log.settings, log.steps[0]["perf/tokens_per_s"]) == (expected, 3200)


def test_an_old_log_has_tokens_from_lengths_and_no_rounded_figures(path):
    old = {"prompt_length/mean": 100, "response_length/mean": 300, "actor/lr": "0.000"}
    step = read_log(verl_log(path, TIMINGS, config=CONFIG, **old, **{"mfu/actor": 0})).steps[0]
    assert step["train/tokens"] == 256 * 5 * 400
    assert not {"train/lr", "perf/mfu"} & step.keys()


@pytest.mark.parametrize(("end", "seconds"), [(" - timing_s/step:130.2", 130.2), ("", 104.5)])
def test_typed_lines_need_no_line_end(path, end, seconds):
    lines = [f"step:{n} - timing_s/gen:64.4 - timing_s/update_actor:40.1{end}" for n in (3, 4)]
    for count in (1, 2):
        steps = read(path, "\n".join(lines[:count])).steps
        assert [step["timing_s/step"] for step in steps] == approx([seconds] * count)


def test_a_restart_replaces_steps_but_a_crashed_line_does_not(path):
    times = [(1, 10), (2, 20), (3, 30), (2, 21)]
    text = "".join(verl_line(n, {"timing_s/gen": 5, "timing_s/step": s}) for n, s in times)
    text += verl_line(3, {"timing_s/gen": 5}) + verl_line(4, {"timing_s/gen": 5})
    assert [step["timing_s/step"] for step in read(path, text).steps] == [10, 21, 30]


def test_no_cut_of_the_last_line_gives_a_wrong_figure(path):
    whole = verl_log(path, TIMINGS, steps=2, devices=8).read_text()
    right = read_log(path).steps[1]
    for end in range(whole.rindex("step:2 "), len(whole)):
        log = read(path, whole[:end])
        assert log.devices == 8
        assert all(step.items() <= right.items() for step in log.steps[1:]), whole[:end]


def test_noise_around_the_figures(path):
    path.write_bytes(
        b"\xff\xfe\x00 3%|\xe2\x96| 1/9\r 3: [12:00:01] step:1 - actor/grad_norm:np.float32(nan)"
        b" - training/global_step:1 - timing_s/ref:nan - timing_s/step:12.5Training: 2/9\r\n"
    )
    (step,) = read_log(path).steps
    assert math.isnan(step.pop("train/grad_norm"))
    assert step == {"step": 1, "timing_s/step": 12.5}
