"""What the control plane hands to ranks: frozen, typed, and complete with absolute paths."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from nodewise.config.schema import Config
from nodewise.models.architecture import Architecture


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class HubFile(Spec):
    kind: Literal["model", "dataset"]
    repo: str
    commit: str
    name: str


class InputFile(Spec):
    """A file and the content it had at submission. A hub file may not have been fetched yet."""

    path: Path
    digest: str
    hub: HubFile | None = None


class TokenizerSpec(Spec):
    folder: Path
    files: list[InputFile]
    # The text of `data.chat_template`, if the tokenizer's own is not to be used.
    chat_template: str | None


class ModelSpec(Spec):
    """A model as it comes, and the cache entry that holds it as an mcore checkpoint."""

    key: str
    entry: Path
    format: Literal["huggingface", "mcore", "random"]
    source: Path
    # The folder with config.json.
    assets: Path
    files: list[InputFile]
    seed: int | None
    commit: str | None
    architecture: Architecture


# Training takes `all` rows of its files, or those `kept` when it shares them with validation.
# Validation takes those `held_out`, or all of its `own` files.
Rows = Literal["all", "kept", "held_out", "own"]


class DataSpec(Spec):
    """One side of the data, training or validation, and the cache entry of its tokens."""

    key: str
    entry: Path
    files: list[InputFile]
    tokenizer: TokenizerSpec
    method: Literal["sft", "pretrain"]
    max_length: int
    rows: Rows
    valid_share: float


class RunSpec(Spec):
    """One training run. Nothing in its config is left as `auto`."""

    config: Config
    folder: Path
    model: ModelSpec
    train_data: DataSpec
    valid_data: DataSpec


class PreprocessTask(Spec):
    kind: Literal["preprocess"] = "preprocess"
    cache: Path
    data: list[DataSpec]


class ConvertTask(Spec):
    kind: Literal["convert"] = "convert"
    cache: Path
    models: list[ModelSpec]


class TrainTask(Spec):
    kind: Literal["train"] = "train"
    run: RunSpec
    steps: int
    # The step whose checkpoint training resumes from, or 0.
    done: int = 0
    evaluate: list[Literal["base", "trained"]] = []
    # A trial leaves no checkpoint and no export.
    purpose: Literal["run", "trial"] = "run"
    stop_after: int | None = None


Task = PreprocessTask | ConvertTask | TrainTask
