"""The real chat templates, as TRL ships them, on a tokenizer of one token a byte."""

import datetime
import json

import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from nodewise.data.indexed_dataset import IndexedReader
from nodewise.data.samples import Samples
from nodewise.errors import UserError
from nodewise.trainer.export.assets import write_assets
from nodewise.workflow.plan.checks import check_inputs
from tests.data.reading import CHAT, trained_text, whole_text
from tests.data.templates import FUNCTION, NO_THOUGHT, R1, REAL, SCHEMA, TOOLS, real
from tests.support import runs, tiny
from tests.support.needs import shared

FOUR = list(REAL)[:4]
DATE = {"date_string": "26 Jul 2024"}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def _calling(*functions, content=""):
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


TOOL_CHAT = [CHAT[0], _calling(FUNCTION), {"role": "tool", "content": "RESULT"}, CHAT[1]]


def _ids(folder):
    return IndexedReader(folder / "tokens")[0].tolist()


@pytest.mark.parametrize("name", REAL)
def test_the_whole_chat_has_one_bos_and_trains_the_answers_with_their_end_tokens(name, tokenise):
    tokenizer, (_, starts, end) = real(name), REAL[name]
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    folder = tokenise([{"messages": CHAT}], tokenizer)
    assert _ids(folder) == tokenizer.apply_chat_template(CHAT, **DATE)["input_ids"]
    assert _ids(folder).count(tokenizer.bos_token_id) == starts
    first, second = {"qwen3": ("", NO_THOUGHT), "mistral": (" ", " ")}.get(name, ("", ""))
    assert trained_text(folder, tokenizer) == [f"{first}First.{end}", f"{second}Second 二.{end}"]
    samples = Samples(folder)
    assert samples[0].targets[-1] == samples.summary.stop_ids[0] == tokenizer.vocab[end]
    assert samples.summary.warnings() == []


@pytest.mark.parametrize("name", FOUR)
def test_training_rollout_and_evaluation_have_one_prompt_on_any_date(name, tokenise, monkeypatch):
    tokenizer = real(name)
    today = _ids(tokenise([{"messages": CHAT}], tokenizer))

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 1)

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert ("2099" in tokenizer.apply_chat_template(CHAT, tokenize=False)) == (name == "llama3_2")
    asked, rolled_out = (
        Samples(tokenise([{"messages": CHAT}], tokenizer, train__method=method)).questions(1)[0]
        for method in ("sft", "grpo")
    )
    in_use = tokenizer.apply_chat_template(CHAT[:3], add_generation_prompt=True, **DATE)
    assert rolled_out.prompt == in_use["input_ids"]
    assert rolled_out.prompt.count(tokenizer.bos_token_id) == REAL[name][1]
    assert asked.prompt == today[: len(asked.prompt)]
    # R1 opens a think block in a prompt, and writes none in a chat.
    opened = tokenizer.encode("<think>\n" * (name == R1), add_special_tokens=False)
    assert asked.prompt + opened == rolled_out.prompt
    assert asked.columns["ground_truth"].endswith("Second 二.")


@pytest.mark.parametrize(
    ("name", "call"),
    [("qwen2_5", CALL), ("qwen3", CALL), ("llama3_2", '{"name": "add", "parameters": {"a": 1}}')],
)
def test_tool_turns_in_any_spelling_give_the_templates_own_ids(name, call, tokenise):
    turns = zip(
        ("human", "function_call", "observation", "gpt"),
        ("One?", json.dumps(FUNCTION), "RESULT", "First."),
        strict=True,
    )
    openais = _calling({"name": "add", "arguments": '{"a": 1}'}, content=None)
    older = {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}}
    parts = {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(FUNCTION)}]}
    rows = [
        {"messages": TOOL_CHAT, "tools": TOOLS},
        {
            "conversations": [{"from": r, "value": v} for r, v in turns],
            "tools": json.dumps([SCHEMA]),
        },
        *(
            {"messages": [CHAT[0], turn, *TOOL_CHAT[2:]], "tools": TOOLS}
            for turn in (openais, parts)
        ),
        {"messages": [CHAT[0], older, *TOOL_CHAT[2:]], "functions": [SCHEMA]},
    ]
    tokenizer, end = real(name), REAL[name][2]
    folder = tokenise(rows, tokenizer, data__max_length=2000)
    expected = tokenizer.apply_chat_template(TOOL_CHAT, tools=TOOLS, **DATE)["input_ids"]
    assert [IndexedReader(folder / "tokens")[n].tolist() for n in range(5)] == [expected] * 5
    answer = NO_THOUGHT * (name == "qwen3") + "First."
    assert trained_text(folder, tokenizer) == [call + end, answer + end]
    assert Samples(folder).summary.warnings() == []


@pytest.mark.parametrize("name", [R1, "smollm2", "mistral"])
def test_tools_that_a_template_would_lose_are_written_as_text_and_counted(name, tokenise):
    tokenizer, end = real(name), REAL[name][2]
    folder = tokenise([{"messages": TOOL_CHAT, "tools": TOOLS}], tokenizer, data__max_length=999)
    trained = [text.lstrip() for text in trained_text(folder, tokenizer)]
    assert trained == [CALL + end, "First." + end]
    assert all(part in whole_text(folder, tokenizer) for part in ("RESULT", "Adds."))
    (warning,) = Samples(folder).summary.warnings()
    assert warning.startswith("1 of 1 rows use tools in a way that the chat template cannot write")


