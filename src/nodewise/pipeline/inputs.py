"""Resolves a config's model and data, and checks all that can be checked on the submitting host."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nodewise.config.loader import with_values
from nodewise.config.schema import Config, changed_results
from nodewise.data.order import whole_weights
from nodewise.data.plain_template import NO_TEMPLATE, PLAIN, PLAIN_TEMPLATE
from nodewise.data.readers import kind_of
from nodewise.data.rows import Chat, Row, Tokens
from nodewise.data.selection import source_rows
from nodewise.data.summary import read_summary
from nodewise.errors import UserError
from nodewise.frameworks.engines import ENGINES
from nodewise.planning.calibration import scenario_of
from nodewise.planning.review import layout_warnings
from nodewise.rewards.resolve import check_references, resolve_rewards
from nodewise.sources.data import resolve_source
from nodewise.sources.model import has_chat_template, resolve_model, resolve_tokenizer
from nodewise.specs.data import DataSpec, Rows, SourceSpec, TokenizerSpec
from nodewise.specs.model import ModelSpec
from nodewise.specs.run import RunSpec
from nodewise.storage.cache import fingerprint
from nodewise.storage.run_folder import RunFolder

# The rest of a longer file is checked by the preprocessing job, before any device is asked for.
_ROWS_CHECKED_HERE = 20_000
# A folder may hold thousands of files. They share this many, and each has its first row read.
_ROWS_CHECKED_IN_ALL = 200_000


def resolve_inputs(config: Config, valid: list[SourceSpec] | None = None) -> RunSpec:
    """The config in the result has absolute paths and pinned revisions.

    `valid` stands for `data.valid`, where that was resolved at an earlier time.
    """
    try:
        return _resolve(config, valid)
    except OSError as error:
        raise UserError(f"cannot use {error.filename}: {error.strerror}.") from None


def _resolve(config: Config, valid: list[SourceSpec] | None) -> RunSpec:
    model = resolve_model(config)
    tokenizer = _tokenizer(config, model)
    pinned: dict[str, Any] = {"model.revision": model.commit}
    if model.commit is None:
        pinned["model.path"] = str(Path(config.model.path).expanduser().resolve())
    if config.model.tokenizer and tokenizer.files[0].hub is None:
        pinned["model.tokenizer"] = str(tokenizer.folder)
    sources: dict[str, list[SourceSpec]] = {}
    for key in ("data.train", "data.valid"):
        found = [resolve_source(key, source, config) for source in config.value(key) or ()]
        sources[key] = [spec for _, spec in found]
        pinned[key] = [source.model_dump(exclude_none=True) for source, _ in found] or None
    train, valid = sources["data.train"], valid or sources["data.valid"]
    rewards = resolve_rewards(config.grpo) if config.train.method == "grpo" else []
    if rewards:
        pinned["grpo.rewards"] = [f"{r.file}:{r.name}" if r.file else r.name for r in rewards]
    return RunSpec(
        rewards=rewards,
        config=with_values(config, pinned),
        folder=config.results_dir / config.name,
        model=model,
        train_data=_data_spec(config, train, tokenizer, "all" if valid else "kept"),
        valid_data=_data_spec(config, valid or train, tokenizer, "own" if valid else "held_out"),
    )


def _tokenizer(config: Config, model: ModelSpec) -> TokenizerSpec:
    if config.data.chat_template != Path(PLAIN):
        return resolve_tokenizer(config, model)
    own = resolve_tokenizer(with_values(config, {"data.chat_template": None}), model)
    return own.model_copy(update={"chat_template": PLAIN_TEMPLATE})


def _data_spec(
    config: Config, sources: list[SourceSpec], tokenizer: TokenizerSpec, rows: Rows
) -> DataSpec:
    files = [file for source in sources for file in (*source.files, *source.indexes)]
    counts = [len(source.files) for source in sources]
    readings: list[list[Any]] = [
        [source.columns, source.tags, source.samples] for source in sources
    ]
    if config.train.engine != "mcore":
        # LLaMA-Factory reads more of an entry than we do.
        readings = [[source.entry] for source in sources]
    is_blend = rows in ("all", "kept") and len(sources) > 1
    weights = whole_weights([s.weight for s in config.data.train if s.weight and is_blend])
    max_rows, system = None if rows == "own" else config.data.max_rows, config.data.system_prompt
    content = fingerprint(
        {
            "files": [[kind_of(file.path), file.digest] for file in files],
            "tokenizer": [file.digest for file in tokenizer.files],
            "template": tokenizer.chat_template,
            "method": config.train.method,
            "max_length": config.data.max_length,
            "rows": rows if rows in ("all", "own") else [rows, config.data.valid_share],
            **({"max_rows": [max_rows, counts]} if max_rows else {}),
            **({"system_prompt": system} if system else {}),
            **({"readings": [readings, counts]} if any(map(any, readings)) else {}),
            **({"blend": counts} if weights else {}),
        }
    )
    return DataSpec(
        key=fingerprint([content, weights]) if weights else content,
        entry=config.cache / "data" / content,
        sources=sources,
        weights=weights,
        tokenizer=tokenizer,
        method=config.train.method,
        max_length=config.data.max_length,
        rows=rows,
        valid_share=config.data.valid_share,
        max_rows=max_rows,
        system_prompt=system,
    )


def check_inputs(run: RunSpec) -> None:
    _check_inputs_are_not_outputs(run)
    if not run.is_mcore:
        return
    config, model = run.config, run.model.architecture
    if unused := changed_results(config, "engine"):
        raise UserError(f"{next(iter(unused))} is for another trainer. Set train.engine to that.")
    generated = max(config.eval_tokens, config.grpo.max_new_tokens if run.rewards else 0)
    if model.sliding_window and config.data.max_length + generated > model.sliding_window:
        raise UserError(
            f"the model attends within a sliding_window of {model.sliding_window} tokens, which"
            " nodewise does not implement. Keep data.max_length + max_new_tokens within it."
        )
    if (config.train.last_layers or 0) > model.num_hidden_layers:
        raise UserError(
            f"train.last_layers is {config.train.last_layers}, but the model has"
            f" {model.num_hidden_layers} layers. Leave it out to train them all."
        )
    if run.rewards and max(config.grpo.stop_ids, default=0) >= model.vocab_size:
        raise UserError(f"grpo.stop_ids must be below the model's vocab_size, {model.vocab_size}.")
    for data in (run.train_data, run.valid_data):
        for _, rows in _first_rows(data) if run.rewards else ():
            check_references(run.rewards, rows)
        if data.entry.exists():
            if (largest := read_summary(data.entry).largest_id) >= model.vocab_size:
                raise UserError(
                    f"the data holds token id {largest}, but the model's vocab_size is"
                    f" {model.vocab_size}. Set model.tokenizer to the model's own."
                )
        elif data.rows != "held_out":
            _check_first_rows(data, model.vocab_size)


def _check_inputs_are_not_outputs(run: RunSpec) -> None:
    folder, data = RunFolder(run.folder), (run.train_data, run.valid_data)
    paths = [run.model.source, data[0].tokenizer.folder, *(f.path for d in data for f in d.files)]
    for path, own in itertools.product(paths, (folder.export, folder.train, folder.eval)):
        if path.resolve().is_relative_to(own.resolve()):
            raise UserError(
                f"{path} is a result of the run `{run.config.name}`, which this config would"
                " replace. Give the new run another name."
            )


def _first_rows(data: DataSpec) -> Iterator[tuple[Path, Iterator[Row]]]:
    """Of each file that is here."""
    most = min(_ROWS_CHECKED_HERE, 1 + _ROWS_CHECKED_IN_ALL // len(data.files))
    for source in data.sources:
        for path in filter(Path.exists, source.paths):
            yield path, itertools.islice(source_rows(data, source, [path]), most)


def _check_first_rows(data: DataSpec, vocabulary: int) -> None:
    has_template = has_chat_template(data.tokenizer)
    try:
        for path, rows in _first_rows(data):
            for row in rows:
                if isinstance(row, Chat) and not has_template:
                    raise UserError(f"{path}: {NO_TEMPLATE}")
                if isinstance(row, Tokens):
                    row.check_ids(vocabulary, "the model")
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from None


def run_warnings(run: RunSpec) -> Iterator[str]:
    yield from input_warnings(run)
    if run.is_mcore and not run.config.parallel.auto:
        yield from layout_warnings(scenario_of(run))


def input_warnings(run: RunSpec) -> Iterator[str]:
    length, model = run.config.data.max_length, run.model.shape
    if not (run.is_mcore or ENGINES[run.config.train.engine].has_trained):
        yield f"the {run.config.train.engine} engine is experimental, and has never trained a model"
    if model and length > (trained := model.max_position_embeddings):
        yield f"data.max_length is {length}, beyond the {trained} positions the model was made for"
    if not run.rewards and (ignored := changed_results(run.config, "grpo")):
        yield f"{next(iter(ignored))} has no effect, as train.method is {run.config.train.method}"
    yield from source_warnings(run)
    for side, data in (("training", run.train_data), ("validation", run.valid_data)):
        if run.is_mcore and data.entry.exists():
            yield from (f"{side} data: {text}" for text in read_summary(data.entry).warnings())


def source_warnings(run: RunSpec) -> Iterator[str]:
    valid = run.valid_data.sources if run.config.data.valid else []
    for source in (*run.train_data.sources, *valid):
        if count := len(source.skipped):
            names = ", ".join(source.skipped[:3]) + ", ..." * (count > 3)
            yield f"{count} file(s) of {source.name} are not read: {names}"
    held = {path for source in valid for path in source.paths}
    # A file that is named on both sides is meant so, but a folder or a glob may hide one.
    for source, given in zip(run.train_data.sources, run.config.data.train, strict=False):
        if both := held.intersection(source.paths) - {Path(given.path)}:
            yield f"{min(both)} is validation data, and is trained on too, as part of {source.name}"
