"""`report.html`: whichever of a run, its tasks and its studies a folder holds, newest first."""

import contextlib
import importlib.resources
from collections.abc import Callable, Iterator
from pathlib import Path

from nodewise.analysis.estimate.run_setup import read_setup
from nodewise.analysis.estimate.warnings import as_flags
from nodewise.analysis.report.run import run_section
from nodewise.analysis.report.scaling import scaling_section
from nodewise.analysis.report.section import Section
from nodewise.analysis.report.sweep import sweep_section
from nodewise.analysis.report.tasks import tasks_section
from nodewise.core.storage.files import write_text
from nodewise.core.storage.run_folder import RunFolder


def write_report(folder: RunFolder) -> str | None:
    """Writes the report, or returns a warning. The results stand without it, so no job fails."""
    makers: dict[Path, Callable[[], Section]] = {
        folder.scale.trials_csv: lambda: scaling_section(folder.scale),
        folder.sweep.trials_csv: lambda: sweep_section(folder.sweep),
        folder.scores: lambda: tasks_section(folder),
    }
    sections, warning = [], None

    @contextlib.contextmanager
    def guarded() -> Iterator[None]:
        nonlocal warning
        try:
            yield
        except Exception as error:
            warning = f"Warning: {folder.report} could not be written in full: {error!r}"

    with guarded():
        if (setup := read_setup(folder)) and setup.timed_steps(folder):
            makers[folder.metrics] = lambda: run_section(folder)
    for path in sorted(filter(Path.exists, makers), key=lambda path: -path.stat().st_mtime):
        with guarded():
            sections.append(makers[path]())
    with guarded():
        if sections:
            write_text(folder.report, render_page(folder.root.name, sections))
    return warning


def render_page(name: str, sections: list[Section]) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    script = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    return template.render(
        name=name, sections=sections, flags=as_flags, plotly=script.read_text("utf-8")
    )