def test_llamas_one_call_a_turn_loses_no_call_and_text_beside_one_is_counted(tokenise):
    turn, tokenizer = (
        _calling(FUNCTION, {"name": "sub", "arguments": {}}, content="So."),
        real("llama3_2"),
    )
    folder = tokenise([{"messages": [CHAT[0], turn]}], tokenizer)
    assert [json.loads(text[:-10])["name"] for text in trained_text(folder, tokenizer)] == [
        "add",
        "sub",
    ]
    found = Samples(folder).summary
    assert (found.rewritten_tools, found.lost_text) == (1, 1)


@pytest.mark.parametrize("name", FOUR)
def test_reasoning_is_trained_or_its_loss_is_counted(name, tokenise):
    thought = "<think>\nWhy.\n</think>\n\nSo."
    parts = [{"type": "reasoning", "value": "Why."}, {"type": "text", "text": "So."}]
    spellings = [{"content": thought}, {"content": parts}, {"content": "So.", "reasoning": "Why."}]
    rows = [{"messages": [CHAT[0], {"role": "assistant"} | turn]} for turn in spellings]
    rows.append({"messages": rows[0]["messages"] + CHAT[2:]})
    tokenizer = real(name)
    folder = tokenise(rows, tokenizer)
    trained = [trained_text(folder, tokenizer, n)[0].removesuffix(REAL[name][2]) for n in range(4)]
    expected = {R1: ["\n\nSo."] * 4, "qwen3": [thought] * 3 + ["So."]}.get(name, [thought] * 4)
    assert trained == expected
    assert Samples(folder).summary.lost_reasoning == 4 - expected.count(thought)


@pytest.mark.parametrize("name", [*FOUR, "smollm2"])
def test_every_call_of_the_public_tool_sets_is_trained_and_no_result_is(name, tokenise):
    glaive = json.loads(shared("sharegpt/glaive_toolcall_en_demo.json").read_text())[:6]
    lines = shared("messages/reason_tool_use_demo_50.jsonl").read_text().splitlines()
    rows, tokenizer = glaive + list(map(json.loads, lines[:6])), real(name)
    folder = tokenise(rows, tokenizer, data__max_length=10**5)
    for number, row in enumerate(rows):
        said = [(turn["from"], turn["value"]) for turn in row.get("conversations", ())]
        for turn in row.get("messages", ()):
            own = turn["role"] == "assistant"
            said += [(p["type"] if own else turn["role"], p["value"]) for p in turn["content"]]
        trained = "".join(trained_text(folder, tokenizer, number))
        calls = [json.loads(text) for kind, text in said if kind.endswith("_call")]
        assert trained.count('{"name": "') >= len(calls)
        for kind, text in said:
            if kind.endswith("_call"):
                assert json.dumps(json.loads(text)["arguments"], ensure_ascii=False) in trained
            elif kind != "reasoning":
                answer = text.rpartition("</think>")[2].strip()
                assert (answer in trained) == (kind in ("gpt", "text"))


def test_answers_that_are_context_are_not_trained(tokenise):
    weighed = [turn | {"weight": int(n == 3)} for n, turn in enumerate(CHAT)]
    folder = tokenise([{"messages": weighed}, {"prompt": CHAT[:3], "completion": CHAT[3:]}])
    for row in (0, 1):
        assert trained_text(folder, tiny.tokenizer(), row) == ["Second 二.<|end|>"]
        assert "First." in whole_text(folder, tiny.tokenizer(), row)


def test_a_base_model_is_offered_a_plain_template_that_its_export_keeps(values, resolve, tmp_path):
    tiny.tokenizer(template=None).save_pretrained(tmp_path / "base")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"system": "S", "messages": CHAT}])
    with pytest.raises(UserError, match=r"no chat template\. Set data\.chat_template to `plain`"):
        check_inputs(resolve(rows, model__tokenizer="base"))
    keys = {"model.tokenizer": "base", "data.train": rows, "data.chat_template": "plain"}
    run = runs.prepare(values | keys)
    assert run.config.model_dump(mode="json")["data"]["chat_template"] == "plain"
    write_assets(run, tmp_path)
    tokenizer, entry = AutoTokenizer.from_pretrained(tmp_path), run.train_data.entry
    text = "<s>System:\nS\n\nUser:\nOne?\n\nAssistant:\nFirst.</s>\n\nUser:\nTwo?\n\nAssistant:\n"
    assert whole_text(entry, tokenizer) == text + "Second 二.</s>\n\n"
    assert trained_text(entry, tokenizer) == ["First.</s>", "Second 二.</s>"]
    chat = [{"role": "system", "content": "S"}, *CHAT[:3]]
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == text


@pytest.mark.parametrize("name", FOUR)
def test_an_export_stops_at_the_end_token_that_was_trained(name, values, tmp_path):
    real(name).save_pretrained(tmp_path / "given")
    (export := tmp_path / "export").mkdir()
    write_assets(runs.prepare(values | {"model.tokenizer": tmp_path / "given"}), export)
    stops = json.loads((export / "generation_config.json").read_text())["eos_token_id"]
    assert real(name).vocab[REAL[name][2]] in stops
