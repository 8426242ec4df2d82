"""What data is on its way in: a file's records, rows that can be tokenised, and examples."""

from collections.abc import Mapping, Set
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from nodewise.errors import UserError

Message = dict[str, Any]
# In a turn's content, the place of the chat's next image.
IMAGE = "\ue004image\ue005"
# A batch of rows may hold so many bytes of images for each character that it may hold.
_IMAGE_BYTES = 64


class RawRecord(NamedTuple):
    # The file and the line, for messages.
    where: str
    value: Any


class RowImage(NamedTuple):
    # A path, a URL or base64; or the bytes.
    given: str | bytes
    # Whether the row asks for a size.
    is_sized: bool = False
    # These two are filled in as it is found and read.
    path: Path | None = None
    content: bytes = b""


class PlacedImage(NamedTuple):
    """An image's file, and the tokens of a row that stand for it."""

    start: int
    stop: int
    content: bytes


class Rejected(NamedTuple):
    """The other answer of a pair."""

    messages: list[Message]
    # So many of the chat's last turns are the chosen answer.
    replaces: int
    # Whether the prompt and an answer are simply joined, with no chat template.
    is_plain_text: bool = False


class Chat(NamedTuple):
    where: str
    # An assistant's turn with a `weight` of 0 is shown to the model, but not trained.
    messages: list[Message]
    tools: list[Any] | None = None
    # The columns that the format has no use for.
    unused: Set[str] = frozenset()
    # In GRPO the messages are the prompt alone, and these are what rewards get.
    columns: Mapping[str, Any] = MappingProxyType({})
    # In GRPO, the start of the answer, which the model continues.
    prefill: str = ""
    # The counts of `DataSummary` that this chat adds to, for how it was read.
    flaws: Set[str] = frozenset()
    images: tuple[RowImage, ...] = ()
    rejected: Rejected | None = None

    @property
    def shared_turns(self) -> list[Message]:
        """Of a pair, its prompt. Of any other chat, all."""
        return self.messages[: -self.rejected.replaces] if self.rejected else self.messages


class Text(NamedTuple):
    """A document, or a piece of a long one."""

    where: str
    text: str
    ends_document: bool = True
    unused: Set[str] = frozenset()


class Tokens(NamedTuple):
    """The same, from a file that was tokenised elsewhere."""

    where: str
    ids: Any
    ends_document: bool = True
    unused: Set[str] = frozenset()

    def check_ids(self, vocabulary: int, whose: str) -> None:
        for found in map(int, (self.ids.max(initial=0), self.ids.min(initial=0))):
            if not 0 <= found < vocabulary:
                raise UserError(
                    f"{self.where}: holds token id {found}, but {whose} has only {vocabulary} ids."
                    " Use the model and tokenizer that the file was made for."
                )


Row = Chat | Text | Tokens


def after_last_question(messages: list[Message]) -> int:
    """The number of the turn that follows the user's last, or 0 if the user has none."""
    return max((n + 1 for n, turn in enumerate(messages) if turn["role"] == "user"), default=0)


def size_of(row: Row) -> int:
    """In characters, or in bytes of tokens."""
    if isinstance(row, Chat):
        turns = row.messages + (row.shared_turns + row.rejected.messages if row.rejected else [])
        text = sum(len(m["content"]) + len(m.get("reasoning_content", "")) for m in turns)
        return text + sum(len(image.content) for image in row.images) // _IMAGE_BYTES
    return len(row.text) if isinstance(row, Text) else int(row.ids.nbytes)


# Marks of a tokenised row: it starts a document, it ends one, or it came as tokens. Other marks
# name the counts of `DataSummary` that the row adds to.
STARTS, ENDS, GIVEN = "starts", "ends", "given"
DROPPED = frozenset({"dropped_no_target", "dropped_long", "dropped_same"})


class Example(NamedTuple):
    """A tokenised row."""

    ids: Any
    # 1 for each token that is trained. None for text, where all are. For a pair, see `pair_tokens`.
    mask: Any = None
    ends_document: bool = True
    # Of a chat, the first token and the text of the last answer, for evaluation.
    answer: tuple[int, str] | None = None
    # Of a prompt, what rewards get.
    columns: Mapping[str, Any] | None = None
    # The file and line of its row.
    where: str = ""
    marks: frozenset[str] = frozenset()
    images: tuple[PlacedImage, ...] = ()

    @property
    def is_dropped(self) -> bool:
        return not DROPPED.isdisjoint(self.marks)
