"""What a chat template can write, found by trying. The rest of a chat is put in its text.

Most templates pass over a field that they do not know. SmolLM2's would turn a tool call into an
empty answer, and Qwen2.5's would lose all reasoning.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from nodewise.data.preprocessing.renderer import ASKED, Renderer, probe_tool
from nodewise.data.rows import Chat, Message

_MARK = "probe_7f3a"
_SAID = {"role": "assistant", "content": "!"}
_SYSTEM = {"role": "system", "content": _MARK}
_PLAIN = {"role", "content"}
# Mistral's templates want an id of nine letters and digits.
_ID, _GOOD_ID = "12345678{}", re.compile("[A-Za-z0-9]{9}")
_TOOLS = "You can call these tools:\n<tools>\n{}\n</tools>"


def _calling(*names: str) -> Message:
    functions = ({"name": name, "arguments": {"a": 1}} for name in names)
    calls = [
        {"type": "function", "id": _ID.format(number), "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int = 0) -> Message:
    return {"role": "tool", "content": _MARK, "tool_call_id": _ID.format(number)}


def tool_exchange(calls: int) -> list[Message]:
    """A question, a turn of so many calls, their results and an answer."""
    return [ASKED, _calling(*"fg"[:calls]), *map(_result, range(calls)), _SAID]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class Dialect:
    def __init__(self, render: Renderer) -> None:
        self._render = render

    def forms(self, chat: Chat) -> Iterator[tuple[Chat, bool]]:
        """Ways to give the chat to the template. Each is for when it refuses those before.

        With each comes whether its use of tools had to take a form not the template's own.
        """
        if not chat.tools and all(
            m.keys() == _PLAIN and m["role"] != "tool" for m in chat.messages
        ):
            yield chat, False
            return
        thought = [self._with_reasoning(message) for message in chat.messages]
        if not any("tool_calls" in m or m["role"] == "tool" for m in thought):
            yield self._with_tools(chat, thought, thought)
            return
        if self._links_by_id:
            thought = _with_ids(thought, keeps=re.compile(".+"))
        for given in (thought, _with_ids(thought, keeps=_GOOD_ID)):
            messages = [m for message in given for m in self._with_calls(message)]
            yield self._with_tools(chat, messages, given)
        if messages != given:
            # Many templates want questions and answers to take turns, which a rewrite has upset.
            yield self._with_tools(chat, _in_turns([_as_text(m) for m in thought]), thought)

    def _with_tools(
        self, chat: Chat, messages: list[Message], given: list[Message]
    ) -> tuple[Chat, bool]:
        tools, (first, *rest) = chat.tools, messages
        if tools and not self._lists_tools:
            listing, tools = _TOOLS.format("\n".join(map(_json, tools))), None
            if first["role"] == "system":
                listing, messages = f"{first['content']}\n\n{listing}", rest
            if self._writes_system or not messages or messages[0]["role"] != "user":
                messages = [{"role": "system", "content": listing}, *messages]
            else:
                asked = messages[0] | {"content": f"{listing}\n\n{messages[0]['content']}"}
                messages = [asked, *messages[1:]]
        return chat._replace(messages=messages, tools=tools), messages != given

    def _with_reasoning(self, message: Message) -> Message:
        if "reasoning_content" not in message:
            return message
        rest = dict(message)
        thought, said = rest.pop("reasoning_content").strip("\n"), message["content"]
        if "tool_calls" in message and self._writes_calls and self._thinks_before_calls:
            if said and not self._render.probe(ASKED, message):
                # gpt-oss takes the text beside a call for reasoning, and refuses to have both.
                return rest | {"content": "", "reasoning_content": f"{thought}\n\n{said}"}
            return message
        if self._writes_reasoning:
            return message
        return rest | {"content": f"<think>\n{thought}\n</think>\n\n{said}"}

    def _with_calls(self, message: Message) -> Iterator[Message]:
        calls = message.get("tool_calls", ())
        if (message["role"] == "tool" and not self._writes_results) or (
            calls and not self._writes_calls
        ):
            yield _as_text(message)
        elif len(calls) > 1 and not self.writes_two_calls:
            yield message | {"tool_calls": calls[:1]}
            rest = {name: message[name] for name in ("role", "weight") if name in message}
            yield from (rest | {"content": "", "tool_calls": [call]} for call in calls[1:])
        else:
            yield message

    def _shows(self, *messages: Message, tools: list[Any] | None = None) -> bool:
        return _MARK in self._render.probe(ASKED, *messages, tools=tools)

    @cached_property
    def _writes_system(self) -> bool:
        return _MARK in self._render.probe(_SYSTEM, ASKED, _SAID)

    @cached_property
    def moves_system(self) -> bool:
        """Whether the system prompt is written in a prompt, and not once that is answered."""
        return not self._writes_system and _MARK in self._render.probe(_SYSTEM, ASKED, prompt=True)

    @cached_property
    def _writes_reasoning(self) -> bool:
        return self._shows(_SAID | {"reasoning_content": _MARK})

    @cached_property
    def _thinks_before_calls(self) -> bool:
        return self._shows(_calling("f") | {"reasoning_content": _MARK})

    @cached_property
    def _writes_calls(self) -> bool:
        return self._shows(_calling(_MARK))

    @cached_property
    def writes_two_calls(self) -> bool:
        return self._shows(_calling("first", _MARK))

    @cached_property
    def _writes_results(self) -> bool:
        return self._shows(_calling("f") if self._writes_calls else _SAID, _result(), _SAID)

    @cached_property
    def _links_by_id(self) -> bool:
        """Whether the template writes no id, but needs them to name a result after its call."""
        asked, calling, *results, said = tool_exchange(2)
        linked = self._render.probe(asked, calling, *results, said)
        swapped = self._render.probe(asked, calling, *reversed(results), said)
        return linked != swapped and _ID.format(0) not in linked

    @cached_property
    def _lists_tools(self) -> bool:
        return self._shows(_SAID, tools=[probe_tool(_MARK)])


def _as_text(message: Message) -> Message:
    before = message["content"]
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{before}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    rest = dict(message)
    written = (f"<tool_call>\n{_json(c['function'])}\n</tool_call>" for c in rest.pop("tool_calls"))
    joint = "\n" if before and not before.endswith("\n") else ""
    return rest | {"content": before + joint + "\n".join(written)}


def _in_turns(messages: list[Message]) -> list[Message]:
    """With the user's turns that follow each other joined."""
    joined = messages[:1]
    for message in messages[1:]:
        if message["role"] == joined[-1]["role"] == "user":
            joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def _with_ids(messages: list[Message], keeps: re.Pattern[str]) -> list[Message]:
    """Each call has an id that `keeps` matches. A result without one answers the next open call."""
    # Ids differ between chats, or the model would learn to write the same one always.
    seed = hashlib.blake2b(_json(messages).encode(errors="replace"))
    found, waiting = list[Message](), list[tuple[Any, str]]()
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                seed.update(b".")
                given = call.get("id")
                own = given if keeps.fullmatch(str(given or "")) else seed.hexdigest()[:9]
                calls.append(call | {"id": own})
            is_new_round = bool(found) and "tool_calls" not in found[-1]
            waiting = [] if is_new_round else waiting
            waiting += [
                (old.get("id"), new["id"])
                for old, new in zip(message["tool_calls"], calls, strict=True)
            ]
            found.append(message | {"tool_calls": calls})
        elif message["role"] == "tool" and waiting:
            named = (n for n, pair in enumerate(waiting) if pair[0] == message.get("tool_call_id"))
            found.append(message | {"tool_call_id": waiting.pop(next(named, 0))[1]})
        else:
            found.append(message)
    return found
