"""Validation prompts with the base model's answer beside the trained model's."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from nodewise.analysis.report.section import Section
from nodewise.analysis.report.stored_run import StoredRun
from nodewise.analysis.value_text import value_text
from nodewise.core.storage.files import read_lines

Row = dict[str, Any]

_OF_EACH_OUTCOME = 3
_LONGEST = 700
# By whether the answer was right before training, and after.
_GRADED = {
    (False, True): "became right",
    (True, False): "became wrong",
    (False, False): "stayed wrong",
    (True, True): "stayed right",
}
_REWARDED = {1: "gained reward", -1: "lost reward", 0: "got the same reward"}
_UNGRADED = {False: "changed", True: "stayed the same"}
_FAILED = "could not be scored"
_OUTCOMES = (*_GRADED.values(), *_REWARDED.values(), *_UNGRADED.values(), _FAILED)


def answers_section(run: StoredRun) -> Section | None:
    """None if no answers were generated. Losses get as many rows as wins, however few they are."""
    if not (pairs := list(_pairs(run))):
        return None
    groups: dict[str, list[tuple[Row, Row]]] = {outcome: [] for outcome in _OUTCOMES}
    for pair in pairs:
        groups[_outcome(*pair)].append(pair)
    # That none became right, or none wrong, is worth saying.
    is_graded = any(groups[outcome] for outcome in _GRADED.values())
    always = list(_GRADED.values())[:2] * is_graded
    *most, last = (
        f"{len(x):,} {outcome}" for outcome, x in groups.items() if x or outcome in always
    )
    counts = f"{', '.join(most)} and {last}" if most else last
    notes = [
        f"Shown are the first {_OF_EACH_OUTCOME} of each outcome, in the data's order. The answers"
        " are greedy. All are in eval/base.samples.jsonl and eval/trained.samples.jsonl."
    ]
    if is_graded and not run.config.rollouts:
        notes.append(
            "An answer is right if its final number, or else its text, is the reference's."
        )

    def shown(value: Any) -> str:
        return "" if value is None else _cut(run.secrets.hide(value_text(value)))

    head, tail = _shared_ends([run.secrets.hide(base["prompt"]) for base, _ in pairs])
    notes += [
        f"Every prompt {where} with {_cut(text)!r}, which the table leaves out."
        for where, text in (("begins", head), ("ends", tail))
        if text
    ]
    rows = [["outcome", "prompt", "reference", "base", "trained"]]
    for outcome, group in groups.items():
        for base, trained in group[:_OF_EACH_OUTCOME]:
            prompt = run.secrets.hide(base["prompt"]).removeprefix(head).removesuffix(tail)
            cells = (prompt, base.get("reference"), base["completion"], trained["completion"])
            rows.append([outcome + _rewards(base, trained), *map(shown, cells)])
    verdict = f"Of {len(pairs):,} answers, {counts}."
    return Section("answers", "Answers before and after", verdict, notes, [], [], rows)


def _pairs(run: StoredRun) -> Iterator[tuple[Row, Row]]:
    """By their prompts, since a damaged line would shift all that follow it."""

    def read(model: str) -> Iterator[tuple[str, Row]]:
        for row in read_lines(run.folder.evaluation(model).with_suffix(".samples.jsonl")):
            if all(isinstance(row.get(field), str) for field in ("prompt", "completion")):
                yield json.dumps([row["prompt"], row.get("reference")]), row

    trained = collections.defaultdict[str, list[Row]](list)
    for question, row in read("trained"):
        trained[question].append(row)
    for question, row in read("base"):
        if trained[question]:
            yield row, trained[question].pop(0)


def _outcome(base: Row, trained: Row) -> str:
    before, after = base.get("correct"), trained.get("correct")
    if before is not None and after is not None:
        return _GRADED[bool(before), bool(after)]
    before, after = base.get("reward"), trained.get("reward")
    if before is not None and after is not None:
        return _REWARDED[(after > before) - (after < before)]
    if "error" in base or "error" in trained:
        return _FAILED
    return _UNGRADED[base["completion"] == trained["completion"]]


def _rewards(*rows: Row) -> str:
    """Nothing if they only repeat whether the answers were right."""
    rewards: list[Any] = [row.get("reward") for row in rows]
    if None in rewards or rewards == [row.get("correct") for row in rows]:
        return ""
    return "\nreward {:.3g} → {:.3g}".format(*rewards)


def _shared_ends(prompts: list[str]) -> tuple[str, str]:
    """What the chat template and a system prompt put around every question."""
    if len(set(prompts)) < 2:
        return "", ""
    head = _shared_start(prompts)
    # Whole lines and markers only, so that no question loses its first or last words.
    head = head[: max(map(head.rfind, "\n>")) + 1]
    tail = _shared_start([prompt.removeprefix(head)[::-1] for prompt in prompts])[::-1]
    return head, re.sub(r"^[^\n<]*", "", tail)


def _shared_start(texts: list[str]) -> str:
    pairs = zip(min(texts), max(texts), strict=False)
    return "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _cut(text: str) -> str:
    """Both ends stay, as the question ends a prompt and the result ends an answer."""
    if len(text) <= _LONGEST + 100:
        return text
    half = _LONGEST // 2
    return f"{text[:half]}\n[… {len(text) - _LONGEST:,} characters left out …]\n{text[-half:]}"
