"""The `model` keys."""

from typing import Literal

from nodewise.config.fields import PathOrId, Section, result


class Model(Section):
    path: PathOrId = result(..., "A hub id, a Hugging Face folder or an mcore checkpoint.")
    revision: str | None = result(None, "A hub branch, tag or commit. Default: `main`, pinned.")
    init: Literal["pretrained", "random"] = result(
        "pretrained", "`random` draws the weights from `config.json` and `seed`."
    )
    tokenizer: PathOrId | None = result(
        None, "A hub id or folder, if not the model's own tokenizer."
    )
