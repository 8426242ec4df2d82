"""Tries each fast path on the model itself, against its own forward pass on one sample at a time.

It runs once for a model, in fp32 on the CPU. A path that fails in any way is not taken.
"""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from nodewise.core.specs.verdict import Verdict
from nodewise.errors import NodewiseError, UserError
from nodewise.models.checkpoints import folders
from nodewise.models.quirks import COUNTS_PLACES
from nodewise.trainer.kernels.scores import attend_explicitly
from nodewise.trainer.model.attention import AttentionInputs, causal_attention
from nodewise.trainer.model.transformers import generation
from nodewise.trainer.model.transformers.attention import Unsupported, use_attention
from nodewise.trainer.model.transformers.passes import Passes
from nodewise.trainer.model.transformers.streaming import streamed_model
from nodewise.trainer.model.transformers.structure import find_structure, longest_sequence
from nodewise.trainer.packing import (
    Pack,
    decoding_pack,
    pack_families,
    pack_prompts,
    without_targets,
)

log = logging.getLogger(__name__)

# Raise the first when a change here could alter a verdict.
VERSIONS = (3, transformers.__version__)
# Relative to the largest logit. Between two passes of one shape, rounding differs far less.
_TOLERANCE, _LEAK = 1e-4, 1e-5
_LENGTHS, _SHARED = (21, 17, 5), 9


def prove(entry: Path) -> Verdict:
    model = streamed_model(entry)
    try:
        verdict = (proof := Proof(model)).verdict()
        if not getattr(model.config, "vision_config", None):
            return verdict
        from nodewise.trainer.model.transformers.image_proof import ImageProof

        return ImageProof(proof, entry / folders.ASSETS).verdict(verdict)
    except UserError as error:
        raise UserError(
            f"this {model.config.model_type} model cannot be trained: {error}."
        ) from None


