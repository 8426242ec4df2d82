"""verl's overrides. Defaults are those of 0.9."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodewise.errors import UserError
from nodewise.frameworks.draft import Draft, Unknowable, listed, pick
from nodewise.frameworks.engine import Engine, Rule, Start, by, fixed, nonzero, usual
from nodewise.frameworks.hf_trainer import recomputes, warmup_steps
from nodewise.models.layout import check_batch

_ACTOR, _MODEL, _ROLLOUT = (f"actor_rollout_ref.{part}." for part in ("actor", "model", "rollout"))
_OPTIM, _MEGATRON = f"{_ACTOR}optim.", f"{_ACTOR}megatron."
_KEYS = {
    "cluster.nodes": ("trainer.nnodes", 1),
    "cluster.devices_per_node": ("trainer.n_gpus_per_node", 8),
    "data.max_length": ("data.max_prompt_length", 512),
    "train.global_batch_size": ("data.train_batch_size", 1024),
    "train.lr": (f"{_OPTIM}lr", 1e-6),
    "train.schedule": (
        f"{_OPTIM}lr_scheduler_type",
        f"{_OPTIM}warmup_style",
        f"{_OPTIM}lr_decay_style",
        "constant",
    ),
    "train.weight_decay": (f"{_OPTIM}weight_decay", None),
    "train.clip_grad": (f"{_ACTOR}grad_clip", f"{_OPTIM}clip_grad", None),
    "train.micro_batch_size": (f"{_ACTOR}ppo_micro_batch_size_per_gpu", None),
    "train.keep_checkpoints": ("trainer.max_actor_ckpt_to_keep", None),
    "parallel.tensor": (f"{_MEGATRON}tensor_model_parallel_size", None),
    "parallel.pipeline": (f"{_MEGATRON}pipeline_model_parallel_size", None),
    "grpo.group_size": (f"{_ROLLOUT}n", 1),
    "grpo.max_new_tokens": ("data.max_response_length", 512),
    "grpo.mini_batch_size": (f"{_ACTOR}ppo_mini_batch_size", 256),
    "grpo.temperature": (f"{_ROLLOUT}temperature", None),
    "grpo.top_p": (f"{_ROLLOUT}top_p", None),
    "grpo.clip_low": (f"{_ACTOR}clip_ratio_low", None),
    "grpo.clip_high": (f"{_ACTOR}clip_ratio_high", 0.2),
    "grpo.scale_advantages": ("algorithm.norm_adv_by_std_in_grpo", None),
    "grpo.drop_uniform_groups": ("algorithm.filter_groups.enable", None),
    "grpo.offload_reference": (
        "actor_rollout_ref.ref.fsdp_config.param_offload",
        "actor_rollout_ref.ref.megatron.param_offload",
        None,
    ),
    "name": ("trainer.experiment_name", None),
    "seed": ("data.seed", None),
    "tracking.experiment": ("trainer.project_name", None),
}
# The data that both verl and our evaluation can grade.
_GRADED = (["gsm8k"], ["math"])
_AVERAGES = {
    "token-mean": None,
    "seq-mean-token-mean": "sequence",
    "seq-mean-token-sum-norm": "constant",
}
_LACKING = {
    f"{_ACTOR}entropy_coeff": "entropy bonus",
    f"{_MODEL}lora_rank": "lora tuning",
    f"{_ROLLOUT}multi_turn.enable": "multi-turn rollouts",
    "algorithm.use_kl_in_reward": "KL term in the reward",
    **dict.fromkeys(
        (f"{part}.reward_kwargs.overlong_buffer_cfg.enable" for part in ("reward", "reward_model")),
        "penalty for long answers",
    ),
    "data.image_key": "vision-language models",
    **dict.fromkeys(("reward_model.enable", "reward.reward_model.enable"), "reward model"),
}
_SPEED = """
    actor_rollout_ref.ref.* *fsdp_config.* *micro_batch_size* *max_token_len* *use_dynamic_bsz
    *use_remove_padding *ulysses* *.strategy *offload* *use_torch_compile *use_fused_kernels
    *use_shm *rollout.name *rollout.mode *rollout.tensor_model_parallel_size
    *rollout.gpu_memory_utilization *rollout.enforce_eager *rollout.free_cache_engine
    *rollout.enable_* *rollout.max_num_* *rollout.load_format *rollout.engine_kwargs.* *num_workers
    *_workers ray_* *.nccl_timeout *entropy_checkpointing *_with_chunking *use_liger
