"""A row as DPO takes it: a prompt with a chosen and a rejected answer, as any tool writes them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nodewise.core.config.column_names import CHATS, PAIR, PROMPTS
from nodewise.data.formats import cells
from nodewise.data.formats.cells import EMPTY
from nodewise.data.formats.columns import Fields, Tags
from nodewise.data.formats.images import COLUMNS, with_images
from nodewise.data.formats.messages import chat_of, exchange, read_turns
from nodewise.data.formats.prompts import question_turns
from nodewise.data.rows import Chat, Message, Rejected, after_last_question

# The columns that may hold the two answers, beside a prompt.
ANSWER_COLUMNS = (PAIR, ("chosen_response", "rejected_response"))
_BESIDE_A_CHAT = ("rejected_messages", "rejected_response")
_LABELS = ("label", "kto_tag")
UNPAIRED = (
    "as KTO takes them, but DPO needs two answers to one prompt. Join a good and a bad answer as"
    " `chosen` and `rejected`, keep the good ones for train.method: sft, or train KTO with another"
    " train.engine"
)


class Turns(NamedTuple):
    """A chat, and the columns that it was made of."""

    messages: list[Message]
    used: set[str]


def read_pair(
    where: str, row: Fields, mapped: set[str], tags: Tags, as_chat: Callable[[], Turns | None]
) -> Chat:
    """The chat ends with the chosen answer. `as_chat` reads the row as SFT would."""
    names = next((n for n in ANSWER_COLUMNS if all(row.get(x) is not None for x in n)), None)
    if names and _are_whole_texts(row, names):
        return _of_whole_texts(where, row, names)
    if names:
        before, chosen, rejected = _beside_a_prompt(row, names, mapped, tags)
    elif any(row.get(name) is not None for name in _BESIDE_A_CHAT) and (whole := as_chat()):
        before, chosen, rejected = _beside_a_chat(row, whole, tags)
    else:
        raise ValueError(_no_pair(row))
    _check(before.messages, chosen, rejected)
    # The answers within a prompt are context.
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in before.messages]
    chat = chat_of(where, prompt, row, before.used | _same_on_both_sides(row))
    chat = with_images(chat, row)
    return chat._replace(
        messages=chat.messages + chosen, rejected=Rejected(rejected, replaces=len(chosen))
    )


_Split = tuple[Turns, list[Message], list[Message]]


def _beside_a_prompt(row: Fields, names: tuple[str, str], mapped: set[str], tags: Tags) -> _Split:
    """TRL's and LLaMA-Factory's."""
    chosen, rejected = (_answer(row[name], name, tags) for name in names)
    prompt = _prompt(row, mapped, tags)
    before, used = prompt.messages, {*names, *prompt.used}
    if chosen[0]["role"] == "assistant":
        # Some data sets repeat the chosen answer in `messages`.
        before = before[: -len(chosen)] if before[-len(chosen) :] == chosen else before
        return Turns(before, used), chosen, rejected
    # Each answer is a whole chat. A prompt beside them only repeats their question.
    said = [message["content"].strip() for message in chosen]
    is_repeated = all(m["content"].strip() in said for m in before if m["role"] != "system")
    if is_repeated:
        before = [m for m in before if m["role"] == "system" and chosen[0]["role"] != "system"]
        used |= {name for name in PROMPTS if name in row and _repeats(row[name], row[names[0]])}
    elif "prompt" not in prompt.used or not cells.holds_turns(row["prompt"]):
        # Only TRL's own column can hold earlier turns.
        before, used = [], {*names}
    shared, chosen, rejected = _parted(chosen, rejected)
    return Turns(before + shared, used), chosen, rejected


def _repeats(cell: Any, chat: Any) -> bool:
    turns = cells.parsed(chat)
    return bool(cell == chat) or any(cell in turn.values() for turn in turns)


def _beside_a_chat(row: Fields, chat: Turns, tags: Tags) -> _Split:
    """ms-swift's. A `rejected_response` stands for all that follows the user's last turn."""
    messages, used = chat.messages, {*chat.used, *_BESIDE_A_CHAT}
    if row.get("rejected_response") in EMPTY and row.get("rejected_messages") not in EMPTY:
        other = read_turns(row["rejected_messages"], "rejected_messages", tags)
        shared, chosen, rejected = _parted(messages, other)
        return Turns(shared, used), chosen, rejected
    asked = after_last_question(messages)
    rejected = _answer(row.get("rejected_response"), "rejected_response", tags)
    return Turns(messages[:asked], used), messages[asked:], rejected


def _prompt(row: Fields, mapped: set[str], tags: Tags) -> Turns:
    # A column that the user has named comes first.
    names = sorted((*PROMPTS, "input"), key=lambda name: name not in mapped or name == "input")
    name = next((name for name in names if row.get(name) not in EMPTY), None)
    if name is None:
        return Turns([], set())
    if name in CHATS or cells.holds_turns(row[name]):
        return Turns(read_turns(row[name], name, tags), {name})
    fields = row | {"question": row["input"], "input": None} if name == "input" else row
    turns = question_turns(fields, "question" if name == "input" else name)
    return Turns(turns, {name, "input", "history", *["instruction"] * (name == "input")})


def _answer(cell: Any, name: str, tags: Tags) -> list[Message]:
    """It is a text, a turn, or a list of turns."""
    if (turn := cells.one_turn(cell)) is not None:
        return read_turns([turn], name, tags)
    if cells.holds_turns(cell):
        return read_turns(cell, name, tags)
    return [{"role": "assistant", "content": cells.text(cell, name)}]


def _parted(
    chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[Message], list[Message]]:
    """The turns that two whole chats share, and what is left of each."""
    shared = _shared_length(chosen, rejected)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of their common start, short of the last item of either."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), max(0, min(len(one), len(other)) - 1))


def _check(prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> None:
    for name, turns in (("chosen", chosen), ("rejected", rejected)):
        if not turns:
            raise ValueError(f"the chat ends with a question, so it has no {name} answer")
        if turns[0]["role"] != "assistant":
            raise ValueError(
                f"the {name} side goes on from the shared prompt with a turn of the"
                f" {turns[0]['role']}. The two sides must be the same up to an answer"
            )
        if any("images" in turn for turn in turns):
            raise ValueError(f"the {name} answer has an image. Only a pair's prompt may have any")
    if all(turn["role"] == "system" for turn in prompt):
        raise ValueError(_NO_PROMPT)
    if prompt[-1]["role"] == "assistant":
        raise ValueError(
            "the pair's prompt ends with a turn of the assistant. Move that text into both answers"
        )


def _same_on_both_sides(row: Fields) -> set[str]:
    """ms-swift lets the rejected side have inputs of its own."""
    found = set()
    for own in (*COLUMNS, "videos", "audios", "tools", "system"):
        if row.get(name := f"rejected_{own}") not in (*EMPTY, row.get(own)):
            raise ValueError(
                f"the row has `{name}`, but both answers must follow one prompt. Leave such rows"
                " out, or use train.engine: swift"
            )
        found.add(name)
    return found


def _are_whole_texts(row: Fields, names: tuple[str, str]) -> bool:
    has_prompt = any(name in row for name in (*PROMPTS, "input"))
    return not has_prompt and all(
        isinstance(cell, str) and not (cells.holds_turns(cell) or cells.one_turn(cell))
        for cell in map(row.get, names)
    )


def _of_whole_texts(where: str, row: Fields, names: tuple[str, str]) -> Chat:
    """As in TRL, the prompt is what they share, without a last space."""
    chosen, rejected = (cells.text(row[name], name) for name in names)
    prompt = chosen[: _shared_length(chosen, rejected)].removesuffix(" ")
    if not prompt.strip():
        raise ValueError(_NO_PROMPT)
    for name in (name for name in (*COLUMNS, "system", "tools") if row.get(name) not in EMPTY):
        raise ValueError(f"the pair is two whole texts, which have no place for its `{name}`")
    turns, other = (exchange(prompt, text[len(prompt) :]) for text in (chosen, rejected))
    answer = Rejected(other[1:], replaces=1, is_plain_text=True)
    return Chat(where, turns, unused=row.keys() - {*names}, rejected=answer)


_NO_PROMPT = (
    "the pair has no prompt, and its answers do not begin with one. Give it as `prompt`, or name"
    " its column, as in {path: FILE, columns: {prompt: COLUMN}}"
)


def _no_pair(row: Fields) -> str:
    if label := next((name for name in _LABELS if row.get(name) is not None), None):
        return f"the row has one answer and a `{label}`, {UNPAIRED}"
    given = [name for name in row if row[name] is not None]
    return (
        f"the columns {', '.join(given) or '(none)':.400} hold no pair of answers. Use prompt +"
        " chosen + rejected, or messages + rejected_response. Or give your own names, as in"
        " {path: FILE, columns: {chosen: COLUMN, rejected: COLUMN}}"
    )
