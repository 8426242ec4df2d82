"""The `data` keys."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
)

from nodewise.config.fields import Location, PathOrId, Section, as_list, result


def _as_source(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Source(Section):
    path: PathOrId
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


Sources = Annotated[
    list[Annotated[Source, BeforeValidator(_as_source)]],
    BeforeValidator(as_list),
    Field(min_length=1),
]


class Data(Section):
    train: Sources = result(..., "A file, a hub data set or a list of them.")
    valid: Sources | None = result(None, "Validation data. Default: held out from `train`.")
    valid_share: float = result(
        0.05, "The share held out when `valid` is not set; 1,000 rows at most.", gt=0, lt=1
    )
    max_length: int = result(
        512,
        "Tokens in a sample; longer chats are cut. In GRPO, in a prompt; longer ones are dropped.",
        ge=2,
    )
    max_rows: int | None = result(None, "Take only the first rows of each `train` source.", ge=1)
    system_prompt: str | None = result(None, "For chats that have none of their own.", min_length=1)
    chat_template: Location | None = result(None, "A Jinja file to use in place of the model's.")