"""
_BOOKKEEPING = """
    trainer.logger trainer.val_before_train trainer.default_* trainer.resume_mode
    trainer.critic_warmup trainer.log_val_generations trainer.total_epochs *trust_remote_code
    data.filter_overlong_prompts data.truncation data.val_batch_size *kl_loss_* hydra.*
    *.val_kwargs.* *.checkpoint.*contents trainer.*_dir data.return_raw_chat
"""
# Each is read only under a switch that is reported itself.
_DEPENDENT = """
    algorithm.kl_ctrl.* algorithm.kl_penalty *.overlong_buffer_cfg.* *.reward_kwargs.max_resp_len
    critic.* *model.lora_alpha *model.target_modules
"""
_USUAL = {
    "data.shuffle": (True,),
    "data.prompt_key": ("prompt",),
    "*reward_manager*": ("naive", "dapo"),
    "algorithm.gamma": (1,),
    "algorithm.lam": (1,),
}


def read(draft: Draft, command: str) -> None:
    get = draft.get
    draft.derive("train.method", lambda: "grpo")
    if (estimator := draft.choice("algorithm.adv_estimator", default="gae")) != "grpo":
        draft.lacks(f"{estimator} advantages", "algorithm.adv_estimator")
    if draft.choice(f"{_ACTOR}ppo_epochs", default=1) != 1:
        draft.lacks("second pass over a step's answers", f"{_ACTOR}ppo_epochs")
    draft.lacks_if_set(_LACKING)
    draft.carry(_KEYS)
    if estimator != "grpo" and draft.values["grpo.group_size"] == 1:
        # One answer to a prompt is no fault where nothing is judged against its group.
        del draft.values["grpo.group_size"]
    if draft.choice("trainer.device") == "npu":
        draft.derive("cluster.accelerator", lambda: get("trainer.device"))

    draft.derive("model.path", lambda: draft.text(f"{_MODEL}path"))
    draft.derive("data.train", lambda: draft.text("data.train_files"))
    if "data.val_files" in draft.arguments:
        draft.derive("data.valid", lambda: draft.text("data.val_files"))
    draft.derive("train.steps", lambda: get("trainer.total_training_steps", default=None))
    if "train.steps" not in draft.values:
        draft.derive("train.epochs", lambda: get("trainer.total_epochs", default=30))
    draft.derive(
        "train.warmup_steps",
        lambda: warmup_steps(
            draft,
            get(f"{_OPTIM}lr_warmup_steps", default=0),
            get(f"{_OPTIM}lr_warmup_steps_ratio", default=0),
        ),
    )
    draft.derive("train.save_every", lambda: max(0, get("trainer.save_freq", default=0)) or None)
    draft.derive("eval.every", lambda: max(0, get("trainer.test_freq", default=0)))
    draft.derive(
        "parallel.recompute",
        lambda: "full" if get(f"{_MODEL}enable_gradient_checkpointing", default=True) else None,
    )
    draft.derive("grpo.top_k", lambda: max(0, get(f"{_ROLLOUT}top_k", default=0)) or None)
    draft.derive(
        "grpo.loss_average",
        lambda: pick(_AVERAGES, get(f"{_ACTOR}loss_agg_mode", default="token-mean"), "average"),
    )
    draft.derive(
        "grpo.ratio",
        lambda: pick(
            {"vanilla": None, "gspo": "sequence"},
            get(f"{_ACTOR}policy_loss.loss_mode", default="vanilla"),
            "loss",
        ),
    )
    if draft.choice(f"{_ACTOR}use_kl_loss"):
        draft.carry(
            {
                "grpo.kl_coef": (f"{_ACTOR}kl_loss_coef", 0.001),
                "grpo.kl_type": (f"{_ACTOR}kl_loss_type", None),
            }
        )
    if draft.values.get("grpo.drop_uniform_groups"):
        draft.derive(
            "grpo.refill_rounds",
            lambda: max(0, get("algorithm.filter_groups.max_num_gen_batches", default=0) - 1),
        )
    draft.derive("grpo.rewards", lambda: _rewards(draft))

    if "train.save_every" not in draft.values:
        text = "trainer.save_freq is not set, so verl keeps nothing. nodewise always saves."
        draft.find("warning", text, "trainer.save_freq")
    draft.drop("it only affects speed or memory; see nodewise plan", _SPEED)
    draft.drop("nodewise logs, saves and filters in its own way", _BOOKKEEPING)
    draft.drop("it belongs to something that is off, or that nodewise lacks", _DEPENDENT)
    draft.drop_if_usual(_USUAL)


def _rewards(draft: Draft) -> list[str]:
    """verl picks its own by each row's `data_source`, which the file's name has to stand for."""
    names = ("custom_reward_function.", "reward.custom_reward_function.")
    if path := draft.get(*(f"{name}path" for name in names), default=None):
        return [f"{path}:{draft.get(*(f'{name}name' for name in names), default='compute_score')}"]
    files = [str(file).lower() for file in listed(draft.known("data.train"))]
    for word, rewards in (("gsm8k", ["gsm8k"]), ("math", ["math"])):
        if all(word in file or "gsm8k" in file for file in files):
            text = (
                f"the reward `{word}` is chosen by the data's name. It is more lenient than verl's."
            )
            draft.differs("warning", text, "data.train_files")
            return rewards
    raise Unknowable("gsm8k, math or file.py:function; verl picks one by the rows' data_source")


def _move_rewards(draft: Draft) -> None:
    """To where they are read. The rest of `reward_model` has changed more than its place."""
    for name in list(draft.arguments):
        if name.startswith(("custom_reward_function.", "sandbox_fusion.")):
            old = draft.arguments.pop(name)
            draft.arguments[f"reward.{name}"] = replace(old, written=f"++reward.{name}")
    if (switch := draft.arguments.get("reward_model.enable")) and switch.value is False:
        del draft.arguments["reward_model.enable"]


def _adopt(draft: Draft, command: str) -> dict[str, Any]:
    if "." in command and command != _ENTRY:
        draft.derive("engine.entry", lambda: command)
    else:
        _move_rewards(draft)
    if draft.values["grpo.rewards"] not in _GRADED:
        del draft.values["grpo.rewards"]
    theirs = {"algorithm.adv_estimator": "gae", "data.filter_overlong_prompts": False}
    alone = {} if "grpo.group_size" in draft.values else {f"{_ROLLOUT}n": 1}
    return draft.unsaid({**theirs, **alone, f"{_ROLLOUT}tensor_model_parallel_size": 2})


def _override(name: str, value: Any) -> list[str]:
    """Hydra's own flags, such as `--config-name`, take plain text."""
    return [f"{name}={value if name.startswith('--') else _hydra(value)}"]


