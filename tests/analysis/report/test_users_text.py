"""Swept values and trainers' errors are users' text, and must stay text."""

import csv
import html
import re
import shutil

from nodewise.analysis.report.page import write_report
from nodewise.analysis.study_records import Study, Trial, write_results
from nodewise.core.storage.run_folder import RunFolder
from tests.support import browser, made_runs

PROMPT = "data.system_prompt"


def _swept(tmp_path, texts):
    """Each text is a swept value and a trial's note."""
    folder = RunFolder(tmp_path / "<i>run")
    run = made_runs.made_run(made_runs.config(tmp_path), {"data": 0.1, "compute": 1.0})
    trials = [
        Trial(
            number=number,
            point={PROMPT: text, "grpo.kl_coef": -1e-5},
            state="COMPLETE",
            values={"reward/mean": -0.5 - number},
            memory_gb=1,
            reason=text,
        )
        for number, text in enumerate(texts)
    ]
    for trial in trials:
        shutil.copytree(run.root, trial.run_folder(folder.sweep).root)
        trial.save(folder.sweep)
    write_results(folder.sweep, Study(id="a", identity="b", objectives=["reward/mean"]), trials)
    return folder


def test_markup_is_drawn_as_it_was_typed(tmp_path):
    texts = [
        "'></div></script><script>document.title = 'changed'</script><img src=x>",
        '<a href="x">link</a><br><b>bold</b>',
        'say "it\'s" &lt; {{ 7 * 7 }} %{x} 你好',
    ]
    folder = _swept(tmp_path, texts)
    assert write_report(folder) is None
    page = browser.drawn(folder.report)
    assert "<title>&lt;i&gt;run · nodewise</title>" in page
    # What a chart was given is in attributes; what the browser made of it is outside them.
    shown = re.sub(r"""(<\w+)(?:"[^"]*"|[^">])*>""", r"\1>", page)
    assert not re.search(r"<(img|a|b|i|br|tspan)\b", shown)
    ticks = {html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", shown)}
    cells = {html.unescape(text) for text in re.findall(r"<td>([^<]*)</td>", shown)}
    assert set(texts) <= ticks & cells


def test_formulas_become_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1", "\r=A1", "\uff1dA1", "- a list"]
    others = ["-0.5", "+3", "-1e-5", "a=b", 'a,"b"\n=c', "a\r=b", "你好"]
    folder = _swept(tmp_path, formulas + others)
    with folder.sweep.trials_csv.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    expected = [f"'{text}" for text in formulas] + others
    assert [row[PROMPT] for row in rows] == [row["reason"] for row in rows] == expected
    assert (rows[0]["value"], rows[0]["grpo.kl_coef"]) == ("-0.5", "-1e-05")
    assert f"{PROMPT.partition('.')[2]}: =1+1\n" in folder.sweep.best.read_text()
