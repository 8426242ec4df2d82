"""How both models did on lm-evaluation-harness's tasks."""

from collections.abc import Iterator

from nodewise.analysis.lm_eval_scores import Score, Scores, read_scores
from nodewise.analysis.report import charts
from nodewise.analysis.report.section import Section
from nodewise.core.storage.run_folder import RunFolder

_NAMED = 3


def score_rows(scores: list[Score]) -> list[list[str]]:
    rows = [["task", "metric", "shots", "samples", "base", "trained"]]
    for s in scores:
        figures = [_shown(s.base, s.base_stderr), _shown(s.trained, s.trained_stderr)]
        rows.append(
            [s.task, s.metric, "" if s.shots is None else str(s.shots), f"{s.samples:,}", *figures]
        )
    return rows


def top_level_scores(found: Scores) -> list[Score]:
    return [score for score in found.scores if not score.is_in_group]


def score_conditions(found: Scores) -> Iterator[str]:
    """The settings that other people's scores must share to be comparable with these."""
    if found.not_evaluated:
        yield f"The tasks were not run: {found.not_evaluated}."
        return
    template = "with" if found.chat_template else "without"
    yield f"By lm-eval {found.lm_eval}, {template} the chat template; +/- is one standard error."
    if found.is_partial:
        yield "eval.task_limit left samples out, so these do not compare with published figures."


def tasks_section(folder: RunFolder) -> Section:
    found = read_scores(folder)
    assert found is not None
    main, notes = top_level_scores(found), [*score_conditions(found)]
    moves = [
        f"{s.metric} on {s.task} went from {_shown(s.base)} to {_shown(s.trained)}"
        for s in main[:_NAMED]
    ]
    verdict = f"With training, {'; '.join(moves)}." if moves else notes.pop(0)
    # A perplexity would dwarf the shares beside it.
    shares = {
        f"{s.task}, {s.metric}": {"base": s.base, "trained": s.trained}
        for s in main
        if s.base is not None and s.trained is not None and max(abs(s.base), abs(s.trained)) <= 1
    }
    figures = [charts.side_by_side("Scores", shares, "score")] if shares else []
    rows = score_rows([*main, *(s for s in found.scores if s.is_in_group)]) if main else []
    return Section("tasks", "Tasks", verdict, notes, [], figures, rows)


def _shown(value: float | None, error: float | None = None) -> str:
    text = "n/a" if value is None else f"{value:.4f}" if abs(value) < 1e5 else f"{value:.4g}"
    return text if error is None else f"{text} +/- {error:.4f}"
