"""Renders a chat with the model's own template, and says which of the text is trained.

The chat is always rendered and tokenised whole, so its ids are those that the model meets in use.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from nodewise.data.formats.cells import HALF_CHARACTER
from nodewise.data.formats.partial_turns import UNTRAINED
from nodewise.data.preprocessing.renderer import ASKED, PROBE, SAID, Refused, Renderer
from nodewise.data.preprocessing.template_support import Dialect, tool_exchange
from nodewise.data.preprocessing.turn_ends import TurnEnds
from nodewise.data.preprocessing.turn_spans import Span, TurnSpans, shared_start, unclear
from nodewise.data.readers import limits
from nodewise.data.rows import IMAGE, Chat, Message, after_last_question
from nodewise.errors import UserError

# The generation prompt may have opened the block.
_EMPTY_THINK = re.compile(r"\s*(<think>\s*)?</think>\s*")


class Rendered(NamedTuple):
    where: str
    text: str
    # The characters of each assistant turn, its end token included.
    spans: list[Span]
    # The characters within those that the row marks as not to be trained.
    untrained: list[Span]
    # The counts of `DataSummary` that this chat adds to.
    flaws: set[str]
    # The characters that stand for each image, and its file.
    images: Sequence[tuple[int, int, bytes]] = ()


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, arguments: Mapping[str, Any], trains_empty_think: bool
    ) -> None:
        self._render = Renderer(tokenizer, arguments)
        self._ends = TurnEnds(tokenizer, self._render)
        self._dialect = Dialect(self._render)
        self._dialect_with_tools = Dialect(self._render.for_tools())
        self._trains_empty_think = trains_empty_think
        # Whether the chat that was rendered last trains a tool call.
        self.has_calls = False
        self.any_token = self._ends.any_token
        self.ending, self.unused_arguments = self._ends.ending, self._render.unused_arguments

    def stops(self, with_calls: bool) -> list[str]:
        """The tokens at which a model that has learned chats, or tool calls too, ends its turn."""
        of_calls = [self._call_closer] if with_calls and self._call_closer else []
        return [*self._ends.stops, *of_calls]

    def without_end(self, answer: str, with_calls: bool) -> str:
        closers = (*self._ends.closers, *self.stops(with_calls))
        return answer.removesuffix(next((c for c in closers if answer.endswith(c)), ""))

    def render(self, given: Chat) -> Rendered:
        self.has_calls = False
        chat, text, flaws = self._whole(given, prompt=False)
        rendered = self._with_moved_system(chat, text, flaws) or self._marked(chat, text, flaws)
        flaws.update(_flaws_of_questions(given, rendered.text))
        return rendered

    def render_prompt(self, chat: Chat) -> Rendered:
        _, text, flaws = self._whole(chat, prompt=True)
        flaws.update(_flaws_of_questions(chat, text))
        if started := chat.prefill:
            if text.rstrip().endswith("<think>") and started.lstrip().startswith("<think>"):
                text, started = text.rstrip(), started.lstrip().removeprefix("<think>")
            text += self._before_answer + started
            check_length(chat.where, text)
        return Rendered(chat.where, text, [], [], flaws)

    def _whole(self, given: Chat, prompt: bool) -> tuple[Chat, str, set[str]]:
        if len(given.messages) > limits.TURNS:
            raise UserError(f"{given.where}: the chat has over {limits.TURNS:,} turns.")
        refusals = []
        dialect = self._dialect_with_tools if given.tools else self._dialect
        for chat, is_rewritten in dialect.forms(given):
            try:
                text = self._render(chat, chat.messages, prompt)
            except Refused as refusal:
                refusals.append(refusal)
                continue
            if HALF_CHARACTER.search(text):
                raise UserError(
                    f"{chat.where}: holds half of a Unicode character (a lone surrogate)."
                )
            check_length(chat.where, text)
            return chat, text, {*given.flaws, *["rewritten_tools"] * is_rewritten}
        raise refusals[0]

    def _marked(self, chat: Chat, text: str, flaws: set[str]) -> Rendered:
        turns, last = TurnSpans(self._render, self._ends, chat, text), len(chat.messages) - 1
        spans: list[Span] = []
        untrained: list[Span] = []
        for turn, message in enumerate(chat.messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            own = turns.of(turn)
            self.has_calls |= "tool_calls" in message
            if spans and own[0][0] < spans[-1][1]:
                raise unclear(chat)
            if turn == last and self._ends.is_next_header:
                text = self._closed(text[: own[-1][1]], "tool_calls" in message)
                own[-1] = (own[-1][0], len(text))
            flaws.update(_flaws_of_answer(message, "".join(text[a:b] for a, b in own)))
            if UNTRAINED in message:
                untrained += _untrained(chat, message, text, (own[0][0], own[-1][1]))
            if not self._trains_empty_think and (empty := _EMPTY_THINK.match(text, *own[0])):
                own[0] = (empty.end(), own[0][1])
            spans += [(start, end) for start, end in own if start < end]
        return Rendered(chat.where, text, spans, untrained, flaws)

    def _closed(self, text: str, has_calls: bool) -> str:
        """No header follows a chat's last turn, so the model would not learn to end it."""
        after_calls = self._ends.after_calls or self.ending
        if text.endswith((self.ending, after_calls)):
            return text
        return text + (after_calls if has_calls else self.ending)

    def _with_moved_system(self, chat: Chat, text: str, flaws: set[str]) -> Rendered | None:
        """Mistral's templates write the system prompt only into a question that ends the chat.

        In use every answer follows it, so the last answer is trained after its prompt as in use.
        """
        system, *rest = chat.messages
        if system["role"] != "system" or not self._dialect.moves_system:
            return None
        asked = after_last_question(rest)
        if not 0 < asked < len(rest) or system["content"].strip() == "":
            return None
        without = self._render(chat, rest[:asked], prompt=True)
        within = self._render(chat, [system, *rest[:asked]], prompt=True)
        if not text.startswith(without) or text != self._render(chat, rest):
            return None
        bare = self._marked(chat._replace(messages=rest), text, flaws)
        whole, agreed = within + bare.text[len(without) :], shared_start(without, within)

        def moved(span: Span) -> Span:
            shift = 0 if span[1] <= agreed else len(within) - len(without)
            if whole[span[0] + shift : span[1] + shift] != bare.text[span[0] : span[1]]:
                raise unclear(chat)
            return span[0] + shift, span[1] + shift

        if any(end <= agreed for _, end in bare.spans):
            flaws.add("late_system")
        spans, untrained = list(map(moved, bare.spans)), list(map(moved, bare.untrained))
        return Rendered(chat.where, whole, spans, untrained, flaws)

    @cached_property
    def _call_closer(self) -> str | None:
        """The token that ends a turn of calls, if it is one that the turn holds nowhere else."""
        chat = Chat("a probe", tool_exchange(1 + self._dialect.writes_two_calls))
        try:
            text = self._render(chat, chat.messages)
            start, end = TurnSpans(self._render, self._ends, chat, text).of(1)[0]
        except UserError:
            return None
        tokens = self._ends.any_token.findall(text, start, end)
        is_closer = tokens and tokens.count(tokens[-1]) == 1 and text.endswith(tokens[-1], 0, end)
        return tokens[-1] if is_closer else None

    @cached_property
    def _before_answer(self) -> str:
        """What the model itself writes before an answer's text, unless that is a think block."""
        prompt = self._render.probe(ASKED, prompt=True)
        head = self._render.probe(ASKED, SAID).partition(PROBE)[0]
        between = head[len(prompt) :] if head.startswith(prompt) else ""
        return "" if "think>" in between else between