def _hydra(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_hydra(cell)}" for key, cell in value.items()) + "}"
    if not isinstance(value, str | Path):
        return json.dumps(value)
    # A path is text, but an argument may mean its `${…}`.
    text = str(value).replace("${", "\\${") if isinstance(value, Path) else value
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\'" * len(m[2]), text) + "'"


def _devices(start: Start) -> int:
    counts = start.config.cluster.ranks_per_node
    if len(set(counts)) > 1:
        raise UserError("verl needs equal nodes. Give cluster.devices_per_node as one number.")
    check_batch(start.config, sum(counts))
    return counts[0]


def _check_rewards(start: Start) -> None:
    if start.config.grpo.rewards not in _GRADED:
        raise UserError(
            "grpo.rewards: verl picks its reward by each row's data_source. For another, set"
            " reward.custom_reward_function.path under engine.args."
        )


def _schedule(name: str) -> str:
    if name == "linear":
        raise UserError("train.schedule: verl has no linear decay. Use cosine or constant.")
    return name


def _micro_batch(start: Start) -> int:
    return start.config.train.micro_batch_size


def _on_backend(backend: str, rule: Rule) -> Rule:
    """Hydra refuses the names of the other one."""

    def value(start: Start) -> Any:
        is_megatron = any(
            "megatron" in str(start.given.get(n)) for n in ("model_engine", "config_name")
        )
        return rule.value(start) if is_megatron == (backend == "megatron") else None

    return replace(rule, value=value)


def _traps(given: dict[str, Any]) -> Iterator[str]:
    for name in given:
        if name.startswith(("custom_reward_function.", "reward_model.", "sandbox_fusion.")):
            yield f"verl 0.9 accepts {name}, but ignores it. Give it under `reward.`."


