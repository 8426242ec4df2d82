"""The proof again, on samples with images that the model's own processor has made.

Each sample alone, with just what the processor gives, is the reference. The result is the verdict
by which a run goes if its data has images.
"""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nodewise.core.specs.verdict import ImagePaths, Verdict
from nodewise.data.images.files import decoded
from nodewise.data.images.sample_images import Images, Processing
from nodewise.data.rows import PlacedImage
from nodewise.data.samples import Sample
from nodewise.errors import UserError
from nodewise.trainer.model.transformers import generation
from nodewise.trainer.model.transformers.attention import Unsupported, use_attention
from nodewise.trainer.model.transformers.building import listed_modules
from nodewise.trainer.model.transformers.passes import Passes
from nodewise.trainer.model.transformers.proof import Proof, Remembering, compare
from nodewise.trainer.model.transformers.structure import weights_behind
from nodewise.trainer.packing import decoding_pack, pack, pack_families, without_targets

# Few and small, as some models make hundreds of tokens of any image.
_SIZES = (((64, 64), (128, 64)), ((64, 64),))
_BEFORE, _AFTER = "Look at ", " and say in a few words what you see"
# So many of a sample's last tokens are taken for its answer.
_ANSWER = 4


class ImageProof:
    def __init__(self, proof: Proof, assets: Path) -> None:
        self._proof, self._model, self._processing = proof, proof.model, Processing(assets, None)
        self._warnings: list[str] = []

    def verdict(self, of_text: Verdict) -> Verdict:
        proof = self._proof
        proof.found = of_text
        try:
            cause = proof.failure(self._run_own_passes) or self._find_paths()
        except UserError as error:
            cause = str(error).rstrip(".")
        if cause:
            return of_text.model_copy(update={"image_refusal": cause})
        self._find_generation()
        with_images = proof.found.model_copy(update={"warnings": self._warnings})
        return of_text.model_copy(update={"with_images": with_images})

    def _run_own_passes(self) -> None:
        model, text = self._model, self._proof.samples[-1]
        use_attention(model, "eager")
        (two, of_two), (one, of_one) = (self._sample(*each) for each in enumerate(_SIZES))
        # Only the graph is wanted, and no backward pass.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x):
            logits = model(**of_one, use_cache=False).logits[0]
        used = weights_behind(logits)
        with torch.no_grad():
            first = model(**of_two, use_cache=False).logits[0]
        self._samples = [two, without_targets(text.numpy()), one]
        self._expected = [first, self._proof.expected[-1], logits.detach()]
        weights, before = dict(model.named_parameters()), self._proof.found.unused
        if not (seeing := [name for name in before if weights[name] in used]):
            raise Unsupported("no weight of it is for images alone")
        tower = model.get_encoder(modality="image")
        within = set(tower.parameters())
        layers = {layer for _, layer in listed_modules(tower)} if tower is not model else set()
        paths = ImagePaths(
            placeholder=model.config.image_token_id,
            stand_in=getattr(model.config.get_text_config(), "pad_token_id", None) or 0,
            vision=[name for name in seeing if weights[name] in within],
            projector=[name for name in seeing if weights[name] not in within],
            vision_blocks=[name for name, module in model.named_modules() if module in layers],
        )
        self._proof.found = self._proof.found.model_copy(update={"images": paths})

    def _sample(
        self, seed: int, sizes: Sequence[tuple[int, int]]
    ) -> tuple[Sample, dict[str, Tensor]]:
        """As training has it, and as the processor gives it."""
        processor, contents = self._processing.processor, [_noise(size, seed) for size in sizes]
        images = [decoded(content, None) for content in contents]
        expansions, text, edges = processor.expansions(images), "", []
        for expansion in expansions:
            text += f"{_BEFORE}{expansion}"
            edges.append((len(text) - len(expansion), len(text) - 1))
        encoding = processor.tokenizer.backend_tokenizer.encode(
            text + _AFTER, add_special_tokens=False
        )
        placed = [
            PlacedImage(encoding.char_to_token(first), encoding.char_to_token(last) + 1, content)
            for (first, last), content in zip(edges, contents, strict=True)
        ]
        text = (_BEFORE + processor.placeholder) * len(images) + _AFTER
        own = processor.own(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
        )
        sample = without_targets(np.array(encoding.ids), Images.given(placed, self._processing))
        return sample, dict(own)

    @torch.no_grad()
    def _find_paths(self) -> str | None:
        proof = self._proof
        if proof.found.packs and not (cause := proof.adopt(self._check_samples)):
            if not proof.found.shares or self._adopt(self._check_sharing, shares=True):
                self._warnings.append(
                    "in GRPO, an update holds a prompt with images once for each answer"
                )
            return None
        if proof.found.packs:
            self._warnings.append(
                f"samples with images cannot be packed, as {cause}. A micro-batch is padded to its"
                " longest sample, and answers do not share their prompt"
            )
        if unpacked := proof.adopt(self._check_samples, packs=False, shares=False):
            return f"a batch with images does not give each sample's own logits, as {unpacked}"
        return None

    def _adopt(self, check: Callable[[Passes], None], **changes: Any) -> str | None:
        paths = self._proof.found.images
        assert paths is not None
        return self._proof.adopt(check, images=paths.model_copy(update=changes))

    def _check_samples(self, passes: Passes) -> None:
        whole = pack(self._samples, sum(len(sample.inputs) for sample in self._samples))
        compare(passes.logits(whole), torch.cat(self._expected))

    def _check_sharing(self, passes: Passes) -> None:
        text, one = self._samples[1:]
        size = len(text.inputs) + len(one.inputs) + _ANSWER
        shared = pack_families([(0, [text]), (len(one.inputs) - _ANSWER, [one, one])], size)
        compare(
            passes.logits(shared), torch.cat([*self._expected[1:], self._expected[2][-_ANSWER:]])
        )

    @torch.no_grad()
    def _find_generation(self) -> None:
        proof, one, expected = self._proof, self._samples[2], self._expected[2][-_ANSWER:]
        of_text = proof.found
        answer: Callable[[Passes, Sample], Tensor] = self._decoded
        cause = None if of_text.packs else "its samples cannot be packed"
        if of_text.kv_shapes is not None:
            cause = cause or proof.adopt(lambda passes: compare(answer(passes, one), expected))
        if cause or of_text.kv_shapes is None:
            answer = self._generated
            none = {"kv_shapes": None, "generates": False, "pads_prompts": False}
            proof.found = of_text.model_copy(update=none)
            if proof.adopt(self._check_uneven_prompts, generates=True, pads_prompts=True):
                proof.adopt(lambda passes: compare(answer(passes, one), expected), generates=True)
            if of_text.kv_shapes is not None and proof.found.generates:
                self._warnings.append(
                    f"with images, it answers by transformers' generate, as {cause}"
                )

        def check_stray_placeholder(passes: Passes) -> None:
            assert proof.found.images is not None
            stray = one._replace(inputs=one.inputs.copy())
            stray.inputs[1 - _ANSWER] = proof.found.images.placeholder
            trained = passes.logits(pack([stray], len(stray.inputs)))
            compare(answer(passes, stray), trained[-_ANSWER:])

        if all(self._adopt(check_stray_placeholder, embeds_placeholder=e) for e in (True, False)):
            proof.found = proof.found.model_copy(update={"kv_shapes": None, "generates": False})

    def _decoded(self, passes: Passes, sample: Sample) -> Tensor:
        """The logits of its last tokens, each given alone after the keys and values before it."""
        assert sample.images is not None
        assert passes.images is not None
        cache, ids = Remembering(), torch.from_numpy(sample.inputs)
        passes.hidden(pack([sample], len(ids)), cache)
        cache.is_filled, positions = True, torch.arange(len(ids) - _ANSWER, len(ids))
        prompt = ids[:-_ANSWER].tolist()
        shift = torch.tensor(passes.images.position_shift(prompt, sample.images))
        return passes.logits(decoding_pack(ids[positions], positions, shift), cache)

    def _generated(self, passes: Passes, *samples: Sample) -> Tensor:
        """The same by transformers' generation."""
        seen = list[Tensor]()

        def draw(logits: Tensor) -> tuple[Tensor, bool]:
            seen.append(logits.clone())
            return torch.tensor([s.inputs[min(-1, len(seen) - _ANSWER)] for s in samples]), False

        prompts = [sample.inputs[: 1 - _ANSWER].tolist() for sample in samples]
        seeing = (passes.images, [sample.images for sample in samples]) if passes.images else None
        attention, cpu = self._proof.found.attention, torch.device("cpu")
        generation.generate(self._model, attention, prompts, _ANSWER, draw, cpu, seeing)
        return torch.stack(seen, dim=1).flatten(0, 1)

    def _check_uneven_prompts(self, passes: Passes) -> None:
        """Text alone comes last, since a model may remember the positions of earlier images."""
        last = [logits[-_ANSWER:] for logits in self._expected]
        compare(self._generated(passes, *self._samples), torch.cat(last))
        compare(self._generated(passes, self._samples[1]), last[1])


def _noise(size: tuple[int, int], seed: int) -> bytes:
    from PIL import Image

    coarse = np.random.default_rng([seed, *size]).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
