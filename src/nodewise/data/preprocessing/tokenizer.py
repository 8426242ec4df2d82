"""Loads a tokenizer from local files, running no code that came with them."""

from pathlib import Path
from typing import Any

from nodewise.errors import UserError


def load_tokenizer(folder: Path, chat_template: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:
        raise UserError(f"cannot load the tokenizer in {folder}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"{folder} needs a tokenizer.json; its tokenizer gives no offsets.")
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    return tokenizer