# At 0, verl would clip every gradient to nothing.
_NO_CLIPPING = 1e30
_ENTRY, _CHECKPOINT = "verl.trainer.main_ppo", "global_step_{}"
_RULES = {
    f"{_MODEL}path": fixed(lambda start: start.run.model.assets, "model.path"),
    "data.train_files": fixed(lambda start: start.train_files, "data.train"),
    # verl reads them even if it never validates.
    "data.val_files": fixed(lambda start: start.valid_files or start.train_files, "data.valid"),
    "data.train_batch_size": fixed(
        lambda start: start.config.train.global_batch_size, "train.global_batch_size"
    ),
    f"{_ACTOR}ppo_mini_batch_size": fixed(
        lambda start: start.config.grpo.mini_batch_size or start.config.train.global_batch_size,
        "grpo.mini_batch_size",
    ),
    f"{_ACTOR}ppo_micro_batch_size_per_gpu": fixed(_micro_batch, "train.micro_batch_size"),
    f"{_ROLLOUT}log_prob_micro_batch_size_per_gpu": usual(_micro_batch),
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": usual(_micro_batch),
    "trainer.nnodes": fixed(lambda start: start.config.cluster.nodes, "cluster.nodes"),
    "trainer.n_gpus_per_node": fixed(_devices, "cluster.devices_per_node"),
    "trainer.total_training_steps": fixed(lambda start: start.last, "train.steps", "train.epochs"),
    # It ends at whichever comes first, and an epoch has a step at least.
    "trainer.total_epochs": fixed(lambda start: start.last, "train.epochs"),
    "trainer.default_local_dir": fixed(lambda start: start.output),
    "trainer.resume_mode": fixed(lambda start: "resume_path" if start.done else "disable"),
    "trainer.resume_from_path": fixed(lambda start: start.resumed(_CHECKPOINT)),
    "trainer.save_freq": fixed(
        lambda start: start.config.train.save_every if start.saves else -1, "train.save_every"
    ),
    "trainer.max_actor_ckpt_to_keep": fixed(None, "train.keep_checkpoints"),
    "trainer.test_freq": fixed(
        lambda start: start.config.eval.every if start.validates else -1, "eval.every"
    ),
    "trainer.logger": fixed(["console"]),
    "trainer.experiment_name": fixed(lambda start: start.config.name, "name"),
    "trainer.val_before_train": usual(False),
    "hydra.run.dir": fixed(lambda start: start.output / "hydra"),
    f"{_ACTOR}checkpoint.save_contents": usual(["model", "optimizer", "extra", "hf_model"]),
    "algorithm.adv_estimator": usual("grpo"),
    "data.filter_overlong_prompts": usual(True),
    f"{_ROLLOUT}name": usual("vllm"),
    f"{_ROLLOUT}tensor_model_parallel_size": usual(1),
    "reward.custom_reward_function.path": usual(_check_rewards, "grpo.rewards"),
    "data.seed": by("seed"),
    "data.max_prompt_length": by("data.max_length"),
    "data.max_response_length": by("grpo.max_new_tokens"),
    f"{_MODEL}enable_gradient_checkpointing": by("parallel.recompute", recomputes),
    f"{_OPTIM}lr": by("train.lr"),
    f"{_OPTIM}lr_scheduler_type": _on_backend("fsdp", by("train.schedule", _schedule)),
    f"{_OPTIM}lr_decay_style": _on_backend("megatron", by("train.schedule")),
    f"{_OPTIM}lr_warmup_steps": by("train.warmup_steps", nonzero),
    f"{_OPTIM}weight_decay": by("train.weight_decay"),
    f"{_OPTIM}clip_grad": by("train.clip_grad", lambda most: most or _NO_CLIPPING),
    f"{_ROLLOUT}n": by("grpo.group_size"),
    f"{_ROLLOUT}temperature": by("grpo.temperature"),
    f"{_ROLLOUT}top_k": by("grpo.top_k", lambda k: k or -1),
    f"{_ROLLOUT}top_p": by("grpo.top_p"),
    f"{_ACTOR}clip_ratio_low": by("grpo.clip_low"),
    f"{_ACTOR}clip_ratio_high": usual(
        lambda start: start.config.grpo.clip_high or start.config.grpo.clip_low, "grpo.clip_high"
    ),
    f"{_ACTOR}use_kl_loss": by("grpo.kl_coef", bool),
    f"{_ACTOR}kl_loss_coef": by("grpo.kl_coef", nonzero),
    f"{_ACTOR}kl_loss_type": by("grpo.kl_type"),
    f"{_ACTOR}loss_agg_mode": by(
        "grpo.loss_average", {ours or "token": its for its, ours in _AVERAGES.items()}.get
    ),
    f"{_ACTOR}policy_loss.loss_mode": by(
        "grpo.ratio", {"token": "vanilla", "sequence": "gspo"}.get
    ),
    "algorithm.norm_adv_by_std_in_grpo": by("grpo.scale_advantages"),
    **{
        f"actor_rollout_ref.ref.{part}.param_offload": _on_backend(
            backend, by("grpo.offload_reference")
        )
        for backend, part in (("fsdp", "fsdp_config"), ("megatron", "megatron"))
    },
}
ENGINE = Engine(
    adopt=_adopt,
    name="verl",
    package="verl",
    entry=lambda _: _ENTRY,
    rules=lambda _: _RULES,
    methods=("grpo",),
    words=_override,
    checkpoint=_CHECKPOINT,
    model_in="actor/**/huggingface",
    suffixes=(".parquet", ".json", ".jsonl"),
    traps=_traps,
    log="verl",
)
