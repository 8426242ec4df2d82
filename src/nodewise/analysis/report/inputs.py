"""What went into a run: its model, its data and its main settings."""

from collections.abc import Iterator
from typing import Any

from nodewise.analysis.estimate.run_setup import read_setup
from nodewise.analysis.report.section import Section
from nodewise.analysis.report.stored_run import StoredRun
from nodewise.analysis.value_text import value_text
from nodewise.core.config.schema import changed_results
from nodewise.core.config.secrets import HIDDEN, SECRET_NAME
from nodewise.core.config.sections.data import Source
from nodewise.data.summary import DataSummary
from nodewise.models.costs import weight_count

# These are shown even at their defaults. No key of `cluster` or `tracking` ever is.
_MAIN = (
    *("train.method", "train.engine", "train.global_batch_size", "train.lr", "train.schedule"),
    *("train.warmup_steps", "train.precision", "data.max_length"),
)
_MAIN_OF_ROLLOUTS = ("rewards", "group_size", "max_new_tokens", "temperature")
_SHOWN_OTHERWISE = ("model.path", "model.backend", "model.revision", "data.train", "data.valid")
_SIDES = {"train": "training", "valid": "validation"}
_NAMED_SOURCES = 3


def inputs_section(run: StoredRun) -> Section:
    config, hide = run.config, run.secrets.hide
    names = [source.path for source in config.data.train]
    more = len(names) - _NAMED_SOURCES
    data = ", ".join(map(_short, names[:_NAMED_SOURCES])) + f" and {more} more" * (more > 0)
    start = " from random weights" * (config.model.init == "random")
    if teacher := config.method.teacher(config):
        start += f" to follow {_short(teacher.path)}"
    what = f"LoRA adapters of rank {config.lora.rank} for " if config.lora.rank else ""
    what = "LoRA adapters for " if config.lora.init and not what else what
    verdict = (
        f"It trained {what}{_short(config.model.path)}{start} on {data} ({config.train.method})."
    )
    notes = []
    if "warnings" not in run.provenance:
        notes.append(
            "Warnings about the data are not on record"
            + ", apart from rows that were cut or dropped" * bool(run.provenance)
            + "."
        )
    if run.whole_config is None:
        notes.append("config.yaml cannot be read, so the seed and engine.args are not shown.")
    rows = [*_model(run), *_data(run), *_settings(run)]
    table = [["setting", "value"], *([hide(name), hide(text)] for name, text in rows)]
    return Section("inputs", "Model, data and settings", hide(verdict), notes, [], [], table)


def input_warnings(run: StoredRun) -> list[str]:
    """Those that the run began with. A run of an earlier release has only some of their counts."""
    if "warnings" in run.provenance:
        return list(run.provenance["warnings"])
    found, config = [], run.config
    for side, facts in run.provenance.get("data", {}).items():
        names = ("rows", "truncated", "dropped_no_target", "dropped_long")
        counts = {name: facts.get(name, 0) for name in names}
        summary = DataSummary(config.data_method, config.data.max_length, **counts)
        found += [f"{_SIDES[side]} data: {text}" for text in summary.warnings()]
    return found


def _short(path: str) -> str:
    """The end of a local path, which the table has in full."""
    parts = path.split("/")
    return "/".join(["…", *parts[-2:]]) if len(parts) > 3 and path.startswith("/") else path


def _model(run: StoredRun) -> Iterator[tuple[str, str]]:
    lines = [run.config.model.path]
    if revision := run.provenance.get("model", {}).get("revision") or run.config.model.revision:
        lines.append(f"revision {revision}")
    if (setup := read_setup(run.folder)) and (shape := setup.model):
        weights = weight_count(shape)
        unit, letter = (
            (1e9, "B") if weights >= 1e9 else (1e6, "M") if weights >= 1e6 else (1e3, "k")
        )
        size = f"about {weights / unit:.3g}{letter}"
        lines.append(f"{shape.model_type}, {size} parameters in {shape.num_hidden_layers} layers")
        if shape.outline and shape.outline.guessed:
            lines[-1] += ", by a guess"
        lines.append(f"on the {shape.backend} backend")
    yield "model", "\n".join(lines)


def _data(run: StoredRun) -> Iterator[tuple[str, str]]:
    data = run.config.data
    for side, name in _SIDES.items():
        facts = run.provenance.get("data", {}).get(side, {})
        lines = [_source(source) for source in getattr(data, side) or ()]
        if not lines:
            is_held_out = data.valid_share and run.config.train.engine == "mcore"
            lines = ["held out from the training data" if is_held_out else "none"]
        if "kept" in facts:
            lines.append("{kept:,} of {rows:,} rows kept, {tokens:,} tokens".format_map(facts))
        yield f"{name} data", "\n".join(lines)


def _source(source: Source) -> str:
    given = source.model_dump(mode="json", exclude={"path"}, exclude_none=True)
    more = ", ".join(f"{name}: {_text(value)}" for name, value in given.items())
    return f"{source.path} ({more})" if more else source.path


def _settings(run: StoredRun) -> Iterator[tuple[str, str]]:
    """The main ones, and every other that affects the result and is not at its default."""
    config = run.config
    keys = [*_MAIN, *["seed"] * bool(run.whole_config)]
    keys += [f"{config.method.name}.{name}" for name in _MAIN_OF_ROLLOUTS if config.rollouts]
    keys += config.method.loss_keys[:2]
    keys += [key for key in changed_results(config) if not key.startswith(("sweep.", "scale."))]
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    values = config.model_dump(mode="json")
    for key in sorted(dict.fromkeys(keys), key=lambda key: sections.index(key.partition(".")[0])):
        if key not in _SHOWN_OTHERWISE and not config.is_idle(key):
            value: Any = values
            for part in key.split("."):
                value = value[part]
            yield from _leaves(key, _without_secrets(value))


def _without_secrets(value: Any, name: str = "") -> Any:
    """Users name the items of `engine.args` and `data.template_args` as they like."""
    if isinstance(value, dict):
        return {key: _without_secrets(item, f"{name} {key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, name) for item in value]
    return HIDDEN if isinstance(value, str) and SECRET_NAME.search(name) else value


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        yield from ((f"{key}.{name}", _text(item)) for name, item in value.items())
    else:
        yield key, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return value_text(value)
