"""Takes a pack through a transformers model, by the paths that its verdict allows."""

import contextlib
import itertools
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from nodewise.core.specs.verdict import Verdict
from nodewise.trainer.model.attention import AttentionInputs, KVCache
from nodewise.trainer.model.head import Head
from nodewise.trainer.model.transformers import attention, images
from nodewise.trainer.model.transformers.own_head import OwnHead
from nodewise.trainer.packing import Pack


class _Reached(Exception):
    """Ends a pass before the model makes the logits of every position."""


class _Copies(NamedTuple):
    """A pack's sequences, each whole: a branch comes after a copy of its prefix."""

    lengths: tuple[int, ...]
    # For each of their tokens, its index in the pack.
    sources: Tensor
    # For each token of the pack, its index among theirs.
    places: Tensor


class Passes:
    def __init__(self, model: Any, verdict: Verdict) -> None:
        self.model, self._verdict = model, verdict
        attention.use_attention(model, attention.NAME if verdict.packs else verdict.attention)
        self._body = model.get_submodule(verdict.body)
        self.images = images.ImageInputs(model, verdict.images) if verdict.images else None
        # What the body's result is an instance of.
        self._result: Any = None

    def hidden(self, pack: Pack, cache: KVCache | None = None) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        found = self._hidden(pack, cache)
        if not self._verdict.has_plain_head:
            return found
        # A body may keep its residuals in fp32, which a proof in fp32 cannot see.
        return found.to(self.model.get_output_embeddings().weight.dtype)

    def _hidden(self, pack: Pack, cache: KVCache | None) -> Tensor:
        if not self._verdict.packs:
            return self._padded(pack)
        paths = self._verdict.images if pack.images else None
        if pack.sharing and not (paths or self._verdict).shares:
            assert cache is None
            copies = _copies(pack)
            return self._packed(_unshared(pack, copies), None)[copies.places]
        return self._packed(pack, cache)

    def head(self) -> Head:
        """Within a pass, as only then are the weights gathered."""
        vocabulary = self._verdict.vocab_size
        if self._verdict.has_plain_head:
            return Head(self.model.get_output_embeddings().weight, vocabulary, None)
        return OwnHead(None, vocabulary, None, make_logits=self._own_logits)

    def logits(self, pack: Pack, cache: KVCache | None = None) -> Tensor:
        hidden = self.hidden(pack, cache)
        return self.head().logits(hidden)

    def _packed(self, pack: Pack, cache: KVCache | None) -> Tensor:
        ids, unused = pack.input_ids[None], pack.position_ids[:0]
        inputs, positions = AttentionInputs.of(pack, unused, unused, cache), pack.position_ids[None]
        if pack.position_shifts is not None:
            positions = positions + pack.position_shifts
        if pack.images and self.images:
            positions = self.images.positions(pack)
        with (
            attention.attending(inputs, bool(pack.images)),
            self._given(ids, images.in_pack(pack)) as given,
        ):
            # Without a mask, transformers would look for the samples' edges, and stall the host.
            return self._body_of(
                **given,
                position_ids=positions,
                attention_mask=torch.ones_like(ids, dtype=torch.bool),
            )[0]

    def _padded(self, pack: Pack) -> Tensor:
        """One row a sample. The padding comes last, where a causal model lets no token see it."""
        copies, device = _copies(pack), pack.input_ids.device
        lengths = torch.tensor(copies.lengths)
        is_token = (torch.arange(max(copies.lengths)) < lengths[:, None]).flatten()
        cells = is_token.nonzero()[:, 0].to(device)
        ids = pack.input_ids.new_zeros(len(is_token))
        ids[cells] = pack.input_ids[copies.sources]
        located = [(o.sequence * max(copies.lengths), o) for o in images.of_whole_sequences(pack)]
        with self._given(ids.view(len(lengths), -1), located) as given:
            return self._body_of(**given).flatten(0, 1)[cells[copies.places]]

    def _given(
        self, ids: Tensor, located: images.Located
    ) -> AbstractContextManager[dict[str, Any]]:
        if not located:
            return contextlib.nullcontext({"input_ids": ids})
        assert self.images, "the model was built for data without images"
        return self.images.given(ids, located)

    def _body_of(self, **inputs: Any) -> Tensor:
        """The whole model is called, so that it prepares its inputs as it always does."""
        found = []

        def stop(module: nn.Module, arguments: Any, result: Any) -> None:
            self._result = type(result)
            found.append(result[0])
            raise _Reached

        with self._body.register_forward_hook(stop), contextlib.suppress(_Reached):
            self.model(**inputs, use_cache=False)
        return found[0]

    def _own_logits(self, hidden: Tensor) -> Tensor:
        """The model's forward pass, with a body that only hands these over."""
        result = self._result(last_hidden_state=hidden[None])
        ids = torch.zeros((1, len(hidden)), dtype=torch.int64, device=hidden.device)
        with mock.patch.object(self._body, "forward", lambda *_, **__: result):
            return self.model(input_ids=ids, use_cache=False).logits[0]


def _copies(pack: Pack) -> _Copies:
    edges = [0, *itertools.accumulate(pack.lengths)]
    prefixes = pack.sharing.prefixes if pack.sharing else (None,) * len(pack.lengths)
    rows = [
        [torch.arange(edges[n], edges[n + 1]) for n in (prefix, number) if n is not None]
        for number, prefix in enumerate(prefixes)
        if number not in prefixes
    ]
    sources = torch.cat([span for row in rows for span in row])
    places = torch.empty(len(pack), dtype=torch.int64)
    places.scatter_reduce_(0, sources, torch.arange(len(sources)), "amin", include_self=False)
    device = pack.input_ids.device
    lengths = tuple(sum(map(len, row)) for row in rows)
    return _Copies(lengths, sources.to(device), places.to(device))


def _unshared(pack: Pack, copies: _Copies) -> Pack:
    edges = pack.cu_seqlens.new_tensor([0, *itertools.accumulate(copies.lengths)])
    ids, positions = pack.input_ids[copies.sources], pack.position_ids[copies.sources]
    return Pack(
        copies.lengths,
        ids,
        positions,
        edges,
        ids[:0],
        ids[:0],
        images=images.of_whole_sequences(pack),
    )
