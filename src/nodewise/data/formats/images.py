"""A row's images, as any tool writes them, and their places in its turns."""

import re
from typing import Any

from nodewise.data.formats import cells
from nodewise.data.rows import IMAGE, Chat, Message, RowImage

COLUMNS = ("images", "image")
PARTS = ("image", "image_url", "input_image")
TAG = "<image>"
# The fields that hold an image or another such object. `path` is only a name beside `bytes`.
_HOLDERS = ("bytes", "image", "image_url", "url", "base64", "source", "data", "path", "value")
_SIZES = {"min_pixels", "max_pixels", "resized_height", "resized_width"}
_PLACES = re.compile(f"{IMAGE}|{TAG}")
_GROUNDING = re.compile("<bbox>|<ref-object>")
# How PNG, JPEG, GIF and WebP begin in base64.
ENCODED = re.compile(r"data:[\w/+.-]*;base64,|(?=(?:iVBOR|/9j/|R0lGO|UklGR)[\w+/]{35})", re.ASCII)


def image_of(cell: Any, what: str) -> RowImage | None:
    """None for a part that only marks a place."""
    is_sized = False
    while isinstance(cell, dict):
        if cell.get("file_id"):
            raise ValueError(f"{what} names an image by a `file_id`. Give its path, or a data: URL")
        is_sized |= any(map(cell.get, _SIZES)) or cell.get("detail") == "low"
        cell = next((cell[name] for name in _HOLDERS if cell.get(name) not in cells.EMPTY), None)
    if not isinstance(cell, str | bytes | None):
        raise ValueError(f"{what} must be an image's path or bytes, not {cell!r:.40}")
    return RowImage(cell, is_sized) if cell else None


def listed_images(cell: Any, name: str) -> list[RowImage]:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = cells.parsed(cell)
    if cell in cells.EMPTY:
        return []
    found = [image_of(each, f"`{name}`") for each in (cell if isinstance(cell, list) else [cell])]
    if isinstance(cell, list) and None in found:
        raise ValueError(f"image {found.index(None) + 1} of `{name}` has no path and no bytes")
    if None in found and any(cell.values()):
        raise ValueError(f"`{name}` has no path and no bytes, but {cell!r:.60}")
    return [image for image in found if image]


def with_images(chat: Chat, row: dict[str, Any]) -> Chat:
    """Each image gets a mark in its turn's content. A chat without any keeps its text.

    Those of the column go to the parts that have none, or else to the `<image>` tags. If there are
    neither, they open the first question, as in ms-swift.
    """
    column = _column(row)
    in_parts = [image for message in chat.messages for image in message.get("images", ())]
    if not chat.unused.isdisjoint(COLUMNS):
        chat = chat._replace(unused=chat.unused - {*COLUMNS})
    if not (column or in_parts):
        return chat
    asking = [m for m in chat.messages if m["role"] != "assistant"]
    if row.get("objects") and any(_GROUNDING.search(m["content"]) for m in chat.messages):
        raise ValueError("the row has ms-swift's `objects`. Write the boxes into the text")
    open_parts = in_parts.count(None)
    tags = 0 if open_parts or not column else sum(m["content"].count(TAG) for m in asking)
    places = open_parts or tags
    if places != len(column) and (places or in_parts):
        raise ValueError(
            f"the row has {len(column)} image(s) in its `images`, but {places} place(s) for them"
            f" in its questions. Give each one {TAG} tag, or one part of type `image`"
        )
    messages = list(chat.messages)
    if column and not places:
        first = next((n for n, m in enumerate(messages) if m["role"] == "user"), None)
        if first is None:
            raise ValueError("the row has images, but no question to put them in")
        content = IMAGE * len(column) + messages[first]["content"]
        messages[first] = messages[first] | {"content": content, "images": column}
    waiting, images = iter(column), list[RowImage]()
    for number, message in enumerate(messages):
        messages[number], own = _placed(message, bool(tags))
        images += [image or next(waiting) for image in own]
    return chat._replace(
        messages=messages,
        images=tuple(images),
        flaws={*chat.flaws, *["sized_images"] * any(image.is_sized for image in images)},
        columns=_for_rewards(chat.columns),
    )


def has_lone_tag(chat: Chat) -> bool:
    """Whether a question has a place for an image, though the row has none."""
    return not chat.images and any(
        m["role"] == "user" and TAG in m["content"] for m in chat.messages
    )


def _column(row: dict[str, Any]) -> list[RowImage]:
    many, one = (listed_images(row.get(name), name) for name in COLUMNS)
    if many and one and many != one:
        raise ValueError(
            "the row has both `images` and `image`. Hide one, as in"
            " {path: FILE, columns: {image: null}}"
        )
    return many or one


def _placed(message: Message, takes_tags: bool) -> tuple[Message, list[RowImage | None]]:
    """With its images in order. None stands for the column's next."""
    rest = dict(message)
    own, content = rest.pop("images", []), rest["content"]
    if content.count(IMAGE) != len(own):
        raise ValueError(f"the text holds {IMAGE!a}, which nodewise keeps for an image's place")
    if not takes_tags or message["role"] == "assistant":
        return rest, own
    parts = iter(own)
    images = [next(parts) if place == IMAGE else None for place in _PLACES.findall(content)]
    return rest | {"content": content.replace(TAG, IMAGE)}, images


def _for_rewards(cell: Any) -> Any:
    """Rewards get the paths of images, and None in place of their bytes."""
    if isinstance(cell, str):
        return None if ENCODED.match(cell) else cell.replace(IMAGE, TAG)
    if isinstance(cell, list):
        return list(map(_for_rewards, cell))
    if isinstance(cell, dict):
        return {name: _for_rewards(value) for name, value in cell.items()}
    return None if isinstance(cell, bytes) else cell
