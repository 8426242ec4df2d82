"""What a model allows of a run's settings and data."""

from dataclasses import dataclass
from typing import Self

from nodewise.core.config.schema import Config
from nodewise.core.specs.architecture import Architecture
from nodewise.core.specs.model import ModelSpec
from nodewise.core.specs.verdict import Verdict, verdict_of
from nodewise.errors import UserError
from nodewise.models.valid_layouts import divisors


@dataclass(frozen=True)
class Limits:
    """None where there is none, or where only the conversion will tell."""

    vocab_size: int | None
    layers: int | None
    # The longest sequence, and why.
    longest: tuple[int, str] | None = None
    generates: bool = True
    has_our_cache: bool = True
    # As in the verdict.
    context_multiple: int = 0
    context_refusal: str | None = None

    @classmethod
    def proven(cls, verdict: Verdict) -> Self:
        decodes, layers = verdict.kv_shapes is not None, len(verdict.blocks)
        generates = decodes or verdict.generates
        context = verdict.context_multiple, verdict.context_refusal
        return cls(verdict.vocab_size, layers, verdict.longest, generates, decodes, *context)

    def check(self, config: Config) -> None:
        self._check_context(config.parallel.context)
        if self.longest and config.longest_sequence > self.longest[0]:
            raise UserError(f"{self.longest[1]}. Keep data.max_length + max_new_tokens within it.")
        if self.layers is not None and (config.train.last_layers or 0) > self.layers:
            raise UserError(
                f"train.last_layers is {config.train.last_layers}, but the model has"
                f" {self.layers} layers. Leave it out to train them all."
            )
        rollouts = config.rollouts
        if rollouts and self.vocab_size and max(rollouts.stop_ids, default=0) >= self.vocab_size:
            key = f"{config.method.name}.stop_ids"
            raise UserError(f"{key} must be below the model's vocab_size, {self.vocab_size}.")
        if not self.generates and (config.sampling or config.eval_tokens):
            raise UserError(
                "transformers' generation for this model does not agree with its own forward pass,"
                " so it cannot answer. It can learn given text, with eval.max_new_tokens: 0."
            )

        if rollouts and rollouts.cache_precision == "fp8" and not self.has_our_cache:
            raise UserError(
                f"{config.method.name}.cache_precision: fp8 is for our decoder, and this model"
                " answers by transformers' generate. Leave it out."
            )

    def _check_context(self, size: int) -> None:
        if size > 1 and self.context_refusal:
            raise UserError(
                f"parallel.context is {size}, but this model's tokens cannot be split over ranks,"
                f" as {self.context_refusal}. Use 1, with parallel.recompute: full to save memory."
            )
        if self.context_multiple % size:
            raise UserError(
                f"parallel.context is {size}, but it must divide the heads of every attention in"
                f" the model. Use one of {', '.join(map(str, divisors(self.context_multiple)))}."
            )

    def check_id(self, largest: int) -> None:
        if self.vocab_size and largest >= self.vocab_size:
            raise UserError(
                f"the data holds token id {largest}, but the model's vocab_size is"
                f" {self.vocab_size}. Set model.tokenizer to the model's own."
            )


def beyond_positions(config: Config, model: Architecture) -> str | None:
    """Says so if a sample that is trained on may be longer than the model was made for."""
    length, what = config.data.max_length, "data.max_length"
    if config.sampling:
        length += config.sampling.max_new_tokens
        what += f" + {config.method.name}.max_new_tokens"
    made_for, rope = model.stated("max_position_embeddings") or length, model.rope
    if rope.rope_type == "yarn":
        # Qwen's instructions for YaRN leave max_position_embeddings as it was.
        made_for = max(made_for, int(rope.factor * rope.original_max_position_embeddings))
    if length <= made_for:
        return None
    return f"{what} is {length}, beyond the {made_for} positions the model was made for"


def check_context_for_images(config: Config) -> None:
    """For a run whose data has images."""
    if (size := config.parallel.context) > 1:
        raise UserError(
            f"parallel.context is {size}, but the data has images, and only text can be split over"
            " ranks. Use 1."
        )


def verdict_with_images(verdict: Verdict) -> Verdict:
    if verdict.with_images is None:
        raise UserError(
            "the data has images, but this model cannot be trained on them:"
            f" {verdict.image_refusal}."
        )
    return verdict.with_images


def limits_of(spec: ModelSpec) -> Limits:
    if verdict := verdict_of(spec):
        return Limits.proven(verdict)
    model, longest = spec.architecture, None
    if model.sliding_window and not spec.on_transformers:
        longest = (
            model.sliding_window,
            f"the model attends within a sliding_window of {model.sliding_window} tokens, which"
            " only model.backend: transformers implements",
        )
    return Limits(model.stated("vocab_size"), model.stated("num_hidden_layers"), longest)
