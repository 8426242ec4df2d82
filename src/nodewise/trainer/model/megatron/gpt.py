"""This rank's chunks of a model, behind the model interface."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nodewise.cluster.agent import mailbox
from nodewise.core.config.schema import Config
from nodewise.core.specs.architecture import Architecture
from nodewise.models.expert_checks import router_of
from nodewise.models.families.registry import layers_of
from nodewise.trainer.distributed import ProcessGroups
from nodewise.trainer.model.attention import AttentionInputs, KVCache
from nodewise.trainer.model.interface import Finish, Model
from nodewise.trainer.model.lockstep import Lockstep
from nodewise.trainer.model.lora import LoraLoading
from nodewise.trainer.model.megatron import compat
from nodewise.trainer.model.megatron.checkpoint import load_shards, sharded_weights
from nodewise.trainer.model.megatron.chunk import Chunk, transformer_config
from nodewise.trainer.model.megatron.cuda_graphs import LayerGraphs
from nodewise.trainer.model.megatron.fp8 import Fp8Layers
from nodewise.trainer.model.megatron.lora import AdaptedChunks, without_adapters
from nodewise.trainer.model.megatron.moe.balancing import Balancer
from nodewise.trainer.model.megatron.moe.layer import Experts, serve_others
from nodewise.trainer.model.megatron.optimizer import DistributedAdamW
from nodewise.trainer.model.megatron.schedule import PipelineSchedule
from nodewise.trainer.model.megatron.timers import Timers
from nodewise.trainer.model.rotary import Rotary
from nodewise.trainer.model.routing import Routing, Tally
from nodewise.trainer.packing import Pack
from nodewise.trainer.timers import Clock


class MegatronModel(Model):
    def __init__(
        self,
        architecture: Architecture,
        groups: ProcessGroups,
        dtype: torch.dtype,
        device: torch.device,
        lora: LoraLoading | None = None,
        fp8: bool = False,
    ) -> None:
        super().__init__(groups, dtype, device)
        compat.fuse_gradient_accumulation()
        compat.fuse_bias()
        self._architecture, self.vocab_size = architecture, architecture.vocab_size
        self._stage = self.layout.coordinate(dist.get_rank(), "pipeline")
        self._rotary = Rotary(architecture, device)
        self._config = transformer_config(architecture, self.layout, dtype)
        self.chunks = [
            Chunk(architecture, self._config, layers, n if self.layout.interleave > 1 else None)
            for n, layers in enumerate(self.layout.chunks_of(self._stage))
        ]
        self._lora, self.adapters = lora, lora.adapters if lora else None
        self._adapted = lora and AdaptedChunks(self.chunks, architecture, lora.adapters, fp8)
        self._fp8 = Fp8Layers(self.chunks, lora is not None) if fp8 else None
        mlps = (layer.mlp for chunk in self.chunks for layer in chunk.decoder.layers)
        self._mixtures = [mlp for mlp in mlps if isinstance(mlp, Experts)]
        self._router = router_of(architecture)
        serves = self._mixtures and self.layout.spreads_experts_over_copies
        idle_pass = functools.partial(serve_others, self._mixtures)
        self._lockstep = Lockstep(groups.experts if serves else None, device, idle_pass)
        if self._router:
            self.routes_shape = architecture.num_hidden_layers, self._router.top_k
            # Under expert parallel the host reads the sizes of each exchange.
            self.can_be_recorded = self.layout.expert == 1

    def load(self, folder: Path) -> None:
        """From Megatron's `torch_dist` format."""
        if self._lora and (adapted := self._adapted):
            self._lora.load(folder, self._load_whole, adapted.load, adapted.fill)
        else:
            self._load_whole(folder)

    def loading(self) -> AbstractContextManager[None]:
        """Within it, all of the chunks' weights are to be given their values."""
        return self._fp8.loading() if self._fp8 else nullcontext()

    def _load_whole(self, folder: Path) -> None:
        with self.loading():
            wanted = sharded_weights(self.chunks)
            loaded = load_shards(without_adapters(wanted) if self._adapted else wanted, folder)
            for number, chunk in enumerate(self.chunks):
                chunk.load_state_dict(loaded[f"model{number}"], strict=not self._adapted)
            # They would keep each bf16 matrix alive beside its FP8 one.
            del wanted, loaded

    def weights_changed(self) -> None:
        if self._fp8:
            self._fp8.outdate()

    def _saved_weights(self) -> dict[str, Any]:
        return self._adapted.sharded() if self._adapted else sharded_weights(self.chunks)

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return (weight for chunk in self.chunks for weight in chunk.parameters())

    def trained_weights(self) -> list[Tensor]:
        """With the routers' biases, which balancing may move."""
        biases = [] if self.adapters else [own.router.expert_bias for own in self._mixtures]
        return super().trained_weights() + [bias for bias in biases if bias is not None]

    def in_step(self) -> AbstractContextManager[None]:
        return self._lockstep.kept()

    def for_training(
        self, config: Config, total_steps: int, clock: Clock
    ) -> tuple[PipelineSchedule, DistributedAdamW]:
        parallel, self._trained_layers = config.parallel, config.train.last_layers
        frozen = self._freeze_all_but(self._trained_layers) if self._trained_layers else 0
        for chunk in self.chunks:
            trained = [layer for layer in chunk.decoder.layers if not layer.frozen]
            for layer in trained[: parallel.recompute_layers]:
                layer.set_recompute(parallel.recompute)
        self._config.timers = Timers(clock)
        balancer = None
        if self._router:
            shape = self._architecture.num_hidden_layers, self._router.experts
            balancer = Balancer(self, [own.router for own in self._mixtures], shape, config.moe)
        optimizer = DistributedAdamW(
            self, self.chunks, self._saved_weights, frozen, config, total_steps, clock, balancer
        )
        graphs = None
        # A frozen layer passes no gradient back, which a recording of all layers counts on.
        is_plain = parallel.recompute == "none" and not self._trained_layers
        # Nor would a recording count the experts' loads.
        is_plain &= not self._router
        if config.train.cuda_graphs and is_plain and LayerGraphs.can_run(self):
            graphs = LayerGraphs(self, self._architecture, self.chunks[0].decoder.layers)
        return PipelineSchedule(self, self.forward, optimizer, graphs, balancer), optimizer

    def _freeze_all_but(self, last_layers: int) -> int:
        """Returns how many layers that freezes."""
        frozen = self._architecture.num_hidden_layers - last_layers
        for chunk in self.chunks:
            chunk.requires_grad_(False)
            for layer in chunk.decoder.layers:
                layer.frozen = layer.layer_number <= frozen
                layer.requires_grad_(not layer.frozen)
        return frozen

    def forward(
        self,
        chunk: Any,
        pack: Pack,
        finish: Finish,
        cache: KVCache | None = None,
        counting: tuple[Tally, Tensor] | None = None,
        **options: Any,
    ) -> Tensor:
        """Run one chunk, bare or wrapped for data parallel, on the input that it has been set."""
        mailbox.report_progress()
        if self._adapted:
            self._adapted.before_pass(generates=cache is not None, decodes=pack.is_decoding)
        if self._fp8 and options.get("run_layers"):
            # A replay calls no layer, which would round its new weights.
            self._fp8.refresh()
        inputs = AttentionInputs.of(pack, *self._rotary.cos_and_sin(pack.position_ids), cache)
        if self._router:
            inputs = dataclasses.replace(inputs, routing=self._routing(pack, counting))
        return chunk(pack.input_ids, inputs, finish, **options)

    def _routing(self, pack: Pack, counting: tuple[Tally, Tensor] | None) -> Routing:
        def own(whole: Tensor) -> Tensor:
            return whole.chunk(self.layout.tensor)[self.groups.of["tensor"].rank()]

        routes = pack.routes and pack.routes._replace(table=own(pack.routes.table))
        tally, counts = (counting[0], own(counting[1])) if counting else (None, None)
        return Routing(pack.is_decoding, routes, tally, counts)

    def infer(self, pack: Pack, finish: Finish, cache: KVCache | None = None) -> Tensor | None:
        group, stages = self.groups.of["pipeline"], self.layout.pipeline
        self._lockstep.announce_pass()
        for number, chunk in enumerate(self.chunks):
            received = None
            if not chunk.pre_process:
                received = self.empty_chunk_input(len(pack))
                dist.recv(received, group=group, group_src=(self._stage - 1) % stages)
            out = self.infer_chunk(number, pack, finish, cache, received)
            if chunk.post_process:
                return out
            dist.send(out, group=group, group_dst=(self._stage + 1) % stages)
        return None

    @torch.no_grad()
    def infer_chunk(
        self,
        number: int,
        pack: Pack,
        finish: Finish,
        cache: KVCache | None,
        received: Tensor | None = None,
    ) -> Tensor:
        if received is not None:
            self.chunks[number].set_input_tensor(received)
        return self.forward(self.chunks[number], pack, finish, cache)

    def empty_chunk_input(self, tokens: int) -> Tensor:
        shape = (tokens // self.layout.sequence_shards, 1, self._architecture.hidden_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def kv_shapes(self) -> dict[int, tuple[int, int]]:
        numbers = self.layout.layers_of(self._stage)
        own = {number: layers_of(self._architecture)[number].attention for number in numbers}
        return {n: (a.kv_heads // self.layout.tensor, a.head_dim) for n, a in own.items()}

    def idle_buffers(self) -> list[Tensor]:
        """The sums of the gradients, which an update zeroes first."""
        sums = (w.main_grad.untyped_storage() for w in self.parameters() if hasattr(w, "main_grad"))
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        return [nothing.clone().set_(own) for own in {s.data_ptr(): s for s in sums}.values()]

    def scratch_buffers(self) -> list[Tensor]:
        """Megatron gathers into buffers that it replaces, and frees, when a longer pack comes."""
        return list(parallel_state.get_global_memory_buffer().buffer.values())
