"""A second model, which is run beside the trained one and never changed."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from nodewise.core.config.schema import Config
from nodewise.core.config.sections.evaluation import Eval
from nodewise.core.config.sections.train import Parallel, Train
from nodewise.core.specs.architecture import Architecture
from nodewise.core.specs.data import TokenizerSpec
from nodewise.core.specs.model import ModelSpec
from nodewise.errors import UserError
from nodewise.models.expert_checks import router_of
from nodewise.models.layout import MODEL_PARALLEL, Layout, even_chunks
from nodewise.models.resolve import (
    NoTokenizer,
    resolve_architecture,
    resolve_model,
    resolve_tokenizer,
)
from nodewise.models.same_tokenizer import compare_tokenizers
from nodewise.models.valid_layouts import check_context, tensor_sizes


def teacher_config(config: Config, student: Architecture) -> Config | None:
    """A config whose model is the teacher, if the method has one.

    It says nothing of how the student is trained. Beside a student on Megatron, a teacher that
    Megatron lacks runs on transformers.
    """
    if config.train.engine != "mcore" or (model := config.method.teacher(config)) is None:
        return None
    backend = "transformers" if student.backend == "transformers" else model.backend
    longest = longest_read(config)
    # Nothing is checked again, as a rank's host may lack the paths.
    construct: Callable[..., Any] = Config.model_construct
    return construct(
        name=config.name,
        results_dir=config.results_dir,
        cache_dir=config.cache_dir,
        model=model.model_copy(update={"backend": backend}),
        data=config.data.model_copy(update={"max_length": longest, "chat_template": None}),
        train=Train(precision=config.train.base_precision),
        parallel=Parallel(**{name: getattr(config.parallel, name) for name in MODEL_PARALLEL}),
        eval=Eval(max_new_tokens=0),
    )


def longest_read(config: Config) -> int:
    """The most tokens that the teacher is given. It has no part in evaluation's answers."""
    return config.data.max_length + (config.sampling.max_new_tokens if config.sampling else 0)


@contextlib.contextmanager
def about_the_teacher() -> Iterator[None]:
    """The code that resolves and checks a model speaks of `model.path`."""
    try:
        yield
    except UserError as error:
        text = str(error).replace("model.path", "distill.teacher").removeprefix("distill.teacher: ")
        raise UserError(f"distill.teacher: {text}") from None


def resolve_teacher(
    config: Config, student: ModelSpec, tokenizer: TokenizerSpec
) -> ModelSpec | None:
    if not (student.shape and (own := teacher_config(config, student.shape))):
        return None
    with about_the_teacher():
        teacher = resolve_model(own)
        try:
            theirs = resolve_tokenizer(own, teacher)
        except NoTokenizer:
            raise UserError(
                f"{own.model.path} has no tokenizer files, so its tokens cannot be compared with"
                " the model's. Put its own beside it."
            ) from None
        warnings = [*teacher.warnings, *compare_tokenizers(tokenizer, theirs)]
    return teacher.model_copy(update={"warnings": warnings})


def teacher_architecture(config: Config, student: Architecture) -> Architecture | None:
    """Needs no weights and no tokenizer."""
    if (own := teacher_config(config, student)) is None:
        return None
    with about_the_teacher():
        return resolve_architecture(own)


def frees_weights(config: Config) -> bool:
    """Of a teacher on transformers. A lone rank would else hold it twice: sharded, and gathered."""
    return config.parallel.shard == "weights" or config.cluster.world_size == 1


def teacher_layout(layout: Layout, teacher: Architecture) -> Layout:
    """The student's ranks, with the teacher's layers in equal shares."""
    chunks, layers = layout.pipeline * layout.interleave, teacher.num_hidden_layers
    if teacher.backend == "transformers" and layout.copy_size > 1:
        raise UserError(
            "distill.teacher runs on the transformers backend, which has no tensor or pipeline"
            " parallel. To spread both models, set parallel.shard: weights."
        )
    if layout.tensor not in tensor_sizes(teacher):
        raise UserError(
            f"parallel.tensor is {layout.tensor}, but it must also divide the teacher's"
            f" {teacher.num_attention_heads} heads, {teacher.num_key_value_heads} KV heads and MLP"
            f" width of {teacher.intermediate_size}. The teacher allows"
            f" {', '.join(map(str, tensor_sizes(teacher)))}."
        )
    with about_the_teacher():
        check_context(teacher, layout.tensor, layout.context)
    if (router := router_of(teacher)) and router.experts % layout.expert:
        raise UserError(
            f"parallel.expert is {layout.expert}, but it must also divide the teacher's"
            f" {router.experts} experts."
        )
    if router and layout.sequence_shards < layout.tensor:
        raise UserError("distill.teacher has experts, which need parallel.sequence: true.")
    if chunks > layers:
        raise UserError(
            f"parallel.pipeline x parallel.interleave is {chunks}, but the teacher has only"
            f" {layers} layer(s). Use at most that."
        )
    return dataclasses.replace(layout, chunk_layers=tuple(even_chunks(layers, chunks)))
