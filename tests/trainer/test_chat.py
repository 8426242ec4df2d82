"""`nodewise chat` asks a model as it was trained, and answers as transformers does."""

import json
import shutil
import sys

import pytest
from typer.testing import CliRunner

from nodewise.cli import chat
from nodewise.cli.app import app, main
from nodewise.cli.terminal_text import visible
from nodewise.core.config.loader import to_yaml
from nodewise.data.samples import Samples
from nodewise.trainer.conversation import Conversation, Prompting
from tests.support import runs, tiny
from tests.support.chat import greedy_answer, printed

TEMPLATE = tiny.TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}{{ mood }}")


def _chat(*words, **options):
    return CliRunner().invoke(app, ["chat", *map(str, words), "--max-new-tokens", "12"], **options)


def _changed(source, target, file="config.json", **keys):
    shutil.copytree(source, target)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | keys))
    return target


@pytest.mark.parametrize(
    "backend", ["megatron", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_a_run_is_asked_with_the_very_ids_that_it_trained_on(backend, values, tmp_path):
    (template := tmp_path / "own.jinja").write_text(TEMPLATE)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "why", "answer": "so"}] * 2)
    values |= {"data.chat_template": template, "data.template_args": {"mood": "calm"}}
    values |= {"data.system_prompt": "Be brief.", "data.valid": rows, "model.backend": backend}
    values |= {"train.steps": 1, "train.global_batch_size": 2}
    folder, run = runs.train(values), runs.prepare(values)
    folder.config.write_text(to_yaml(run.config))
    template.unlink()
    ids = Samples.of(run.valid_data).questions(1)[0].prompt
    assert "calm<|turn|>system\nBe brief." in tiny.tokenizer().decode(ids)

    expected = printed(greedy_answer(folder.export, ids))
    assert _chat(folder.root, "--prompt", "why").stdout == expected
    assert _chat(folder.export, input="why\n").stdout == expected
    assert _chat(folder.root, "--prompt", "why", "--system", "").stdout != expected


def test_it_streams_remembers_and_stops_whatever_the_generation_config_says(tiny_model, tmp_path):
    source = tiny_model("mistral")
    ids = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_dict=False
    )
    whole = greedy_answer(source, ids)
    stop = next(token for token in reversed(whole) if whole.index(token) > 2)
    keys = {"eos_token_id": stop, "repetition_penalty": 5.0, "suppress_tokens": whole[:1]}
    folder = _changed(source, tmp_path / "m", "generation_config.json", **keys)
    conversation, pieces = Conversation(folder, Prompting(), "cpu"), []

    assert conversation.answer("hi", pieces.append, 12, 0)
    assert visible("".join(pieces)) + "\n" == printed(whole[: whole.index(stop)])
    assert len(pieces) > 1
    assert conversation.prompt_ids("more")[: len(ids)] == ids
    conversation.forget()
    assert conversation.prompt_ids("hi") == ids
    text = Conversation(folder, Prompting(continues_text=True), "cpu")
    assert text.prompt_ids("hi") == tiny.tokenizer().encode("hi")


def test_in_a_terminal_it_remembers_until_cleared_and_joins_lines(tiny_model, monkeypatch, capsys):
    source, typed = tiny_model("llama"), iter(["a\\", "b", " ", "c", "/clear", "a\\", "b"])

    def read(_):
        if (line := next(typed, None)) is None:
            raise EOFError
        return line

    monkeypatch.setattr("builtins.input", read)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    chat.chat(str(source), source, chat.Options(None, None, 12, 0, True))

    def reply(*turns):
        roles = ("user", "assistant", "user")
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, turns, strict=False)
        ]
        keys = {"add_generation_prompt": True, "return_dict": False}
        return greedy_answer(source, tiny.tokenizer().apply_chat_template(messages, **keys))

    first = reply("a\nb")
    second = reply("a\nb", tiny.tokenizer().decode(first), "c")
    assert capsys.readouterr().out == "".join(map(printed, (first, second, first))) + "\n"


def test_no_code_of_a_models_is_run_and_no_kernel_fetched(tiny_model, tmp_path):
    source, ran = tiny_model("llama"), tmp_path / "ran"
    named = _changed(source, tmp_path / "a", attn_implementation="someone/kernel")
    (named / "custom_generate").mkdir()
    (named / "custom_generate/generate.py").write_text(f"open({str(ran)!r}, 'w')")
    assert _chat(named, "--prompt", "hi").exit_code == 0
    assert not ran.exists()
    own_code = {"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "mine.Model"}}
    quantised = {"quantization_config": {"quant_method": "mxfp4"}}
    for cause, keys in {"is never run": own_code, "is quantised": quantised}.items():
        assert cause in str(_chat(_changed(source, tmp_path / cause, **keys), input="a").exception)
    assert "there is no run" in str(_chat("nothing", "--results-dir", tmp_path).exception)


def test_an_adapter_is_refused_with_what_to_give(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "holds an adapter. Give its run" in str(_chat(tmp_path, input="a").exception)


def test_a_login_node_without_torch_is_told_so(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["nodewise", "chat", str(tiny_model("llama")), "--prompt=a"])
    monkeypatch.delitem(sys.modules, "nodewise.trainer.conversation")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "error: this command needs torch" in capsys.readouterr().err
