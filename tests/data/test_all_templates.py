"""Every template that TRL ships, judged by what transformers renders and by words planted in rows.

Nothing here knows how nodewise finds a turn.
"""

import contextlib
import json
import re

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from nodewise.data.formats.messages import chat_of, read_turns
from nodewise.data.preprocessing.chat_template import ChatTemplate
from tests.data.templates import FOLDER, NAMES, tokenizer_of

_THEIRS = re.compile(
    r"(?i)THEIRS|(?<![a-z=])(user|system|ipython|environment|developer|observation)(?![a-z])"
    r"|\[INST\]|result|tool.response|tool.output"
)
_HANDS_OVER = re.compile(r"(<\|user\|>|<\|observation\|>|<\|tool_response>)?$")


def _turn(role, content, **more):
    return {"role": role, "content": content, **more}


def _calling(*names, content="", **more):
    calls = [{"function": {"name": n, "arguments": {"key": f"OURS_{n}"}}} for n in names]
    return _turn("assistant", content, tool_calls=calls, **more)


def _q(n):
    return _turn("user", f"THEIRS_question{n}")


def _a(n, **more):
    return _turn("assistant", f"OURS_answer{n}", **more)


def _r(n):
    return _turn("tool", f"THEIRS_result{n}")


_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS = [{"name": n, "description": "THEIRS_tool", "parameters": _SCHEMA} for n in ("f", "g")]
THINKS = {"reasoning_content": "OURS_thought"}
ROWS = {
    "plain": [_q(1), _a(1), _q(2), _a(2), _q(3), _a(3)],
    "system": [_turn("system", "THEIRS_system"), _q(1), _a(1), _q(2), _a(2)],
    "context": [_q(1), _turn("assistant", "THEIRS_example", weight=0), _q(2), _a(2)],
    "reasoning": [_q(1), _a(1, reasoning_content="OURS_early"), _q(2), _a(2, **THINKS)],
    "think block": [_q(1), _turn("assistant", "<think>\nOURS_thought\n</think>\n\nOURS_answer")],
    "call": [_q(1), _calling("f"), _r(1), _a(1), _q(2), _a(2)],
    "last call": [_q(1), _calling("f")],
    "two calls": [_q(1), _calling("f", "g"), _r(1), _r(2), _a(1)],
    "two rounds": [_q(1), _calling("f", **THINKS), _r(1), _calling("g"), _r(2), _a(1)],
    "all": [_q(1), _calling("f", content="OURS_aside", **THINKS), _r(1), _a(1), _q(2), _a(2)],
    "all last": [_q(1), _calling("f", content="OURS_aside", **THINKS), _r(1), _a(1)],
}


def _own_text(source, messages, **more):
    """As transformers renders it. Empty if the template refuses the chat."""
    for form in (lambda text: text, lambda text: [{"type": "text", "text": text}]):
        given = [m | {"content": form(m["content"])} for m in messages]
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            (text,), _ = render_jinja_template(
                [given], chat_template=source, bos_token="<s>", eos_token="</s>", **more
            )
            if "THEIRS_question1" in text:
                return text
    return ""


def _header(source):
    """The last token of a generation prompt's header, with the role that may follow it."""
    prompt = _own_text(source, [_q(1)], add_generation_prompt=True)
    header = re.split(r"</?think>|<\|channel>", prompt.partition("THEIRS_question1")[2])[0]
    return re.search(r"(<[^<>]*>|\[/INST\]|\n)[^<>]*$", header.strip())[0].strip()


def _faults_of(messages, found, header, stops, hands_over):
    parts = [found.text[start:end] for start, end in found.spans]
    # GLM and Gemma 4 hand over by writing the token that opens what is not theirs.
    trained = "\0".join(_HANDS_OVER.sub("", part) if hands_over else part for part in parts)
    if theirs := _THEIRS.search(trained):
        yield f"trains {theirs[0]}"
    if any(part.lstrip().startswith(header) for part in parts):
        yield f"trains {header}"
    for word in re.findall(r"OURS_\w+", json.dumps(messages)):
        # gpt-oss takes the text beside a call for reasoning.
        warnings = {"lost_reasoning"} if word in ("OURS_early", "OURS_thought") else {"lost_text"}
        warnings |= {"lost_reasoning"} if word == "OURS_aside" else set()
        if word not in trained and (word in found.text or warnings.isdisjoint(found.flaws)):
            yield f"does not train {word}"
    for word in re.findall(r"THEIRS_(?:question|result|system)\d?", json.dumps(messages)):
        if word not in found.text and not ("system" in word and "lost_system" in found.flaws):
            yield f"loses {word}"
    if not parts[-1].endswith(tuple(stops)):
        yield f"does not learn to stop at one of {stops}"


@pytest.mark.parametrize("name", NAMES)
def test_only_the_assistant_is_trained_and_no_answer_is_lost_in_silence(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    template = ChatTemplate(tokenizer := tokenizer_of(source), {}, trains_empty_think=True)
    specials = tokenizer.get_added_vocab()
    header, rendered = _header(source), {}
    hands_over = name.startswith(("glm", "gemma4", "diffusion_gemma"))
    for kind, messages in ROWS.items():
        if kind == "system" and not _own_text(source, messages):
            continue
        tools = TOOLS if any("tool_calls" in m for m in messages) else None
        chat = chat_of(kind, read_turns(messages, "messages", {}), {"tools": tools}, set())
        rendered[kind] = found = template.render(chat)
        stops = template.stops(template.has_calls)
        assert list(_faults_of(messages, found, header, stops, hands_over)) == [], found

    plain, own = rendered["plain"], _own_text(source, ROWS["plain"])
    assert not plain.flaws
    assert [plain.text[:end].endswith(tuple(specials)) for _, end in plain.spans] == [True] * 3
    if "strftime_now" not in source:
        assert plain.text == own + "<|user|>" * own.endswith("OURS_answer3")
