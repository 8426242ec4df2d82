"""Megatron's distributed optimizer, which is ZeRO-1: each replica keeps a share of the state.

Its update is torch's fused AdamW, and clipping never stalls the host.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from nodewise.core.config.schema import Config
from nodewise.core.config.sections.train import Train
from nodewise.core.learning_rate import learning_rate
from nodewise.trainer.model.adamw import clipping_scale, gradient_norm
from nodewise.trainer.model.interface import Model, Optimizer
from nodewise.trainer.model.megatron import compat
from nodewise.trainer.model.megatron.checkpoint import ShardedSnapshot, load_shards
from nodewise.trainer.model.megatron.moe.balancing import Balancer
from nodewise.trainer.model.megatron.offload import OffloadedAdamW, WithoutMasters
from nodewise.trainer.model.megatron.optimizer_shards import Owned, optimizer_shards
from nodewise.trainer.model.megatron.timers import Timers
from nodewise.trainer.timers import Clock


class DistributedAdamW(Optimizer):
    """Make it once the model has its weights: the fp32 master copy is taken from them."""

    def __init__(
        self,
        model: Model,
        chunks: list[Any],
        saved_weights: Callable[[], dict[str, Any]],
        frozen_layers: int,
        config: Config,
        total_steps: int,
        clock: Clock,
        balancer: Balancer | None = None,
    ) -> None:
        self._balancer = balancer
        train, self._bare_chunks, self._frozen_layers = config.train, chunks, frozen_layers
        self._model, self._clip, self._clock = model, train.clip_grad, clock
        self._updates_per_step, self._saved_weights = config.updates_per_step, saved_weights
        self.overlaps = config.parallel.overlap and model.layout.copies > 1
        self.chunks = self._wrap_for_data_parallel()
        settings = OptimizerConfig(
            optimizer="adam",
            lr=train.lr,
            min_lr=train.min_lr,
            weight_decay=train.weight_decay,
            adam_beta1=train.adam_beta1,
            adam_beta2=train.adam_beta2,
            adam_eps=train.adam_eps,
            bf16=model.dtype == torch.bfloat16,
            params_dtype=model.dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=self.overlaps,
            timers=Timers(clock),
        )
        offloads = config.parallel.offload == "optimizer"
        with WithoutMasters() if offloads else contextlib.nullcontext():
            self._megatron = get_megatron_optimizer(
                settings, self.chunks, use_gloo_process_groups=False
            )
        # A stage whose layers are all frozen has nothing to optimise.
        self._parts = [o for o in self._megatron.chained_optimizers if not o.is_stub_optimizer]
        for part in self._parts:
            if offloads:
                part.optimizer = OffloadedAdamW(part, train, model.device)
            else:
                part.optimizer = _fused_adamw(part.optimizer.param_groups, train)
        # Tensor parallel ranks may each have a copy of an expert, though there is one replica.
        has_expert_copies = balancer and model.layout.expert_copies > 1
        if model.layout.copies == 1 and not has_expert_copies:
            compat.skip_data_parallel_traffic(self.chunks, self._parts)
        self._schedule = _Scheduler(self._megatron, train, total_steps)

    def _wrap_for_data_parallel(self) -> list[Any]:
        config = self._bare_chunks[0].config
        settings = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=self.overlaps,
            overlap_param_gather=self.overlaps,
        )
        chunks = [
            DistributedDataParallel(config, settings, chunk, disable_bucketing=number > 0)
            for number, chunk in enumerate(self._bare_chunks)
        ]
        config.finalize_model_grads_func = lambda chunks, _tokens, **options: finalize_model_grads(
            chunks, None, **options
        )
        if self.overlaps:
            pauses = [chunk.no_sync for chunk in chunks]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        return chunks

    @property
    def lr(self) -> float:
        return float(self._schedule.get_lr({}))

    def zero_gradients(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    def step(self) -> Tensor:
        self._megatron.prepare_grads()
        gradients = [g for part in self._parts for g in part.get_grads_for_grad_norm()]
        norm = gradient_norm(gradients, self._model, self._clock)
        for part in self._parts:
            # The fused update divides gradients by this as it reads them.
            part.optimizer.grad_scale = clipping_scale(norm, self._clip)
        self._megatron.step_with_ready_grads()
        self._model.weights_changed()
        return norm

    def advance(self) -> None:
        self._schedule.step(1)

    @contextlib.contextmanager
    def params_gathered(self) -> Iterator[None]:
        self.finish()
        yield
        for chunk in self.chunks if self.overlaps else ():
            chunk.enable_forward_pre_hook()

    def finish(self) -> None:
        for chunk in self.chunks if self.overlaps else ():
            chunk.disable_forward_pre_hook()

    def owned(self) -> Iterator[Owned]:
        for part in self._parts:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][place]
                moments = part.optimizer.state[master]
                state = {name: moments[name] for name in ("exp_avg", "exp_avg_sq")}
                if parameter.dtype != torch.float32:
                    state["param"] = moments.get("param", master).detach()
                yield Owned(
                    parameter, part._get_model_param_range_map(parameter)["param"].start, state
                )

    def make_snapshot(self) -> ShardedSnapshot:
        return ShardedSnapshot(self._sharded_state, self._model.device)

    def _sharded_state(self) -> dict[str, Any]:
        weights = self._saved_weights()
        own = optimizer_shards(self.owned(), weights, self._frozen_layers)
        if self._balancer:
            own[len(own)] = self._balancer.sharded_state()
        return weights | {"optimizer": own}

    def load(self, folder: Path, step: int) -> None:
        wanted = {"optimizer": self._sharded_state()["optimizer"]}
        load_shards(wanted, folder)
        self._schedule.step(step - self._schedule.num_steps)
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(step * self._updates_per_step)


class _Scheduler(OptimizerParamScheduler):
    """Hands our rate to the parameter groups. It also exempts norms and biases from decay."""

    def __init__(self, optimizer: Any, train: Train, total_steps: int) -> None:
        self._train, self._total_steps = train, total_steps
        super().__init__(
            optimizer,
            init_lr=0.0,
            max_lr=train.lr,
            min_lr=train.min_lr,
            lr_warmup_steps=0,
            lr_decay_steps=1,
            lr_decay_style="constant",
            start_wd=train.weight_decay,
            end_wd=train.weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )

    def get_lr(self, param_group: dict[str, Any]) -> float:
        return learning_rate(self._train, self.num_steps, self._total_steps)


def _fused_adamw(groups: list[dict[str, Any]], train: Train) -> torch.optim.AdamW:
    """The same optimizer whether or not Transformer Engine or apex happens to be installed."""
    adamw = torch.optim.AdamW(
        [group | {"fused": True, "foreach": False} for group in groups],
        betas=(train.adam_beta1, train.adam_beta2),
        eps=train.adam_eps,
        fused=True,
    )
    # Made now, not in the first step, so that a checkpoint can be loaded into it.
    for master in (master for group in groups for master in group["params"]):
        adamw.state[master] = {
            "step": torch.zeros((), device=master.device),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }
    return adamw
