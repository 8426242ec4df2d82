"""Users' files of every kind become text by the same rules."""

import json

import pytest

from nodewise.analysis.config_review import review
from nodewise.core.config import loader, yaml_text
from nodewise.core.text_files import decode_chunks
from nodewise.data.sources.dataset_info import read_index
from nodewise.engines.importer.import_script import import_script
from nodewise.errors import UserError
from nodewise.models.hf_config import read_architecture
from nodewise.models.resolve import resolve_model, resolve_tokenizer
from nodewise.workflow.plan.lm_eval_files import freeze_tasks

SAVED = [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))]
LINE_ENDS = ["\n", "\r\n", "\r"]
SWIFT = "swift sft --model m --dataset d \\\n"


def _in_chunks(content, size):
    chunks = (content[at : at + size] for at in range(0, len(content), size))
    return "".join(decode_chunks(chunks, "a.txt"))


@pytest.mark.parametrize("line_end", LINE_ENDS)
@pytest.mark.parametrize(("mark", "encoding"), SAVED)
def test_neither_the_text_nor_a_faults_line_depends_on_the_chunks(mark, encoding, line_end):
    # In UTF-16, 上 has the byte of a newline.
    text = "上 é\n\n😀\n"
    content = (mark + text.replace("\n", line_end)).encode(encoding)
    damaged = content + "\udc00 x\ny\n".encode(encoding, "surrogatepass")
    for size in range(1, len(damaged) + 1):
        assert _in_chunks(content, size) == text
        with pytest.raises(UserError, match=rf"a\.txt:4: not {encoding[:6].upper()} text"):
            _in_chunks(damaged, size)


def _imported_prompt(path):
    return import_script(path, review, engine="mcore").values["data.system_prompt"]


def _template(path):
    (path.parent / "tokenizer.json").write_text("{}")
    (path.parent / "config.json").write_text(json.dumps(SHAPE))
    values = {"model.path": str(path.parent), "model.init": "random", "data.train": "rows.jsonl"}
    config = loader.from_values(
        values | {"data.chat_template": str(path), "cache_dir": str(path.parent / "cache")}
    )
    return resolve_tokenizer(config, resolve_model(config)).chat_template


SHAPE = {
    **{"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8},
}
# Each has its first character beyond ASCII on line 2.
KINDS = {
    "config.yaml": ("a: |\n  你好\n", lambda path: yaml_text.read(path)[0], {"a": "你好\n"}),
    "dataset_info.json": ('{\n"你好": {}}', read_index, {"你好": {}}),
    "job.sh": (f"{SWIFT} --system 你好\n", _imported_prompt, "你好"),
    "chat.jinja": ("{{ a }}\n你好\n", _template, "{{ a }}\n你好\n"),
    "task.yaml": (
        "task: t\ndescription: 你好\n",
        lambda path: freeze_tasks([str(path)], path.parent).files,
        {"task.yaml": "task: t\ndescription: 你好\n"},
    ),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_file_is_read_however_it_is_saved(name, tmp_path):
    text, read, expected = KINDS[name]
    for mark, encoding in SAVED:
        for line_end in LINE_ENDS:
            (tmp_path / name).write_text(mark + text, encoding, newline=line_end)
            assert read(tmp_path / name) == expected, (encoding, line_end)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_file_is_refused_in_another_encoding(name, tmp_path):
    text, read, _ = KINDS[name]
    (tmp_path / name).write_text(text, "gbk")
    with pytest.raises(UserError, match=f"{name}:2: not UTF-8 text.*iconv"):
        read(tmp_path / name)
    (tmp_path / name).write_text(text.replace("你好", "hi"), "utf-16-le")
    with pytest.raises(UserError, match=f"{name}:1: holds a zero byte"):
        read(tmp_path / name)


def test_a_models_config_is_refused_in_utf16_which_transformers_could_not_load(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(SHAPE), "utf-16")
    with pytest.raises(UserError, match=r"config\.json: not UTF-8 text"):
        read_architecture(path)


def test_a_script_whose_line_ends_were_converted_twice_keeps_its_continued_lines(tmp_path):
    (path := tmp_path / "job.sh").write_text(f"{SWIFT} --system hi\n".replace("\n", "\r\r\n"))
    assert _imported_prompt(path) == "hi"


def test_a_file_that_holds_a_scripts_system_prompt_loses_its_mark(tmp_path):
    (tmp_path / "prompt.txt").write_text("Think.", "utf-8-sig")
    (path := tmp_path / "job.sh").write_text(f"{SWIFT} --system {tmp_path}/prompt.txt\n")
    assert _imported_prompt(path) == "Think."
