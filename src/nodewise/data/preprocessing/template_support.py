"""What a chat template can write, found by trying. The rest of a chat is put in its text.

Most templates pass over a field that they do not know. SmolLM2's would turn a tool call into an
empty answer, and Qwen2.5's would lose all reasoning.
"""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from nodewise.data.rows import Chat, Message
from nodewise.errors import UserError

_MARK = "probe_7f3a"
_ASKED = {"role": "user", "content": "?"}
_SAID = {"role": "assistant", "content": "!"}
_PLAIN = {"role", "content"}
# Mistral's templates want an id of nine characters.
_ID = "123456789"
_TOOLS = "You can call these tools:\n<tools>\n{}\n</tools>"


def _calling(*names: str) -> Message:
    functions = ({"name": name, "arguments": {"a": 1}} for name in names)
    calls = [{"type": "function", "id": _ID, "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class Dialect:
    def __init__(self, render: Callable[[Chat], str]) -> None:
        self._render = render

    def fitted(self, chat: Chat) -> tuple[Chat, bool]:
        """The chat, and whether its use of tools had to take a form not the template's own."""
        if not chat.tools and all(
            m.keys() == _PLAIN and m["role"] != "tool" for m in chat.messages
        ):
            return chat, False
        thought = [self._with_reasoning(message) for message in chat.messages]
        messages, tools = [m for given in thought for m in self._with_calls(given)], chat.tools
        if tools and not self._lists_tools:
            listing, tools = _TOOLS.format("\n".join(map(_json, tools))), None
            if messages[0]["role"] == "system":
                listing = f"{messages.pop(0)['content']}\n\n{listing}"
            messages.insert(0, {"role": "system", "content": listing})
        return chat._replace(messages=messages, tools=tools), messages != thought

    def _with_reasoning(self, message: Message) -> Message:
        if "reasoning_content" not in message or self._writes_reasoning:
            return message
        rest = dict(message)
        thought = rest.pop("reasoning_content").strip("\n")
        return rest | {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}

    def _with_calls(self, message: Message) -> Iterator[Message]:
        calls = message.get("tool_calls", ())
        if message["role"] == "tool" and not self._writes_results:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            yield {"role": "user", "content": result}
        elif calls and not self._writes_calls:
            written = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls)
            rest = {name: value for name, value in message.items() if name != "tool_calls"}
            before = message["content"]
            joint = "\n" if before and not before.endswith("\n") else ""
            yield rest | {"content": before + joint + "\n".join(written)}
        elif len(calls) > 1 and not self._writes_two_calls:
            yield message | {"tool_calls": calls[:1]}
            rest = {name: message[name] for name in ("role", "weight") if name in message}
            yield from (rest | {"content": "", "tool_calls": [call]} for call in calls[1:])
        else:
            yield message

    def _shows(self, *messages: Message, tools: list[Any] | None = None) -> bool:
        try:
            return _MARK in self._render(Chat("a probe", [_ASKED, *messages], tools))
        except UserError:
            return False

    @cached_property
    def _writes_reasoning(self) -> bool:
        return self._shows(_SAID | {"reasoning_content": _MARK})

    @cached_property
    def _writes_calls(self) -> bool:
        return self._shows(_calling(_MARK))

    @cached_property
    def _writes_two_calls(self) -> bool:
        return self._shows(_calling("first", _MARK))

    @cached_property
    def _writes_results(self) -> bool:
        result = {"role": "tool", "content": _MARK, "tool_call_id": _ID}
        return self._shows(_calling("f") if self._writes_calls else _SAID, result, _SAID)

    @cached_property
    def _lists_tools(self) -> bool:
        schema = {"type": "object", "properties": {}}
        function = {"name": _MARK, "description": "A tool.", "parameters": schema}
        return self._shows(_SAID, tools=[{"type": "function", "function": function}])
