"""Data to tokenise."""

from pathlib import Path
from typing import Literal

from nodewise.config.sections.train import Method
from nodewise.specs.files import InputFile, Spec


class TokenizerSpec(Spec):
    folder: Path
    files: list[InputFile]
    # The text of `data.chat_template`, if the tokenizer's own is not to be used.
    chat_template: str | None


# Training takes `all` rows of its files, or those `kept` when it shares them with validation.
# Validation takes those `held_out`, or all of its `own` files.
Rows = Literal["all", "kept", "held_out", "own"]


class DataSpec(Spec):
    """One side of the data, training or validation, and the cache entry of its tokens."""

    key: str
    entry: Path
    files: list[InputFile]
    tokenizer: TokenizerSpec
    method: Method
    max_length: int
    rows: Rows
    valid_share: float
    # How many of the files each source has, and the most rows to take from a source.
    source_files: list[int]
    max_rows: int | None
    system_prompt: str | None
