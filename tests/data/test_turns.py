"""Templates and rows that end, order or mark their turns in less usual ways."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nodewise.data.samples import Samples
from nodewise.errors import UserError
from tests.data.reading import CHAT, trained_text, whole_text
from tests.data.templates import FUNCTION, NO_THOUGHT, TOOLS, real
from tests.support import corpus, tiny

ASK, RESULT = CHAT[0], {"role": "tool", "content": "RESULT"}
CALL = {"type": "function", "function": FUNCTION}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"


def _template(body, each="messages", prompt=PROMPT):
    return tiny.tokenizer(
        f"{{% for m in {each} %}}<|turn|>{{{{ m.role }}}}\n{body}{{% endfor %}}{prompt}"
    )


def _answer(content, **more):
    return {"messages": [ASK, {"role": "assistant", "content": content, **more}]}


def _part(text, **mark):
    return {"type": "text", "text": text, **mark}


def _detail(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


def test_parts_that_are_marked_are_seen_but_not_trained(tokenise):
    details = [_detail(0, 1, True), _detail(2, 4, False), _detail(5.0, 6.0, True)]
    rows = [
        *(
            _answer([_part("A "), _part("no二", **{name: value}), _part(" B")])
            for name, value in (("train", False), ("weight", 0), ("loss", 0), ("masked", True))
        ),
        _answer([_part("A ", train=True), _part("no二"), _part(" B", train=True)], train=False),
        _answer("A no二 B", train_detail=details),
        _answer("A no二 B", train_detail=details[::2]),
    ]
    folder = tokenise(rows)
    for number in range(len(rows)):
        assert trained_text(folder, tiny.tokenizer(), number) == ["A ", " B<|end|>"]
        assert "A no二 B" in whole_text(folder, tiny.tokenizer(), number)


def test_a_marked_part_is_found_after_trimming_and_reasoning(tokenise):
    tokenizer = _template("{{ m.content | trim }}<|end|>")
    parts = [_part("  no", train=False), _part(" yes ")]
    folder = tokenise([_answer(parts), _answer(parts, reasoning="no yes")], tokenizer)
    assert trained_text(folder, tokenizer) == [" yes<|end|>"]
    assert trained_text(folder, tokenizer, 1) == ["<think>\nno yes\n</think>\n\n  ", " yes<|end|>"]


@pytest.mark.parametrize("mark", [{"trainable": False}, {"masked": True}, {"weight": 1, "loss": 0}])
def test_a_marked_turn_is_not_trained(mark, tokenise):
    folder = tokenise([{"messages": [ASK, CHAT[1] | mark, *CHAT[2:]]}])
    assert trained_text(folder, tiny.tokenizer()) == ["Second 二.<|end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (_answer([_part("a", weight=0.5)]), "Use 0 or 1"),
        (_answer("abc", train_detail=[_detail(0, 9, True)]), "within its 3 characters"),
        (_answer([{"type": "reasoning", "text": "r", "train": False}, _part("a")]), "Only text"),
        (_answer([_part("<think>a</think>", train=False), _part("b")]), "cannot be found"),
    ],
)
def test_marks_that_cannot_be_followed_are_refused(row, message, tokenise):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{message}"):
        tokenise([row], real("qwen3"))


def test_a_result_within_the_turn_of_its_call_is_not_trained(tokenise):
    tokenizer = _template(
        "{% for c in m.tool_calls or [] %}({{ c.function | tojson }})"
        "{% for r in messages if r.role == 'tool' %}Says {{ r.content }};{% endfor %}{% endfor %}"
        "{{ m.content }}<|end|>",
        each="messages if m.role != 'tool'",
    )
    folder = tokenise(
        [{"messages": [ASK, CALLING | {"content": "So."}, RESULT, CHAT[1]]}], tokenizer
    )
    call = f"({json.dumps(FUNCTION)})"
    assert trained_text(folder, tokenizer) == [call, "So.<|end|>", "First.<|end|>"]
    twice = CALLING | {"tool_calls": [CALL, CALL]}
    with pytest.raises(UserError, match="result between the calls"):
        tokenise([{"messages": [ASK, twice, RESULT, RESULT, CHAT[1]]}], tokenizer)


def test_a_template_without_a_generation_prompt_trains_no_header(tokenise):
    tokenizer = _template("{{ m.content }}<|end|>", prompt="")
    trained = trained_text(tokenise([{"messages": CHAT}], tokenizer), tokenizer)
    assert trained == ["First.<|end|>", "Second 二.<|end|>"]


def test_each_answer_is_trained_with_its_own_end_token(tokenise):
    tokenizer = _template(
        "{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    )
    folder = tokenise([{"messages": CHAT}], tokenizer)
    assert trained_text(folder, tokenizer) == ["First.<|end|>", "Second 二.</s>"]
    assert tokenizer.decode(Samples(folder).summary.stop_ids) == "</s><|end|>"


def test_a_turn_is_trained_up_to_the_last_of_its_closers_and_stops_only_there(tokenise):
    tokenizer = _template(
        "{% if m.reasoning_content %}{{ m.reasoning_content }}<|end|>{% endif %}"
        "{{ m.content }}<|end|>{{ '</s>' if m.role == 'assistant' }}"
    )
    folder = tokenise([{"messages": [ASK, CHAT[1] | {"reasoning": "Hm."}, *CHAT[2:]]}], tokenizer)
    expected = ["Hm.<|end|>First.<|end|></s>", "Second 二.<|end|></s>"]
    assert trained_text(folder, tokenizer) == expected
    found = Samples(folder).summary
    assert (tokenizer.decode(found.stop_ids), found.warnings()) == ("</s>", [])


def test_a_header_is_not_taken_for_an_end_token(tokenise):
    with pytest.raises(UserError, match="ends an answer with no special token"):
        tokenise([{"messages": CHAT}], _template("{{ m.content }}\n"))


def test_a_system_prompt_that_goes_into_the_last_question_is_in_the_sample(tokenise):
    tokenizer = tiny.tokenizer(
        "{% set rules = messages | selectattr('role', 'eq', 'system') | list %}"
        "{% set turns = messages[rules | length :] %}"
        "{% for turn in turns %}<|turn|>{{ turn.role }}\n{{ turn.content }}"
        "{% if turn is sameas turns[-1] and turn.role != 'assistant' %}"
        "{% for rule in rules %} ({{ rule.content }}){% endfor %}"
        "{% endif %}<|end|>{% endfor %}" + PROMPT
    )
    rows = [{"system": "Rhyme.", "messages": turns} for turns in (CHAT[:2], CHAT)]
    folder = tokenise(rows, tokenizer)
    assert whole_text(folder, tokenizer).startswith("<|turn|>user\nOne? (Rhyme.)<|end|>")
    both = whole_text(folder, tokenizer, 1)
    assert "One?<|end|>" in both
    assert "Two? (Rhyme.)<|end|>" in both
    assert trained_text(folder, tokenizer, 1) == ["First.<|end|>", "Second 二.<|end|>"]
    (warning,) = Samples(folder).summary.warnings()
    assert warning.startswith("1 of 2 rows train their earlier answers without the system prompt")


def test_a_system_prompt_that_is_never_written_is_named(tokenise):
    tokenizer = _template("{{ m.content }}<|end|>", each="messages if m.role != 'system'")
    found = Samples(tokenise([{"system": "Rhyme.", "messages": CHAT}], tokenizer)).summary
    assert found.warnings() == [
        "1 of 1 rows have a system prompt that the chat template leaves out"
    ]


@pytest.mark.parametrize("ids", [(None, None), ("call_abcdefghijkl", "call_mnopqrstuvwx")])
def test_calls_get_the_ids_that_a_template_asks_for_and_results_keep_their_calls(ids, tokenise):
    tokenizer = _template(
        "{% for c in m.tool_calls or [] %}"
        "{{ raise_exception('nine') if (c.id or '') | length != 9 }}"
        "{{ c.function.name }}#{{ c.id }}{% endfor %}"
        "{{ m.content }}{{ '#' + m.tool_call_id if m.role == 'tool' }}<|end|>"
    )
    calls = [{"id": own, "function": {"name": n}} for n, own in zip("FG", ids, strict=True)]
    results = [
        {"role": "tool", "content": n, "tool_call_id": own}
        for n, own in zip("FG", ids, strict=True)
    ]
    turns = [ASK, CALLING | {"tool_calls": calls}, *results[:: -1 if ids[0] else 1], CHAT[1]]
    folder = tokenise([{"messages": turns}], tokenizer)
    named = re.findall(r"[FG]#[a-z0-9]{9}", whole_text(folder, tokenizer))
    assert (len(named), len({name[2:] for name in named})) == (4, 2)
    assert set(named[:2]) == set(named[2:])
    assert Samples(folder).summary.warnings() == []


def test_the_date_is_the_same_on_any_day_with_tools_or_without(tokenise):
    tokenizer = tiny.tokenizer("{{ strftime_now('%A %-d %B %Y') }}" + tiny.TEMPLATE)
    folder = tokenise([{"messages": CHAT}, {"messages": CHAT, "tools": TOOLS}], tokenizer)
    for number in (0, 1):
        assert whole_text(folder, tokenizer, number).startswith("Friday 26 July 2024<s>")


def test_template_args_reach_training_rollouts_evaluation_and_the_key(tokenise, resolve, values):
    tokenizer, off = real("qwen3"), {"data__template_args": {"enable_thinking": False}}
    sft, grpo = (
        tokenise([{"messages": CHAT[:2]}], tokenizer, train__method=method, **off)
        for method in ("sft", "grpo")
    )
    assert trained_text(sft, tokenizer) == ["First.<|im_end|>"]
    in_use = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, enable_thinking=False)
    for entry in (sft, grpo):
        assert Samples(entry).questions(1)[0].prompt == in_use["input_ids"]
    usual, other = (resolve(values["data.train"], **keys) for keys in ({}, off))
    assert usual.train_data.key != other.train_data.key
    assert usual.valid_data.entry != other.valid_data.entry


def test_template_args_that_would_do_nothing_are_named(tokenise):
    found = Samples(tokenise([{"messages": CHAT}], data__template_args={"think": False})).summary
    assert found.warnings() == [
        "data.template_args has think, which the chat template does not read"
    ]
    for arguments, message in (({"tools": []}, "follows from"), ({"a": "false"}, "takes for true")):
        with pytest.raises(UserError, match=message):
            tokenise([{"messages": CHAT}], data__template_args=arguments)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
def test_an_empty_think_block_may_be_left_untrained(name, tokenise):
    thought, tokenizer = "<think>\nHm.\n</think>\n\nSo.", real(name)
    rows = [_answer(NO_THOUGHT + "So."), _answer(thought)]
    folder = tokenise(rows, tokenizer, data__train_empty_think=False)
    assert trained_text(folder, tokenizer) == ["So.<|im_end|>"]
    assert NO_THOUGHT in whole_text(folder, tokenizer)
    assert trained_text(folder, tokenizer, 1) == [thought + "<|im_end|>"]


def test_a_started_answer_ends_the_prompt_and_is_no_reference(tokenise):
    def said(content, **more):
        return [ASK, {"role": "assistant", "content": content, **more}]

    rows = [
        {"prompt": said("Well, "), "answer": "4"},
        {"messages": said("Well, ", prefix=True), "answer": "4"},
        {"messages": said("<think>")},
        {"messages": said("It is 4."), "answer": "4"},
        {"messages": said("4")},
    ]
    samples, tokenizer = Samples(tokenise(rows, train__method="grpo")), tiny.tokenizer()
    found = [
        (tokenizer.decode(q.prompt).partition("assistant\n")[2], q.columns["ground_truth"])
        for q in samples.questions(9)
    ]
    assert found == [("Well, ", "4"), ("Well, ", "4"), ("<think>", None), ("", "4"), ("", "4")]
    assert (samples.summary.prefills, samples.summary.dropped_answers) == (3, 1)
    opened = real("deepseek_r1_distill")
    folder = tokenise([{"messages": said("<think>\nFirst")}], opened, train__method="grpo")
    assert whole_text(folder, opened).endswith("\uff5c><think>\nFirst")


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_text(tokenise, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "labelled")
    file = tmp_path / "labelled" / "tokenizer_config.json"
    settings = json.loads(file.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    settings.pop("backend", None)
    file.write_text(json.dumps(settings))
    folder = tokenise([_answer("Two words.\n二")], model__tokenizer="labelled")
    assert trained_text(folder, tiny.tokenizer()) == ["Two words.\n二<|end|>"]
    assert Samples(folder).summary.warnings() == []


def test_characters_that_a_tokenizer_drops_are_counted_and_lost_spaces_are_refused(tokenise):
    backend = Tokenizer(models.BPE({character: n for n, character in enumerate("abĠ")}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    rows, keys = [{"text": text} for text in ("a b", "a二", "a\nb")], {"train__method": "pretrain"}

    def tokenizer():
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")

    (warning,) = Samples(tokenise(rows, tokenizer(), **keys)).summary.warnings()
    assert warning.startswith("2 of 3 rows have characters that the tokenizer drops")
    assert warning.endswith(r"'\n', '二'")
    backend.normalizer = normalizers.Replace(" ", "")
    with pytest.raises(UserError, match="drops the spaces"):
        tokenise(rows, tokenizer(), **keys)


def test_a_calls_closer_is_a_stop_only_on_the_side_that_has_a_call(resolve, tmp_path):
    tokenizer = _template(
        "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
        "{{ '</s>' if m.tool_calls else '<|end|>' }}",
        prompt="{{ tools | tojson if tools }}" + PROMPT,
    )
    tokenizer.eos_token = "<|turn|>"
    tokenizer.save_pretrained(tmp_path / "given")
    rows = [{"messages": [ASK | {"content": "Call."}, CALLING], "tools": TOOLS}, _answer("a")]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    run = resolve(path, data__valid=None, model__tokenizer=tmp_path / "given")
    sides = [corpus.samples_of(data) for data in (run.train_data, run.valid_data)]
    found = {
        "Call." in tokenizer.decode(side[0].inputs): tokenizer.decode(side.summary.stop_ids)
        for side in sides
    }
    assert found == {True: "<|end|></s><|turn|>", False: "<|end|><|turn|>"}
