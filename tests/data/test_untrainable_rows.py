"""Rows that fit a format, but would be trained wrongly in it."""

import importlib.metadata
import re

import pytest

from nodewise.core.specs.run import RewardSpec
from nodewise.data.preprocessing.templated_rows import refuse_templated
from nodewise.data.rewards.resolve import check_references
from nodewise.data.rows import Chat
from nodewise.errors import UserError
from tests.data.reading import trained_text
from tests.support import tiny
from tests.support.rows import read_rows

ASKED = {"role": "user", "content": "Capital of Peru?"}
GOOD, BAD = ({"role": "assistant", "content": city} for city in ("Lima", "Quito"))
VERLS = {"prompt": [ASKED], "reward_model": {"ground_truth": "Lima"}}
TOOLS = {"tools_kwargs": {"atlas": {"create_kwargs": {"page": 3}}}}


@pytest.fixture
def read(tmp_path):
    return lambda row, method, columns=None: list(
        read_rows([tiny.write_rows(tmp_path / "rows.jsonl", [row])], method, columns)
    )


@pytest.mark.parametrize(
    ("row", "method", "cause"),
    [
        ({"messages": [ASKED, BAD], "label": False}, "sft", "a bad one"),
        ({"prompt": "Peru?", "completion": "Quito", "Label": "FALSE"}, "sft", "a bad one"),
        ({"prompt": "Peru?", "completion": "Quito", "label": False}, "grpo", "a bad one"),
        ({"instruction": "Peru?", "output": "Quito", "kto_tag": 0}, "sft", "a bad one"),
        ({"messages": [ASKED, GOOD, ASKED], "chosen": GOOD, "rejected": BAD}, "sft", "pair"),
        ({"messages": [ASKED, BAD], "chosen": "Lima", "rejected": "Quito"}, "sft", "pair"),
        ({"question": "Who?", "answer": "Bob", "chosen": "[]", "rejected": "Bob"}, "sft", "pair"),
        ({"question": "Who?", "answer": "[]", "chosen": "Bob", "rejected": "[]"}, "sft", "pair"),
        (VERLS | {"extra_info": TOOLS | {"need_tools_kwargs": True}}, "grpo", "sets up tools"),
        (VERLS | {"extra_info": str(TOOLS)}, "grpo", "sets up tools"),
        (VERLS | {"extra_info": {"interaction_kwargs": {"name": "tutor"}}}, "grpo", "a dialogue"),
        (VERLS | {"agent_name": "tool_agent"}, "grpo", "grpo.tools has none"),
    ],
)
def test_preferences_and_tool_rollouts_are_refused_and_the_hint_works(row, method, cause, read):
    with pytest.raises(UserError, match=rf"rows.jsonl:1: .*{cause}") as refused:
        read(row, method)
    assert read(row, method, {re.search(r"\{(\w+): null", str(refused.value))[1]: None})


@pytest.mark.parametrize(
    ("row", "method"),
    [
        ({"messages": [ASKED, GOOD], "label": True}, "sft"),
        ({"question": "Peru?", "answer": "Lima", "label": 0}, "sft"),
        ({"messages": [ASKED, GOOD], "label": 0}, "sft"),
        ({"question": "Is Quito in Peru?", "answer": "No", "label": False}, "sft"),
        ({"messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "sft"),
        ({"messages": [ASKED, GOOD], "chosen": None, "rejected": None}, "sft"),
        ({"question": "Peru?", "answer": "Lima", "chosen": [], "rejected": []}, "sft"),
        ({"question": "Peru?", "answer": "Lima", "chosen": "[]", "rejected": "[]"}, "sft"),
        ({"prompt": "Peru?", "chosen": "Lima", "rejected": "Quito"}, "grpo"),
        ({"prompt": "Is Quito in Peru?", "label": False}, "grpo"),
        (VERLS | {"extra_info": TOOLS | {"need_tools_kwargs": False}}, "grpo"),
        (VERLS | {"agent_name": "single_turn_agent"}, "grpo"),
    ],
)
def test_rows_that_only_look_like_them_are_taken(row, method, read):
    assert read(row, method)


def test_the_check_of_references_takes_lists_and_does_not_stop_a_stored_run(tmp_path):
    def check(row, name="match"):
        rows = read_rows([tiny.write_rows(tmp_path / "rows.jsonl", [row])], "grpo")
        check_references([RewardSpec(name=name, weight=1)], rows)

    check(VERLS | {"agent_name": "tool_agent"})
    check({"question": "Peru?", "answer": ["Lima", "Ciudad de los Reyes"]})
    with pytest.raises(UserError, match=r"a list of texts .* The row has \[3, 4\]"):
        check({"question": "Where?", "answer": [3, 4]})
    with pytest.raises(UserError, match="needs a number"):
        check({"question": "Peru?", "answer": ["Lima"]}, "gsm8k")


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_templated_prompt_is_refused(method, tokenise):
    prompt = tiny.tokenizer().apply_chat_template([ASKED], tokenize=False)
    with pytest.raises(UserError, match=r"rows.jsonl:1: .* chat template already.*<\|turn\|>user"):
        tokenise([{"prompt": prompt, "completion": "Lima"}], train__method=method)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "llama3", "gemma", "mistral", "phi3", "cohere", "deepseekv3", "inkling"]
)
def test_a_real_templates_text_is_not_put_through_it_again(name):
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    tokenizer = tiny.tokenizer(path.read_text())
    nested = [ASKED | {"content": tokenizer.apply_chat_template([ASKED], tokenize=False)}]
    with pytest.raises(UserError, match="chat template already"):
        refuse_templated(Chat("", nested), tokenizer.apply_chat_template(nested, tokenize=False))


def test_another_models_template_is_refused_too(tokenise):
    with pytest.raises(UserError, match="chat template already"):
        tokenise([{"prompt": "<s>[INST] Peru? [/INST]", "completion": "Lima"}])


@pytest.mark.parametrize(
    "text", ["What does <|im_start|>user mean?", "<user>Ann</user> is XML", "<s>user</s> is HTML"]
)
def test_a_question_about_markers_is_no_templated_text(text, tokenise):
    assert tokenise([{"question": text, "answer": "Yes."}])


def test_a_question_in_brackets_may_follow_an_empty_system_turn(tokenise):
    turns = [{"role": "system", "content": ""}, ASKED | {"content": "[1,2] sum?"}, GOOD]
    assert trained_text(tokenise([{"messages": turns}]), tiny.tokenizer()) == ["Lima<|end|>"]


def test_a_template_that_adds_no_header_may_have_such_rows():
    text = "<|turn|>user\nPeru?<|end|>\n<|turn|>assistant\n"
    refuse_templated(Chat("a row", [ASKED | {"content": text}]), f"<s>{text}")


def test_an_answer_that_brings_its_end_token_has_one_trained(tokenise):
    folder = tokenise([{"question": "Peru?", "answer": "Lima<|end|>\n"}])
    assert trained_text(folder, tiny.tokenizer()) == ["Lima<|end|>"]
