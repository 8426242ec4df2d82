"""Runs a chat template, to the same text on any date and with any version of transformers."""

import copy
import datetime
import functools
import re
from collections.abc import Mapping
from typing import Any, Self

import jinja2

from nodewise.core.config.plain_template import NO_TEMPLATE
from nodewise.data.rows import IMAGE, Chat, Message
from nodewise.errors import UserError

# Some templates write today's date into the prompt. Llama 3's falls back to this one.
_DATE = datetime.datetime(2024, 7, 26)
_FIXED_DATE = {"date_string": _DATE.strftime("%d %b %Y"), "strftime_now": _DATE.strftime}
# Text that no row holds, to see where a template puts a message.
PROBE = "\ue000probe\ue001"
ASKED = {"role": "user", "content": "\ue002asked\ue003"}
SAID = {"role": "assistant", "content": PROBE}


class Refused(UserError):
    """The template has raised an error."""


class Renderer:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        # `apply_chat_template` takes no function for the date, and its checks take longer than
        # the rendering does.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        if not tokenizer.chat_template:
            raise UserError(NO_TEMPLATE)
        try:
            # A tokenizer may have a second template, for chats with tools.
            sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])]
            self._plain, self._with_tools = map(_compile_jinja_template, sources)
        except (jinja2.TemplateError, ValueError) as error:
            raise UserError(f"cannot read the chat template: {error}") from None
        words = set(re.findall(r"\w+", " ".join(sources)))
        self.unused_arguments = sorted(arguments.keys() - words)
        self._variables = {
            "documents": None,
            **tokenizer.special_tokens_map,
            **_FIXED_DATE,
            **arguments,
        }
        self._takes_parts, self._probes_tools = False, list[Any]()
        if PROBE not in self.probe(ASKED, SAID):
            # Templates for models that also see images read the content as a list of parts.
            self._takes_parts = True
            self._takes_parts = PROBE in self.probe(ASKED, SAID)

    def __call__(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        """`messages` stand for the chat's own."""
        template = self._plain if chat.tools is None else self._with_tools
        given = [self._spelled(m) if self._takes_parts or len(m) > 2 else m for m in messages]
        if chat.images:
            given = [_with_image_parts(g, m) for g, m in zip(given, messages, strict=True)]
        render = functools.partial(template.render, self._variables)
        try:
            return str(render(messages=given, tools=chat.tools, add_generation_prompt=prompt))
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            row = "this row, whose images it gets as `image` parts" if chat.images else "this row"
            raise Refused(f"{chat.where}: the chat template refuses {row}: {error}") from None

    def for_tools(self) -> Self:
        """One whose probes try the template that chats with tools get."""
        if self._with_tools is self._plain:
            return self
        other = copy.copy(self)
        other._probes_tools = [probe_tool("f")]
        return other

    def probe(self, *messages: Message, prompt: bool = False, tools: Any = None) -> str:
        """Empty if the template refuses them."""
        try:
            return self(
                Chat("a probe", [], tools or self._probes_tools or None), list(messages), prompt
            )
        except Refused:
            return ""

    def _spelled(self, message: Message) -> Message:
        if "reasoning_content" in message:
            # As transformers does from some version on. Templates read either name.
            message = {"thinking": message["reasoning_content"], **message}
        if self._takes_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


def probe_tool(name: str) -> dict[str, Any]:
    """The schema of a tool that takes no arguments."""
    schema = {"type": "object", "properties": {}}
    function = {"name": name, "description": "A tool.", "parameters": schema}
    return {"type": "function", "function": function}


def _with_image_parts(spelled: Message, message: Message) -> Message:
    if IMAGE not in message["content"]:
        return spelled
    pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
    parts = [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]
    return spelled | {"content": parts}
