"""A model in transformers' own code, behind the model interface."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nodewise.cluster.agent import mailbox
from nodewise.core.config.schema import Config
from nodewise.core.specs.run import RunSpec
from nodewise.core.specs.verdict import Verdict, read_verdict
from nodewise.data.images.sample_images import Images
from nodewise.data.summary import read_summary
from nodewise.models.checkpoints import folders
from nodewise.models.checkpoints.adapter_weights import Read
from nodewise.models.checkpoints.own_names import load_rows
from nodewise.models.limits import Limits, check_context_for_images, verdict_with_images
from nodewise.models.lora import adapters_of
from nodewise.trainer.distributed import ProcessGroups
from nodewise.trainer.kernels.choose import Kernels, kernels_for
from nodewise.trainer.model.attention import KVCache
from nodewise.trainer.model.interface import (
    COMPUTE,
    Draw,
    Finish,
    Loss,
    Model,
    OwnGeneration,
    Schedule,
)
from nodewise.trainer.model.lockstep import Lockstep
from nodewise.trainer.model.lora import LoraLoading
from nodewise.trainer.model.transformers import generation, proof, spot_check
from nodewise.trainer.model.transformers.building import skeleton, stored_tensors
from nodewise.trainer.model.transformers.lora import add_adapters
from nodewise.trainer.model.transformers.optimizer import ShardedAdamW
from nodewise.trainer.model.transformers.passes import Passes
from nodewise.trainer.model.transformers.sharding import Sharding, local
from nodewise.trainer.packing import Pack, pack_prompts
from nodewise.trainer.timers import Clock


class TransformersModel(Model):
    can_be_recorded = False

    def __init__(
        self,
        run: RunSpec,
        groups: ProcessGroups,
        dtype: torch.dtype,
        device: torch.device,
        is_frozen: bool = False,
    ) -> None:
        super().__init__(groups, dtype, device)
        config, self._architecture = run.config, run.model.architecture
        self._entry = run.model.entry
        self._verdict = verdict = _checked_verdict(run)
        self.vocab_size, self._trained_layers = verdict.vocab_size, config.train.last_layers
        self._module = module = skeleton(run.model.entry / folders.ASSETS, dtype)
        if is_frozen:
            module.requires_grad_(False)
        self._blocks = [module.get_submodule(name) for name in verdict.blocks]
        frozen, frees = _frozen(run, module, verdict), config.parallel.shard == "weights"
        self.adapters = adapters_of(run, verdict)
        self._lora = self.adapters and LoraLoading(run, self.adapters)
        self._stored = {*stored_tensors(module)}
        if self.adapters:
            trained = add_adapters(module, self.adapters)
            frozen = {name for name, _ in module.named_parameters()} - trained
        self._sharding = Sharding(module, self._blocks, frozen, groups.copies, dtype, device, frees)
        self._passes, self.takes_images = Passes(module, verdict), bool(verdict.images)
        if verdict.kv_shapes is None:
            self.own_generation = OwnGeneration(self._generate, verdict.pads_prompts)
        self._is_generating = False
        gathering = groups.copies if frees and self.layout.world > 1 else None
        self._lockstep = Lockstep(gathering, device, self._idle_pass)
        # Others may scan a sequence in a Python loop, which would be unrolled for each length.
        if verdict.packs and self.compiles():
            self._compile()

    def compiles(self) -> bool:
        """Wherever Triton does."""
        return kernels_for(self.device) != Kernels()

    def _compile(self) -> None:
        """Generation has new shapes at every token, and so is left as it is."""

        def either(plain: Any, compiled: Any, *arguments: Any, **options: Any) -> Any:
            return (plain if self._is_generating else compiled)(*arguments, **options)

        # A block that cannot be compiled runs as it is. Each kind, mode and shape is one more form.
        torch._dynamo.config.suppress_errors = True
        torch._dynamo.config.recompile_limit = 64
        if self.adapters:
            # Adapters are hooks. Else the code of a block with none, such as a teacher's, would be
            # taken for a block that has some.
            torch._dynamo.config.skip_nnmodule_hook_guards = False
        for block in self._blocks:
            block.forward = functools.partial(either, block.forward, torch.compile(block.forward))

    def load(self, folder: Path) -> None:
        if self._lora:
            trained = functools.partial(self._load, self._sharding.trained)
            self._lora.load(folder, self._load_whole, trained, self._fill)
        else:
            self._load_whole(folder)

    def _load_whole(self, folder: Path) -> None:
        self._load(self._stored, folder)
        if self._lora:
            self._fill(lambda key, shape: torch.zeros(shape), False)
        if folder.parent == self._entry:
            spot_check.compare(self, self._entry)

    def _load(self, names: Iterable[str], folder: Path) -> None:
        self._sharding.drop_gathered()
        load_rows(folder, {n: self._sharding.rows(n) for n in names}, mailbox.report_progress)

    def _fill(self, read: Read, with_whole: bool) -> None:
        self._sharding.drop_gathered()
        for name, weight in self._sharding.trained.items():
            if with_whole or name not in self._stored:
                own, whole = self._sharding.rows(name), read(name, tuple(weight.shape))
                own.tensor.copy_(torch.atleast_1d(whole)[own.start :][: len(own.tensor)])

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return (t for t in self._sharding.tensors.values() if isinstance(t, torch.nn.Parameter))

    def for_training(
        self, config: Config, total_steps: int, clock: Clock
    ) -> tuple[Schedule, ShardedAdamW]:
        """What is frozen was settled as the model was built, since it takes less memory."""
        if config.parallel.recompute == "full":
            trained = self._blocks[-(self._trained_layers or 0) :]
            tower = self._verdict.images.vision_blocks if self._verdict.images else ()
            of_tower = map(self._module.get_submodule, tower)
            for block in (*trained[: config.parallel.recompute_layers], *of_tower):
                block.forward = functools.partial(_recomputed, block.forward)
        optimizer = ShardedAdamW(
            self, self._sharding, self._verdict.seldom_used, config, total_steps, clock
        )
        return _Accumulation(self, self._sharding, clock), optimizer

    def forward(self, pack: Pack, finish: Finish, cache: KVCache | None = None) -> Tensor:
        def work() -> Tensor:
            hidden = self._passes.hidden(pack, cache)
            return finish(self._passes.head(), hidden)

        mailbox.report_progress()
        self._is_generating = cache is not None
        return self._sharding.root(work)

    @torch.no_grad()
    def infer(self, pack: Pack, finish: Finish, cache: KVCache | None = None) -> Tensor:
        self._announce_pass()
        return self.forward(pack, finish, cache)

    @torch.no_grad()
    def _generate(
        self,
        prompts: Sequence[Sequence[int]],
        steps: int,
        draw: Draw,
        images: Sequence[Images | None],
    ) -> None:
        seeing = (self._passes.images, images) if self._passes.images else None
        settings = (self._module, self._verdict.attention, prompts, steps, draw, self.device)
        self._is_generating = True
        with self._blocks[0].register_forward_pre_hook(self._announce_pass, prepend=True):
            self._sharding.root(functools.partial(generation.generate, *settings, seeing))

    def in_step(self) -> AbstractContextManager[None]:
        if self.layout.world > 1:
            # This gathers all that stays gathered.
            self._idle_pass()
        return self._lockstep.kept()

    def _announce_pass(self, *_: Any) -> None:
        mailbox.report_progress()
        self._lockstep.announce_pass()

    @torch.no_grad()
    def _idle_pass(self) -> None:
        mailbox.report_progress()
        self._is_generating, pack = True, pack_prompts([[0] * 8], 1).to(self.device)
        self._sharding.root(lambda: self._passes.hidden(pack))

    def trained_weights(self) -> list[Tensor]:
        return list(map(local, self._sharding.trained.values()))

    def dtype_in_passes(self, weight: Tensor) -> torch.dtype:
        return weight.dtype if weight.data_ptr() in self._whole_addresses else self.dtype

    @functools.cached_property
    def _whole_addresses(self) -> set[int]:
        return {weight.data_ptr() for weight in self._sharding.whole_weights()}

    @contextlib.contextmanager
    def holding(self, values: Iterable[Tensor]) -> Iterator[None]:
        """The weights wait in the memory that their gradients have left."""
        weights = self.trained_weights()
        own = [weight.clone() for weight in weights]
        try:
            self._assign(weights, values)
            yield
        finally:
            self._assign(weights, own)

    def _assign(self, weights: list[Tensor], values: Iterable[Tensor]) -> None:
        self._sharding.drop_gathered()
        for weight, value in zip(weights, values, strict=True):
            weight.copy_(value)

    def position_shift(self, prompt: Sequence[int], images: Images) -> int:
        assert self._passes.images
        return self._passes.images.position_shift(prompt, images)

    def kv_shapes(self) -> dict[int, tuple[int, int]]:
        return dict(enumerate(self._verdict.kv_shapes or ()))


class _Accumulation(Schedule):
    def __init__(self, model: TransformersModel, sharding: Sharding, clock: Clock) -> None:
        self._model, self._sharding, self._clock = model, sharding, clock

    def padded_length(self, tokens: int) -> int:
        return self._model.padded_length(tokens)

    def forward_backward(self, packs: list[Pack], loss: Loss) -> Tensor:
        total = torch.zeros((), device=self._model.device)
        for number, pack in enumerate(packs):
            own, finish = self._model.split(pack, functools.partial(loss, number))
            self._sharding.sum_gradients_after(is_last=number == len(packs) - 1)
            with self._clock.phase(COMPUTE):
                (share := self._model.forward(own, finish)).backward()
            total += share.detach()
        self._sharding.finish_gradients()
        return total if self._model.is_reporting_rank else torch.zeros_like(total)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(functools.partial(forward, **options), *arguments, use_reentrant=False)


def _checked_verdict(run: RunSpec) -> Verdict:
    """Rank 0's, so that all take the same paths. The plan may have been made without one."""
    found: list[Any] = [None]
    if dist.get_rank() == 0:
        stored = read_verdict(run.model.entry)
        is_current = stored and stored.proven_with == proof.VERSIONS
        found = [stored if is_current else proof.prove(run.model.entry)]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(found, 0)
    if any(read_summary(data.entry).with_images for data in (run.train_data, run.valid_data)):
        check_context_for_images(run.config)
        found = [verdict_with_images(found[0])]
    limits = Limits.proven(found[0])
    limits.check(run.config)
    for data in (run.train_data, run.valid_data):
        limits.check_id(read_summary(data.entry).largest_id)
    return found[0]


def _frozen(run: RunSpec, module: torch.nn.Module, verdict: Verdict) -> set[str]:
    if count := run.config.train.last_layers:
        trained = tuple(f"{name}." for name in verdict.blocks[-count:])
        return {name for name, _ in module.named_parameters() if not name.startswith(trained)}
    frozen = set(verdict.unused)
    if verdict.images and read_summary(run.train_data.entry).with_images:
        for part in {"vision", "projector"}.difference(run.config.train.freeze):
            frozen -= set(getattr(verdict.images, part))
    return frozen