def check_length(where: str, text: str) -> None:
    if len(text) > limits.CHAT_CHARACTERS:
        millions = limits.CHAT_CHARACTERS // 10**6
        raise UserError(f"{where}: the sample is over {millions} million characters.")


def _untrained(chat: Chat, message: Message, text: str, turn: Span) -> Iterator[Span]:
    content, parts = message[UNTRAINED]
    said = content.strip()
    at = text.rfind(said, *turn)
    # Reasoning comes before the text, but calls may stand on either side of it.
    has_calls = "tool_calls" in message or not message["content"].endswith(content)
    if at < 0 or (has_calls and text.count(said, *turn) > 1):
        raise UserError(
            f"{chat.where}: a part of an answer is marked as not to be trained, but cannot be found"
            " in what the chat template makes of the answer. Mark the whole turn, or none of it."
        )
    # The template may have trimmed the content.
    shift = at - (len(content) - len(content.lstrip()))
    for start, end in parts:
        yield max(at, start + shift), min(at + len(said), end + shift)


def _flaws_of_questions(chat: Chat, text: str) -> Iterator[str]:
    # A tool's result is left out here, as some templates quote it.
    for message in chat.messages:
        role, words = message["role"], message["content"].strip()
        if role in ("system", "user") and any(p.strip() not in text for p in words.split(IMAGE)):
            yield "lost_system" if role == "system" else "lost_text"
        if role == "user" and not words:
            yield "empty_questions"


def _flaws_of_answer(message: Message, written: str) -> Iterator[str]:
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
