"""Renders a chat with the model's own template, and finds the assistant's part of the text.

The chat is always rendered and tokenised whole, so its ids are those that the model meets in use.
"""

import datetime
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jinja2

from nodewise.core.config.plain_template import NO_TEMPLATE
from nodewise.data.formats.cells import HALF_CHARACTER
from nodewise.data.preprocessing.template_support import Dialect
from nodewise.data.readers import limits
from nodewise.data.rows import Chat, Message
from nodewise.errors import UserError

# Some templates write today's date into the prompt. Llama 3's falls back to this one.
_DATE = datetime.datetime(2024, 7, 26)
_FIXED_DATE = {"date_string": _DATE.strftime("%d %b %Y"), "strftime_now": _DATE.strftime}
_PROBE = "\ue000probe\ue001"
_PROBE_CHAT = Chat(
    "a one-turn chat", [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
)


class Rendered(NamedTuple):
    where: str
    text: str
    # The characters of each assistant turn, its end token included.
    spans: list[tuple[int, int]]
    # The counts of `DataSummary` that this chat adds to.
    flaws: set[str]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(NO_TEMPLATE)
        self._tokenizer = tokenizer
        self._direct: Callable[..., str] | None = None
        self.end_token = self._find_end_token()
        self._direct = self._direct_renderer()
        self._dialect = Dialect(lambda chat: self._apply(chat, chat.messages))

    def render(self, given: Chat) -> Rendered:
        chat, (_, text, spans, flaws) = self._whole(given, prompt=False)
        for turn, message in enumerate(chat.messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            start = self._start_of(chat, turn, text)
            end = self._end_of(chat, message, text, start)
            if spans and start < spans[-1][1]:
                raise _unclear(chat)
            spans.append((start, end))
            flaws.update(_flaws_of(message, text[start:end]))
        return Rendered(chat.where, text, spans, flaws)

    def render_prompt(self, chat: Chat) -> Rendered:
        return self._whole(chat, prompt=True)[1]

    def _whole(self, given: Chat, prompt: bool) -> tuple[Chat, Rendered]:
        if len(given.messages) > limits.TURNS:
            raise UserError(f"{given.where}: the chat has over {limits.TURNS:,} turns.")
        chat, is_rewritten = self._dialect.fitted(given)
        text = self._apply(chat, chat.messages, prompt)
        if HALF_CHARACTER.search(text):
            raise UserError(f"{chat.where}: holds half of a Unicode character (a lone surrogate).")
        check_length(chat.where, text)
        flaws = {"rewritten_tools"} if is_rewritten else set()
        # A tool's result is left out here, as some templates quote it.
        asked = (m["content"].strip() for m in chat.messages if m["role"] in ("system", "user"))
        if not all(words in text for words in asked):
            flaws.add("lost_text")
        if not all(m["content"].strip() for m in chat.messages if m["role"] == "user"):
            flaws.add("empty_questions")
        return chat, Rendered(chat.where, text, [], flaws)

    def _apply(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        options = {"tools": chat.tools, "add_generation_prompt": prompt, **_FIXED_DATE}
        try:
            if chat.tools is None and self._direct:
                return str(self._direct(messages=messages, **options))
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{chat.where}: the chat template refuses this row: {error}") from None

    def _direct_renderer(self) -> Callable[..., str] | None:
        """`apply_chat_template` without its checks, which take longer than the rendering does."""
        from transformers.utils import chat_template_utils

        compile_ = getattr(chat_template_utils, "_compile_jinja_template", None)
        if compile_ is None:
            return None
        template = compile_(self._tokenizer.get_chat_template())
        render = functools.partial(
            template.render, documents=None, **self._tokenizer.special_tokens_map
        )
        own = render(
            messages=_PROBE_CHAT.messages, tools=None, add_generation_prompt=False, **_FIXED_DATE
        )
        return render if own == self._apply(_PROBE_CHAT, _PROBE_CHAT.messages) else None

    def _find_end_token(self) -> str:
        after = self._apply(_PROBE_CHAT, _PROBE_CHAT.messages).partition(_PROBE)[2]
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
        end, said = start, message["content"]
        if len(message) > 2:
            said += str(message.get("tool_calls", ""))
            # Whether the template has kept the reasoning, and so this token, is not known.
            if self.end_token in message.get("reasoning_content", ""):
                raise UserError(f"{chat.where}: the reasoning holds {self.end_token}. Remove it.")
        for _ in range(said.count(self.end_token) + 1):
            if (found := text.find(self.end_token, end)) < 0:
                raise _unclear(chat)
            end = found + len(self.end_token)
        return end


def check_length(where: str, text: str) -> None:
    if len(text) > limits.CHAT_CHARACTERS:
        millions = limits.CHAT_CHARACTERS // 10**6
        raise UserError(f"{where}: the sample is over {millions} million characters.")


def _flaws_of(message: Message, written: str) -> Iterator[str]:
    thought, closed, answer = message["content"].rpartition("</think>")
    inline = thought.strip().removeprefix("<think>") if closed else ""
    thoughts = [message.get("reasoning_content", "").strip(), inline.strip()]
    calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if not all(words in written for words in thoughts):
        yield "lost_reasoning"
    if not all(words in written for words in (answer.strip(), *calls)):
        yield "lost_text"
    if not (answer.strip() or calls or any(thoughts)):
        yield "empty_answers"


def _unclear(chat: Chat) -> UserError:
    return UserError(
        f"{chat.where}: cannot tell which part of the rendered chat is the assistant's."
        " Set data.chat_template to a template that writes each turn in order, with its end token."
    )
