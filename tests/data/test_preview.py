import pytest

from nodewise.cli.preview import show_preview
from nodewise.errors import UserError
from tests.support import runs, tiny


@pytest.fixture
def preview(values, tmp_path, capsys):
    def preview(rows, *sets):
        path = tiny.write_rows(tmp_path / "r.jsonl", rows)
        config = runs.write_config(
            tmp_path / "c.yaml", values | {"data.train": path, "data.valid": None}
        )
        show_preview([config], sets, 3)
        return capsys.readouterr().out.replace(f"{tmp_path}/", "")

    return preview


def test_trained_tokens_are_marked_and_what_is_cut_or_dropped_is_said(preview):
    pairs = [("Q\x1b[2J", "A"), ("Q", "B" * 99), ("Q" * 99, "C"), ("unseen", "D")]
    shown = preview([{"question": q, "answer": a} for q, a in pairs], "data.max_length=30")
    assert shown.split("\n\n")[2:] == [
        "-- r.jsonl:1: 28 tokens, 2 trained\n"
        "<s><|turn|>user\nQ\\x1b[2J<|end|>\n<|turn|>assistant\n⟦A<|end|>⟧",
        "-- r.jsonl:2: 30 tokens, 9 trained, cut at data.max_length\n"
        "<s><|turn|>user\nQ<|end|>\n<|turn|>assistant\n⟦BBBBBBBBB⟧",
        "-- r.jsonl:3: dropped",
        "Warning: 1 of 3 rows were cut to data.max_length = 30.",
        "Warning: 1 of 3 rows were dropped, with no answer token left to learn.\n",
    ]


def test_prompts_and_documents(preview):
    rows = [{"question": "Q", "answer": 4, "text": "T"}]
    assert "reference '4'\n<s><|turn|>user\nQ<|end|>\n<|turn|>assistant\n" in preview(
        rows, "train.method=grpo"
    )
    assert "3 tokens\n⟦<s>T</s>⟧" in preview(rows, "train.method=pretrain")
    with pytest.raises(UserError, match="tokenises in its own way"):
        preview(rows, "train.engine=swift")
