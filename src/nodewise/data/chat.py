"""Renders a chat with the model's own template, and finds the assistant's part of the text.

The chat is always rendered and tokenised whole, so its ids are those that the model meets in use.
"""

import datetime
import os
from typing import Any, NamedTuple

import jinja2

from nodewise.data.formats import NO_TEMPLATE, Chat, Message
from nodewise.errors import UserError

# Some templates write today's date into the prompt. Llama 3's falls back to this one.
_DATE = datetime.datetime(2024, 7, 26)
_PROBE = "\ue000probe\ue001"


class Rendered(NamedTuple):
    text: str
    # The characters of each assistant turn, its end token included.
    spans: list[tuple[int, int]]
    lost_reasoning: bool


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(NO_TEMPLATE)
        self._tokenizer = tokenizer
        self.end_token = self._find_end_token()

    def render(self, chat: Chat) -> Rendered:
        text = self._apply(chat, chat.messages)
        spans: list[tuple[int, int]] = []
        lost_reasoning = False
        for turn, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            start = self._start_of(chat, turn, text)
            end = self._end_of(chat, message, text, start)
            if spans and start < spans[-1][1]:
                raise _unclear(chat)
            spans.append((start, end))
            lost_reasoning |= _reasoning(message) not in text[start:end]
        return Rendered(text, spans, lost_reasoning)

    def _apply(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=prompt,
                date_string=_DATE.strftime("%d %b %Y"),
                strftime_now=_DATE.strftime,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{chat.where}: the chat template refuses this row: {error}") from None
        return text

    def _find_end_token(self) -> str:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        after = self._apply(Chat("a one-turn chat", messages), messages).partition(_PROBE)[2]
        closers = [t for t in self._tokenizer.get_added_vocab() if after.lstrip().startswith(t)]
        if not closers:
            raise UserError(
                "the chat template ends an answer with no special token, so the model could not"
                " learn to stop. Set data.chat_template to one that writes {{ eos_token }}."
            )
        return str(max(closers, key=len))

    def _start_of(self, chat: Chat, turn: int, text: str) -> int:
        before = chat.messages[:turn]
        prompt = self._apply(chat, before, prompt=True) if before else None
        if prompt is not None and text.startswith(prompt):
            return len(prompt)
        # The template renders the past differently once more turns follow, or its generation
        # prompt is no prefix of the chat. Then swap the turn, and see where the texts part.
        probe = {"role": "assistant", "content": _PROBE}
        other = self._apply(chat, [*before, probe, *chat.messages[turn + 1 :]])
        start = len(os.path.commonprefix([text, other]))  # noqa: RUF071
        if _PROBE not in other or self.end_token in other[start : other.index(_PROBE)]:
            raise _unclear(chat)
        return start

    def _end_of(self, chat: Chat, message: Message, text: str, start: int) -> int:
        end = start
        for _ in range(message["content"].count(self.end_token) + 1):
            if (found := text.find(self.end_token, end)) < 0:
                raise _unclear(chat)
            end = found + len(self.end_token)
        return end


def _reasoning(message: Message) -> str:
    thought, closed, _ = message["content"].partition("</think>")
    inline = thought.removeprefix("<think>") if closed else ""
    return str(message.get("reasoning_content") or inline).strip()


def _unclear(chat: Chat) -> UserError:
    return UserError(
        f"{chat.where}: cannot tell which part of the rendered chat is the assistant's."
        " Set data.chat_template to a template that writes each turn in order, with its end token."
    )