class Proof:
    def __init__(self, model: Any) -> None:
        self.model, self._settings = model, model.config.get_text_config()
        self._usual = self._settings._attn_implementation
        use_attention(model, "eager")
        self.samples = probe_samples(model)
        self._warnings: list[str] = []
        try:
            with torch.no_grad():
                self.expected = [self._own_pass(ids).logits[0] for ids in self.samples]
            structure = find_structure(model, self.samples[-1])
        except (NodewiseError, MemoryError):
            raise
        except Exception as error:
            raise UserError(f"its own forward pass over text fails with {_told(error)}") from error
        self.found = Verdict(
            proven_with=VERSIONS,
            vocab_size=self.expected[0].shape[-1],
            longest=longest_sequence(model),
            **structure._asdict(),
        )

    @torch.no_grad()
    def verdict(self) -> Verdict:
        if not all(logits.isfinite().all() for logits in self.expected):
            raise UserError("its logits are not finite")
        if self.failure(lambda: compare(*(logits[:_SHARED] for logits in self.expected[:2]))):
            raise UserError("a token's logits depend on later tokens, so it is not causal")
        self._find_loss()
        self._find_head_and_padding()
        if cause := self.adopt(self._check_packing, packs=True):
            self._warnings.append(
                f"samples of this model cannot be packed, as {cause}. A micro-batch is padded to"
                " its longest sample, and answers do not share their prompt"
            )
        else:
            self.adopt(self._check_sharing, shares=True)
        self._find_splitting(cause)
        self._find_generation(cause and "its samples cannot be packed")
        return self.found.model_copy(update={"warnings": self._warnings})

    def adopt(self, check: Callable[[Passes], None], **paths: Any) -> str | None:
        """Takes the paths if they pass the check, and else says why they do not."""
        tried = self.found.model_copy(update=paths)
        if not (cause := self.failure(lambda: check(Passes(self.model, tried)))):
            self.found = tried
        log.info("%s: %s", paths, cause or "agrees with the model's own pass")
        return cause

    def failure(self, check: Callable[[], None]) -> str | None:
        try:
            check()
        except (NodewiseError, MemoryError):
            raise
        except Unsupported as error:
            return str(error)
        except Exception as error:
            return f"its code then fails with {_told(error)}"
        return None

    def _own_pass(self, ids: Tensor, **more: Any) -> Any:
        return self.model(input_ids=ids[None], use_cache=False, **more)

    def _find_loss(self) -> None:
        ids = self.samples[-1]
        ours = F.cross_entropy(self.expected[-1][:-1], ids[1:])
        if self.failure(lambda: compare(self._own_pass(ids, labels=ids[None]).loss, ours)):
            self._warnings.append(
                "the model's own loss is not the cross-entropy of the next token alone, which is"
                " what nodewise trains on"
            )
        rates = {
            name: rate
            for name, rate in self._settings.to_dict().items()
            if name.endswith(("dropout", "pdrop", "dropout_prob")) and isinstance(rate, float)
        }
        if name := next(filter(rates.get, rates), None):
            self._warnings.append(f"{name} is {rates[name]}, but nodewise trains with no dropout")

    def _find_head_and_padding(self) -> None:
        """One pass gives the hidden states for both kinds of head."""
        # Some versions of transformers' sdpa leave out a soft cap, which small scores would hide.
        is_capped = getattr(self._settings, "attn_logit_softcapping", None)
        for attention in dict.fromkeys(["eager"] if is_capped else [self._usual, "eager"]):
            if not (cause := self.adopt(self._check_samples, attention=attention)):
                break
        else:
            raise UserError(f"a batch does not give each sample's own logits, as {cause}")
        if self.adopt(self._check_plain_head, has_plain_head=True):
            self._warnings.append(
                "the model's logits are more than one product with its head, so its own code makes"
                " them, and once more for the backward pass"
            )

    def _check_plain_head(self, passes: Passes) -> None:
        """With large logits too, as a cap leaves small ones as they are."""
        own = Passes(self.model, self.found)
        hidden = own.hidden(pack_prompts([self.samples[-1].tolist()], 1))
        for scale in (1, 1e3):
            compare(passes.head().logits(scale * hidden), own.head().logits(scale * hidden))

    def _check_samples(self, passes: Passes) -> None:
        pack = pack_prompts([ids.tolist() for ids in self.samples], 1)
        compare(passes.logits(pack), torch.cat(self.expected))

    def _check_packing(self, passes: Passes) -> None:
        if name := next((n for n in COUNTS_PLACES if getattr(self._settings, n, None)), None):
            raise Unsupported(f"its {name} goes by a token's place in the pack")
        first, *others = (ids.tolist() for ids in self.samples)
        found, changed = (
            passes.logits(pack_prompts([own, *others], 1)) for own in (first, first[::-1])
        )
        compare(changed[len(first) :], found[len(first) :], _LEAK, "a sample leaks into the next")
        compare(found, torch.cat(self.expected))

    def _check_sharing(self, passes: Passes) -> None:
        pack, expected = self._shared_pack()
        compare(passes.logits(pack), expected)

    def _shared_pack(self, padding: int = 0) -> tuple[Pack, Tensor]:
        pair = [without_targets(ids.numpy()) for ids in self.samples[:2]]
        expected = torch.cat((self.expected[0], self.expected[1][_SHARED:]))
        return pack_families([(_SHARED, pair)], len(expected) + padding), expected

    def _find_splitting(self, packing_fault: str | None) -> None:
        ranks = RanksInTurn()
        cause = packing_fault and f"its samples cannot be packed: {packing_fault}"
        cause = cause or (None if self.found.shares else "its samples cannot share a prompt")
        cause = cause or self.adopt(lambda passes: self._check_splitting(passes, ranks))
        found = {"context_refusal": cause, "context_multiple": ranks.common_heads}
        self.found = self.found.model_copy(update=found)

    def _check_splitting(self, passes: Passes, ranks: "RanksInTurn") -> None:
        """The cut is within a sample, so whatever else than our attention joins tokens shows."""
        pack, expected = self._shared_pack(padding=1)
        found = torch.cat([passes.logits(pack.cut(n, 2)[0], ranks) for n in range(2)])
        compare(
            found[:-1], expected, fault="more than attention joins them: its logits then differ"
        )

    def _find_generation(self, cause: str | None) -> None:
        cache = Remembering()
        cause = cause or (None if self.found.shares else "answers cannot share a prompt")
        cause = cause or self.adopt(lambda passes: self._check_decoding(passes, cache))
        if not cause:
            self.found = self.found.model_copy(update={"kv_shapes": cache.shapes})
            return
        uneven = self.adopt(
            lambda _: self._check_generate(12, 7), generates=True, pads_prompts=True
        )
        if not uneven or not self.adopt(lambda _: self._check_generate(12, 12), generates=True):
            self._warnings.append(
                f"this model answers by transformers' generate, as {cause}. A batch waits for its"
                " longest answer" + ", and holds only prompts of one length" * bool(uneven)
            )

    def _check_decoding(self, passes: Passes, cache: "Remembering") -> None:
        """Each of a few tokens is given alone, with the keys and values before it."""
        ids, positions = self.samples[0], torch.tensor([len(self.samples[0]) - 1, 3, 12])
        passes.hidden(pack_prompts([ids.tolist()], 1), cache)
        cache.is_filled = True
        pack = decoding_pack(ids[positions], positions)
        compare(passes.logits(pack, cache), self.expected[0][positions])

    def _check_generate(self, *lengths: int) -> None:
        pairs, steps, seen = list(enumerate(lengths)), 4, list[Tensor]()

        def draw(logits: Tensor) -> tuple[Tensor, bool]:
            tokens = torch.stack([self.samples[n][length + len(seen)] for n, length in pairs])
            seen.append(logits.clone())
            return tokens, False

        prompts = [self.samples[n][:length].tolist() for n, length in pairs]
        cpu = torch.device("cpu")
        generation.generate(self.model, self.found.attention, prompts, steps, draw, cpu)
        expected = [self.expected[n][length - 1 : length - 1 + steps] for n, length in pairs]
        compare(torch.stack(seen, dim=1), torch.stack(expected))


