"""All that the submitting host can find wrong with a run's inputs: errors, then warnings."""

import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from nodewise.analysis.estimate.calibration import scenario_of
from nodewise.analysis.estimate.warnings import layout_warnings
from nodewise.core.config.plain_template import NO_TEMPLATE
from nodewise.core.config.reward_review import reward_findings
from nodewise.core.config.schema import changed_results
from nodewise.core.remembering import remembered
from nodewise.core.specs.data import DataSpec
from nodewise.core.specs.run import RewardSpec, RunSpec
from nodewise.core.storage.digests import ALLOWANCE
from nodewise.core.storage.run_folder import RunFolder
from nodewise.data.images.files import decoded_images, loaded
from nodewise.data.preprocessing.selection import source_rows
from nodewise.data.rewards.resolve import check_judge_columns, check_references
from nodewise.data.rows import Chat, Row, Tokens, size_of
from nodewise.data.shards.plan import lacking, shards_of
from nodewise.data.summary import read_summary
from nodewise.engines.registry import engine_of
from nodewise.errors import UserError
from nodewise.models.limits import (
    beyond_positions,
    limits_of,
)
from nodewise.models.lora import adapters_of, check_lora_keys
from nodewise.models.quirks import FP32_ONLY
from nodewise.models.resolve import has_chat_template
from nodewise.workflow.plan.model_checks import check_models, verdict_for_images
from nodewise.workflow.plan.origin import check_origin, origin_warnings
from nodewise.workflow.plan.quality_checks import check_validations
from nodewise.workflow.plan.stored_tokens import is_earlier_entry, token_warnings

# The rest of a longer file is checked by the preprocessing job, before any device is asked for.
_ROWS_CHECKED_HERE, _SIZE_CHECKED_HERE = 20_000, 2**25
# A folder may hold thousands of files. They share this many, and each has its first row read.
_ROWS_CHECKED_IN_ALL = 200_000
# A Parquet file gives its first row only with its whole first row group.
_LARGE_FILES_CHECKED = 8
_LARGE_SHARD_BYTES = 2**32
# Every image is looked for, but only the first rows' are decoded.
_IMAGE_ROWS_DECODED_HERE = 200


def check_inputs(run: RunSpec) -> None:
    _check_inputs_are_not_outputs(run)
    config = run.config
    check_lora_keys(config)
    if not run.is_mcore:
        return
    adapters_of(run)
    kind = run.model.architecture.model_type
    if kind in FP32_ONLY and config.train.precision == "bf16":
        raise UserError(f"the code of {kind} models fails in bf16. Set train.precision: fp32.")
    if unused := changed_results(config, "engine"):
        raise UserError(f"{next(iter(unused))} is for another trainer. Set train.engine to that.")
    check_origin(run)
    _check_best_can_be_told(run)
    check_models(run)
    limits = limits_of(run.model)
    for data in (run.train_data, run.valid_data):
        if run.rewards and not is_earlier_entry(data):
            _check_references(run.rewards, data)
        if data.entry.exists():
            limits.check_id(read_summary(data.entry).largest_id)
        elif data.rows != "held_out":
            _check_first_rows(data, limits.vocab_size or sys.maxsize)


@remembered(lambda rewards, data: (tuple(rewards), data.entry))
def _check_references(rewards: list[RewardSpec], data: DataSpec) -> None:
    for _, rows in _first_rows(data):
        check_references(rewards, rows)
    for path, rows in _first_rows(data) if any(reward.is_judge for reward in rewards) else ():
        check_judge_columns(rewards, path, rows)


def _check_best_can_be_told(run: RunSpec) -> None:
    config = run.config
    key = "train.export: best" if config.train.export == "best" else "train.early_stopping"
    if config.train.seeks_best:
        check_validations(run, key)


def _check_inputs_are_not_outputs(run: RunSpec) -> None:
    folder, data = RunFolder(run.folder), (run.train_data, run.valid_data)
    paths = [*(model.source for model in run.models), data[0].tokenizer.folder]
    paths += [file.path for side in data for file in side.files]
    paths += [file.path for file in run.adapter_files]
    results = (folder.export, folder.adapter, folder.merged, folder.train, folder.eval)
    for path, own in itertools.product(paths, results):
        if path.resolve().is_relative_to(own.resolve()):
            raise UserError(
                f"{path} is a result of the run `{run.config.name}`, which this config would"
                " replace. Give the new run another name."
            )


