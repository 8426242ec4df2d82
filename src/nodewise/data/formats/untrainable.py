"""Refuses rows that fit a format, but whose other columns say that it would train them wrongly."""

from typing import Any

from nodewise.core.config.column_names import CHATS
from nodewise.data.formats import cells
from nodewise.data.formats.columns import Fields, agent_of
from nodewise.data.formats.pairs import ANSWER_COLUMNS
from nodewise.data.rows import Chat
from nodewise.errors import UserError

# The spellings of "this answer is bad". A `label` of 0 is more often the number of a class.
_BAD = {"label": ("false",), "kto_tag": ("false", "0", "0.0")}
_OWN_REFERENCES = ("reward_model", "ground_truth", "answer", "solution")
_NAME_TOOLS = "Name them there as file.py:function"
_EMPTY: tuple[Any, ...] = (None, "", [], {})


class UntrainableRow(UserError):
    """The row can be read, but must not be tokenised."""


def checked_chat(chat: Chat, row: Fields) -> Chat:
    """Some data sets repeat the chosen answer in `messages`, which is right to train on."""
    _refuse_bad_answer(chat, row)
    for chosen, rejected in ANSWER_COLUMNS:
        both = row.get(chosen), row.get(rejected)
        # A CSV file holds empty lists as text. Beside another answer, that text is an answer too.
        if any(cell in _EMPTY for cell in both) or both == ("[]", "[]"):
            continue
        last = chat.messages[-1]
        if last["role"] != "assistant" or last["content"].strip() not in _last_texts(row[chosen]):
            why = f"the row is a preference pair, and its `{chosen}` answer would not be trained"
            raise _refusal(chat, why, rejected, "Set train.method: dpo")
    return chat


def checked_prompt(chat: Chat, row: Fields, has_tools: bool) -> Chat:
    if chat.columns["ground_truth"] is not None and row.keys().isdisjoint(_OWN_REFERENCES):
        _refuse_bad_answer(chat, row)
    extra = row.get("extra_info")
    # Parsing is slow, and few rows need it.
    extra = cells.parsed(extra) if isinstance(extra, str) and "_kwargs" in extra else extra
    extra = extra if isinstance(extra, dict) else {}
    if extra.get("need_tools_kwargs", extra.get("tools_kwargs")) and not has_tools:
        why = "its `extra_info` sets up tools, but grpo.tools has none"
        raise _refusal(chat, why, "extra_info", _NAME_TOOLS)
    if extra.get("interaction_kwargs"):
        why = "its `extra_info` sets up a dialogue, but the mcore engine has no user to reply"
        raise _refusal(chat, why, "extra_info")
    if (agent := agent_of(row)).endswith("tool_agent") and not has_tools:
        why = f"the row asks for verl's {agent:.40}, but grpo.tools has none"
        raise _refusal(chat, why, "agent_name", _NAME_TOOLS)
    return chat


def _refuse_bad_answer(chat: Chat, row: Fields) -> None:
    """Beside other columns than those of TRL's preferences, a `label` is about the question."""
    is_trls = any(map(row.get, CHATS)) or {"prompt", "completion"} <= row.keys()
    for name, spellings in _BAD.items():
        if name == "label" and not is_trls:
            continue
        if name in row and str(row[name]).strip().lower() in spellings:
            why = f"the row holds a preference: its `{name}` marks the answer as a bad one"
            raise _refusal(chat, why, name)


def _last_texts(cell: Any) -> list[str]:
    """A chosen answer is a text, a turn, or a list of turns."""
    turn = cells.parsed(cell) if cells.holds_turns(cell) else cells.one_turn(cell) or cell
    turn = turn[-1] if isinstance(turn, list) and turn else turn
    texts = [turn.get("content"), turn.get("value")] if isinstance(turn, dict) else [turn]
    return [str(text).strip() for text in texts if text is not None]


def _refusal(
    chat: Chat, why: str, column: str, remedy: str = "Use another train.engine"
) -> UntrainableRow:
    return UntrainableRow(
        f"{chat.where}: {why}. {remedy}, or leave such rows out. To train on them"
        f" regardless, hide the column with {{path: FILE, columns: {{{column}: null}}}}."
    )