class Remembering:
    """A KV cache of one sequence, with no pages."""

    def __init__(self) -> None:
        self._past: list[tuple[Tensor, Tensor]] = []
        self.is_filled = False

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(keys.shape[1], keys.shape[2]) for keys, _ in self._past]

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, inputs: AttentionInputs
    ) -> Tensor:
        scores = inputs.scores
        if scores.sees and self.is_filled:
            raise Unsupported("its mask has a pattern of its own")
        if not self.is_filled:
            self._past.append((k, v))
            return causal_attention(q, k, v, inputs)
        rows = []
        for row, position in enumerate(inputs.position_ids.tolist()):
            start = max(0, position + 1 - scores.window) if scores.window else 0
            keys, values = (
                torch.cat((past[start:position], new[row, None])).transpose(0, 1)
                for past, new in zip(self._past[layer], (k, v), strict=True)
            )
            query = q[row].unflatten(0, (len(keys), -1))[:, :, None]
            rows.append(attend_explicitly(query, keys, values, torch.tensor(True), scores))
        return torch.stack(rows).view(q.shape)


class RanksInTurn:
    """Stands in for context parallel. A stretch needs only those before it, which have run."""

    def __init__(self) -> None:
        self._earlier: dict[int, list[Tensor]] = {}
        # The greatest common divisor of the attentions' query heads.
        self.common_heads = 0

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, inputs: AttentionInputs
    ) -> Tensor:
        self.common_heads, so_far = math.gcd(self.common_heads, q.shape[1]), [q, k, v]
        if earlier := self._earlier.get(layer):
            so_far = list(map(torch.cat, zip(earlier, so_far, strict=True)))
        self._earlier[layer], end = so_far, len(so_far[0])
        qs, ks, vs = (F.pad(x, (0, 0, 0, 0, 0, sum(inputs.lengths) - end)) for x in so_far)
        return causal_attention(qs, ks, vs, inputs)[end - len(q) : end]


def probe_samples(model: Any) -> list[Tensor]:
    """The first two begin alike. None has a token that the model treats apart, as an image's."""
    settings = model.config.to_dict() | model.config.get_text_config().to_dict()
    special = {value for name, value in settings.items() if "_i" in name and isinstance(value, int)}
    size = model.get_input_embeddings().weight.shape[0]
    usual = [n for n in range(size // 8, min(size // 2, size // 8 + 4096)) if n not in special]
    draws = np.random.default_rng(0)
    samples = [torch.from_numpy(draws.choice(usual, length)) for length in _LENGTHS]
    samples[1][:_SHARED] = samples[0][:_SHARED]
    return samples


def compare(
    found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE, fault: str = "its logits differ"
) -> None:
    if found.shape != expected.shape:
        raise Unsupported(f"{fault} in shape")
    if not (gap := float((found - expected).abs().max() / expected.abs().max())) <= tolerance:
        raise Unsupported(f"{fault}, by {gap:.0e} of the largest logit")


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
