"""Console logs in the formats of verl and Megatron-LM, with figures that a test chooses."""

import pprint
from pathlib import Path

RAY = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "
PAUSES = ("testing", "save_checkpoint")


def verl_line(step: int, metrics: dict, prefix: str = RAY) -> str:
    fields = [f"step:{step}", *(f"{key}:{value}" for key, value in metrics.items())]
    return prefix + " - ".join(fields) + "\n"


def verl_config(config: dict, prefix: str = RAY) -> str:
    """Dotted keys, as the nested dict that verl prints."""
    tree: dict = {}
    for key, value in config.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return "".join(f"{prefix}{line}\n" for line in pprint.pformat(tree).splitlines())


def verl_log(
    path: Path,
    timings: dict,
    steps: int = 5,
    devices: int | None = None,
    *,
    tokens: int | None = None,
    config: dict | None = None,
    pause_every: int = 1,
    inside_step: tuple = (),
    **other_metrics,
) -> Path:
    """`timings` has seconds by phase; `step` defaults to their sum, without the pauses.

    `tokens` is a step's total: a million if only `devices` is given. `config` and `other_metrics`
    have verl's names. `inside_step` names the pauses that the printed step time includes.
    """
    tokens = tokens or (1_000_000 if devices else None)
    text = verl_config(config) if config else ""
    text += verl_line(0, {"val-core/openai/gsm8k/reward/mean@1": 0.25})
    for step in range(1, steps + 1):
        now = {k: v for k, v in timings.items() if k not in PAUSES or step % pause_every == 0}
        work = now.pop("step", None) or sum(v for k, v in now.items() if k not in PAUSES)
        now["step"] = work + sum(now.get(name, 0) for name in inside_step)
        metrics = {"actor/pg_loss": 0.02, "actor/grad_norm": 0.5, "critic/rewards/mean": 0.4}
        metrics |= {f"timing_s/{name}": seconds for name, seconds in now.items()}
        if tokens:
            metrics |= {"perf/total_num_tokens": tokens, "perf/time_per_step": now["step"]}
        if devices:
            metrics["perf/throughput"] = tokens / now["step"] / devices
        text += f"{RAY}\rTraining Progress: {step}/{steps} [00:10<00:40, 10.0s/it]\n"
        text += verl_line(step, metrics | other_metrics)
    path.write_text(text)
    return path


def megatron_arguments(args: dict) -> str:
    rows = [f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in sorted(args.items())]
    return f"{' arguments ':-^60}\n{''.join(rows)}{' end of arguments ':-^60}\n"


def megatron_line(step: int, step_s: float, batch: int = 64) -> str:
    return (
        f" [2025-03-01 12:00:00] iteration {step:8d}/    1000 |"
        f" consumed samples: {step * batch:12d} |"
        f" elapsed time per iteration (ms): {step_s * 1000:.1f} | learning rate: 1.250000E-06 |"
        f" global batch size: {batch:5d} | lm loss: 2.500000E+00 | loss scale: 1.0 |"
        " grad norm: 0.750 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def megatron_timers(timers: dict) -> str:
    """Each value is seconds, or a pair of them: the fastest rank's and the slowest's."""
    text = "(min, max) time across ranks (ms):\n"
    for name, value in timers.items():
        least, most = value if isinstance(value, tuple) else (value, value)
        text += f"    {name + ' ':.<48}: ({least * 1000:.2f}, {most * 1000:.2f})\n"
    return text


def megatron_log(
    path: Path, step_s: float, args: dict, timers: dict | None = None, steps: int = 5
) -> Path:
    """`args` and `timers` have Megatron's names, and `steps` counts the iteration lines.

    The timers `save-checkpoint` and `evaluate` follow `save_interval` and `eval_interval`.
    """
    args = {"global_batch_size": 64, "seq_length": 2048, "log_interval": 1} | args
    each_step = dict(timers or {})
    intervals = {"evaluate": "eval_interval", "save-checkpoint": "save_interval"}
    pauses = {name: each_step.pop(name) for name in intervals if name in each_step}
    text = megatron_arguments(args)
    for line in range(1, steps + 1):
        step = line * args["log_interval"]
        text += megatron_line(step, step_s, args["global_batch_size"])
        text += megatron_timers(each_step) if each_step else ""
        for name, seconds in pauses.items():
            if step % args.get(intervals[name], 1) == 0:
                text += megatron_timers({name: seconds})
    path.write_text(text)
    return path
