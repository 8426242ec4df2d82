"""This rank's part of Megatron's GPTModel. No other module builds one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nodewise.cluster.agent import mailbox
from nodewise.core.specs.architecture import Architecture
from nodewise.models.layout import Layout
from nodewise.trainer import compat, distributed
from nodewise.trainer.checkpointing.loading import load_shards
from nodewise.trainer.model.head import Head
from nodewise.trainer.model.layer import block_spec
from nodewise.trainer.model.rotary import frequencies
from nodewise.trainer.packing import Pack, round_up

# What the last stage makes of the final hidden states, which are [tokens, hidden].
Finish = Callable[[Head, Tensor], Tensor]


class Model:
    def __init__(
        self, architecture: Architecture, layout: Layout, dtype: torch.dtype, device: torch.device
    ) -> None:
        """The process groups must have been arranged for the layout."""
        compat.fuse_gradient_accumulation()
        compat.fuse_bias()
        self.architecture, self.layout, self.dtype, self.device = (
            architecture,
            layout,
            dtype,
            device,
        )
        self.stage: int = parallel_state.get_pipeline_model_parallel_rank()
        self.data_rank: int = parallel_state.get_data_parallel_rank()
        self.is_last_stage = self.stage == layout.pipeline - 1
        # One rank of each data parallel replica has the losses and speaks for it.
        self.speaks = self.is_last_stage and parallel_state.get_tensor_model_parallel_rank() == 0
        # A pack's length must be a multiple of this.
        self.token_multiple = (layout.tensor if layout.sequence_parallel else 1) * (
            8 if device.type == "cuda" else 1
        )
        self.frozen_layers = 0
        self.config = transformer_config(architecture, layout, dtype)
        self.chunks = [self._build_chunk(number) for number in range(layout.interleave)]
        self._frequencies = frequencies(architecture).to(device)

    @classmethod
    def whole(cls, architecture: Architecture, dtype: torch.dtype, device: torch.device) -> Self:
        layout = Layout(1, 1, 1, 1, False, 1, 1, (architecture.num_hidden_layers,))
        distributed.arrange(layout)
        return cls(architecture, layout, dtype, device)

    def _build_chunk(self, number: int) -> GPTModel:
        model, layout = self.architecture, self.layout
        place = number * layout.pipeline + self.stage
        chunk = GPTModel(
            config=self.config,
            transformer_layer_spec=block_spec(layout.chunk_layers[place], model.qk_norm),
            vocab_size=round_up(model.vocab_size, 16 * layout.tensor),
            max_sequence_length=model.max_position_embeddings,
            pre_process=place == 0,
            post_process=place == len(layout.chunk_layers) - 1,
            share_embeddings_and_output_weights=model.tie_word_embeddings,
            # The layers rotate by each pack's own positions.
            position_embedding_type="none",
            vp_stage=number if layout.interleave > 1 else None,
        )
        if chunk.pre_process:
            # Tied to the head or not, the embedding adds its gradient straight to the fp32 sum.
            chunk.embedding.word_embeddings.weight.zero_out_wgrad = False
        return chunk

    def recompute(self, mode: str, layers: int | None) -> None:
        for chunk in self.chunks:
            for layer in [layer for layer in chunk.decoder.layers if not layer.frozen][:layers]:
                layer.recompute = mode

    def train_only_last(self, layers: int) -> None:
        """Freeze all else. Call this before the optimizer is made."""
        self.frozen_layers = self.architecture.num_hidden_layers - layers
        for chunk in self.chunks:
            chunk.requires_grad_(False)
            for layer in chunk.decoder.layers:
                layer.frozen = layer.layer_number <= self.frozen_layers
                layer.requires_grad_(not layer.frozen)

    def sharded_state(self) -> dict[str, Any]:
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(True)}
        return {
            f"model{number}": chunk.sharded_state_dict(metadata=metadata)
            for number, chunk in enumerate(self.chunks)
        }

    def load(self, folder: Path) -> None:
        """Load the weights of a `torch_dist` checkpoint, saved at any layout."""
        loaded = load_shards(self.sharded_state(), folder)
        for number, chunk in enumerate(self.chunks):
            chunk.load_state_dict(loaded[f"model{number}"])

    def forward(self, chunk: Any, pack: Pack, finish: Finish) -> Tensor:
        """Run one chunk, bare or wrapped for data parallel, on the input that it has been set."""
        mailbox.report_progress()
        if pack.rotation is None:
            angles = torch.outer(pack.positions.float(), self._frequencies)
            pack.rotation = (angles.cos(), angles.sin())
            if (gain := self.architecture.rope.attention_factor) != 1:
                pack.rotation = (pack.rotation[0] * gain, pack.rotation[1] * gain)
        group = parallel_state.get_tensor_model_parallel_group()

        def process(hidden_states: Tensor, output_layer: Any, output_weight: Any, **_: Any) -> Any:
            if self.layout.sequence_parallel:
                hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
            else:
                hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states)
            own = compat.current_weight(output_layer)
            weight = own if output_weight is None else output_weight
            head = Head(weight, self.architecture.vocab_size, group, is_embedding_too=own is None)
            return finish(head, hidden.squeeze(1))

        out: Tensor = chunk(pack.ids[None], pack.positions[None], pack, output_processor=process)
        decoder = getattr(chunk, "module", chunk).decoder
        if not decoder.pre_process and decoder.layers[0].frozen and torch.is_grad_enabled():
            # The schedule sends a gradient to the stage before, though none flows past this one.
            out = out + 0 * decoder.input_tensor.flatten()[0]
        return out

    @torch.no_grad()
    def infer(self, pack: Pack, finish: Finish) -> Tensor | None:
        """Take a pack through every stage. Ranks of the last stage get the result."""
        group, stages = parallel_state.get_pipeline_model_parallel_group(), self.layout.pipeline
        tokens = len(pack) // (self.layout.tensor if self.layout.sequence_parallel else 1)
        for chunk in self.chunks:
            if not chunk.pre_process:
                shape = (tokens, 1, self.architecture.hidden_size)
                received = torch.empty(shape, dtype=self.dtype, device=self.device)
                dist.recv(received, group=group, group_src=(self.stage - 1) % stages)
                chunk.set_input_tensor(received)
            out = self.forward(chunk, pack, finish)
            if chunk.post_process:
                return out
            dist.send(out, group=group, group_dst=(self.stage + 1) % stages)
        return None


def transformer_config(model: Architecture, layout: Layout, dtype: torch.dtype) -> Any:
    interleaved = layout.interleave > 1
    stages = [["decoder"] * layers for layers in layout.chunk_layers]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return TransformerConfig(
        num_layers=model.num_hidden_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.intermediate_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_key_value_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.rms_norm_eps,
        qk_layernorm=model.qk_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.sequence_parallel,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.interleave if interleaved else None,
        pipeline_model_parallel_layout=stages if layout.pipeline > 1 else None,
        # Batched sends mix up the two directions when both neighbours are the same rank.
        batch_p2p_comm=not interleaved,
        overlap_p2p_comm=interleaved,
        batch_p2p_sync=False,
        gradient_accumulation_fusion=True,
        # Megatron then only adds gradients up. The loss divides by the step's target count.
        calculate_per_token_loss=True,
    )
