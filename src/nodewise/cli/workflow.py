"""Starts the Snakemake workflow from any folder."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nodewise.cluster.slurm import commands
from nodewise.core.garbage_collection import collect_rarely
from nodewise.core.storage.files import write_text
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import NodewiseError, UserError
from nodewise.workflow.plan.code_snapshot import ROOT
from nodewise.workflow.submit.controller import Controller
from nodewise.workflow.submit.resume import load_config, plan_or_attach, require_space_for
from nodewise.workflow.submit.snakemake_api import execute, snakemake_arguments, write_plan_pointer
from nodewise.workflow.submit.summary import plan_summary, say_what_is_set_aside
from nodewise.workflow.submit.terminal import redirect_output_to_log

_PROFILES = ROOT / "workflow" / "profiles"


def run_workflow(
    goal: str,
    files: Sequence[Path],
    overrides: Sequence[str],
    profile: str | None,
    dry_run: bool,
    detach: bool = False,
) -> None:
    collect_rarely()
    config = load_config(files, overrides, {goal})
    options = ["--profile", str(_find_profile(profile))] if profile else []
    on_slurm = bool(profile) and snakemake_arguments(options).executor == "slurm"
    if on_slurm and not dry_run and not commands.available():
        raise UserError(f"--profile {profile} needs Slurm, but there is no sinfo on this host.")
    plan = plan_or_attach(config, {goal}, on_slurm, dry_run, may_wait=not detach)
    if dry_run:
        print(plan_summary(plan, goal, on_slurm))
    elif Controller(plan, {goal}).report_if_done():
        return
    say_what_is_set_aside(plan, {goal})
    if detach and not dry_run:
        _detach(plan.folder)
    with tempfile.TemporaryDirectory() as scratch:
        write_text(plan_file := Path(scratch) / "plan.json", plan.model_dump_json())
        arguments = [
            "all" if goal == "train" else goal,
            *("--snakefile", str(ROOT / "Snakefile")),
            *("--workflow-profile", str(_PROFILES / "default")),
            *("--directory", scratch if dry_run else str(plan.folder.work)),
            *("--configfile", str(write_plan_pointer(plan_file, Path(scratch)))),
            *options,
            *(
                ["--dry-run", "--quiet", "rules", "host", "reason"]
                if dry_run
                else ["--quiet", "all"]
            ),
        ]
        if not _snakemake(arguments, plan.directory):
            # Snakemake is told to be quiet, and so hides that its own files could not be written.
            require_space_for(plan)
            raise SystemExit(1)


def _detach(run: RunFolder) -> None:
    """Returns in a child that has no terminal. The parent exits once that has started the run."""
    read_end, write_end = os.pipe()
    sys.stdout.flush()
    if os.fork():
        os.close(write_end)
        if not os.read(read_end, 1):
            raise NodewiseError(f"the run did not start.\nLog: {run.controller_log}")
        print(f"Started. The same command without --detach follows it.\nLog: {run.controller_log}")
        raise SystemExit(0)
    os.setsid()
    redirect_output_to_log(run)

    def tell_parent() -> None:
        os.write(write_end, b".")

    Controller.on_start = tell_parent


def _find_profile(name: str) -> Path:
    for folder in (Path(name).expanduser(), _PROFILES / name):
        if any(folder.glob("config*.yaml")) or any(folder.glob("profile*.yaml")):
            return folder.resolve()
    raise UserError(
        f"--profile {name}: no such profile. Use slurm, or a Snakemake profile's folder."
    )


def _snakemake(arguments: list[str], directory: Path) -> bool:
    # The Snakefile reads the command line too.
    sys.argv = ["snakemake", *arguments]
    try:
        return execute(arguments)
    finally:
        os.chdir(directory)