def _first_rows(data: DataSpec) -> Iterator[tuple[Path, Iterator[Row]]]:
    """Of each file that is here. Of a large source, of a few."""
    most = min(_ROWS_CHECKED_HERE, 1 + _ROWS_CHECKED_IN_ALL // len(data.files))
    for source in data.sources:
        paths = list(filter(Path.exists, source.paths))
        if sum(path.stat().st_size for path in paths) > ALLOWANCE["data"]:
            paths = paths[:: math.ceil(len(paths) / _LARGE_FILES_CHECKED)]
        for path in paths:
            yield path, _up_to_a_size(itertools.islice(source_rows(data, source, [path]), most))


def _up_to_a_size(rows: Iterator[Row]) -> Iterator[Row]:
    left = _SIZE_CHECKED_HERE
    while left > 0 and (row := next(rows, None)):
        left -= size_of(row) + sum(len(image.content) for image in getattr(row, "images", ()))
        yield row


@remembered(lambda data, vocabulary: (data.entry, vocabulary))
def _check_first_rows(data: DataSpec, vocabulary: int) -> None:
    has_template, to_decode = has_chat_template(data.tokenizer), _IMAGE_ROWS_DECODED_HERE
    try:
        for path, rows in _first_rows(data):
            for row in rows:
                if isinstance(row, Chat) and not has_template:
                    raise UserError(f"{path}: {NO_TEMPLATE}")
                if isinstance(row, Chat) and row.images and (to_decode := to_decode - 1) >= 0:
                    decoded_images(loaded(row), None)
                if isinstance(row, Tokens):
                    row.check_ids(vocabulary, "the model")
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from None


def run_warnings(run: RunSpec) -> Iterator[str]:
    yield from input_warnings(run)
    if run.is_mcore and not run.config.parallel.auto:
        yield from layout_warnings(scenario_of(run))


def input_warnings(run: RunSpec) -> Iterator[str]:
    if not (run.is_mcore or engine_of(run.config).has_trained):
        engine, method = run.config.train.engine, run.config.train.method
        yield f"the {engine} engine is experimental, and has never trained by {method}"
    if run.model.shape and (text := beyond_positions(run.config, run.model.shape)):
        yield text
    if ignored := next(filter(run.config.is_idle, changed_results(run.config)), None):
        yield f"{ignored} has no effect, as train.method is {run.config.train.method}"
    train, every = run.config.train, run.config.eval.every
    cooldown = [key for key in changed_results(run.config) if key.startswith("train.cooldown_")]
    end = train.decay_steps or train.steps or 0
    if cooldown and train.schedule != "wsd":
        yield f"{cooldown[0]} has no effect, as train.schedule is {train.schedule}, not wsd"
    elif (train.cooldown_steps or 0) > (left := end - train.warmup_steps) > 0:
        yield f"train.cooldown_steps is cut to the {left} steps that follow the warm-up"
    if train.seeks_best and train.steps and train.steps <= every:
        yield f"only the last step can be the best, as eval.every is {every}. Lower that"
    yield from (finding.message for finding in reward_findings(run.config))
    yield from origin_warnings(run)
    yield from run.model.warnings
    yield from _teacher_warnings(run)
    if (verdict := verdict_for_images(run)) and verdict.with_images:
        yield from verdict.with_images.warnings
    yield from source_warnings(run)
    yield from token_warnings(run)
    yield from _large_shards(run)
    if run.config.eval.every and not run.validates:
        yield "eval.every has no effect, as data.valid_share is 0"
    for side, data in (("training", run.train_data), ("validation", run.valid_data)):
        if run.is_mcore and data.entry.exists() and (side == "training" or run.validates):
            yield from (f"{side} data: {text}" for text in read_summary(data.entry).warnings())


def _teacher_warnings(run: RunSpec) -> Iterator[str]:
    if not (teacher := run.teacher):
        return
    yield from (f"distill.teacher: {text}" for text in teacher.warnings)
    if teacher.key == run.model.key and not (run.origin or run.adapter):
        yield "distill.teacher is the model itself, so there is nothing to learn"
    length = run.config.data.max_length
    if length > (trained := teacher.architecture.stated("max_position_embeddings") or length):
        yield f"data.max_length is {length}, beyond the {trained} positions of the teacher"


def _large_shards(run: RunSpec) -> Iterator[str]:
    data = [d for d in (run.train_data, run.valid_data) if run.is_mcore and not d.entry.exists()]
    large = [shard for shard in lacking(shards_of(data)) if shard.size > _LARGE_SHARD_BYTES]
    if large := [shard for shard in large if not (shard.part.among > 1 or shard.data.max_rows)]:
        yield (
            f"{len(large)} file(s), such as {large[0].paths[0]}, are large and cannot be split."
            " Each is tokenised by one process, which starts over after a kill. Smaller files,"
            " Parquet or plain JSON Lines would be shared out"
        )


def source_warnings(run: RunSpec) -> Iterator[str]:
    valid = run.valid_data.sources if run.config.data.valid else []
    for source in (*run.train_data.sources, *valid):
        if count := len(source.skipped):
            names = ", ".join(source.skipped[:3]) + ", ..." * (count > 3)
            yield f"{count} file(s) of {source.name} are not read: {names}"
    held = {path.resolve() for source in valid for path in source.paths}
    # A file that is named on both sides is meant so, but a folder or a glob may hide one.
    named = {Path(given.path).resolve() for given in run.config.data.valid or ()}
    for source, given in zip(run.train_data.sources, run.config.data.train, strict=False):
        meant = named & {Path(given.path).resolve()}
        if held and (both := held.intersection(map(Path.resolve, source.paths)) - meant):
            yield f"{min(both)} is validation data, and is trained on too, as part of {source.name}"
