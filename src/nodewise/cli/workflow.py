"""Starts the Snakemake workflow from any folder."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nodewise.errors import UserError
from nodewise.launch import slurm
from nodewise.pipeline.code import ROOT
from nodewise.pipeline.controller import Controller, load_config
from nodewise.pipeline.invocation import execute, pointer_to, snakemake_arguments
from nodewise.pipeline.plan import make_plan
from nodewise.pipeline.summary import plan_summary
from nodewise.storage.files import write_text

_PROFILES = ROOT / "workflow" / "profiles"


def run_workflow(
    goal: str, files: Sequence[Path], overrides: Sequence[str], profile: str | None, dry_run: bool
) -> None:
    config = load_config(files, overrides)
    options = ["--profile", str(_find_profile(profile))] if profile else []
    on_slurm = bool(profile) and snakemake_arguments(options).executor == "slurm"
    if on_slurm and not dry_run and not slurm.available():
        raise UserError(f"--profile {profile} needs Slurm, but there is no sinfo on this host.")
    plan = make_plan(config, {goal}, on_slurm, dry_run)
    if dry_run:
        print(plan_summary(plan, goal, on_slurm))
    elif Controller(plan, {goal}).report_if_done():
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_text(plan_file := Path(scratch) / "plan.json", plan.model_dump_json())
        arguments = [
            "all" if goal == "train" else goal,
            *("--snakefile", str(ROOT / "Snakefile")),
            *("--workflow-profile", str(_PROFILES / "default")),
            *("--directory", scratch if dry_run else str(plan.folder.work)),
            *("--configfile", str(pointer_to(plan_file, Path(scratch)))),
            *options,
            *(
                ["--dry-run", "--quiet", "rules", "host", "reason"]
                if dry_run
                else ["--quiet", "all"]
            ),
        ]
        _snakemake(arguments, plan.directory)


def _find_profile(name: str) -> Path:
    for folder in (Path(name).expanduser(), _PROFILES / name):
        if any(folder.glob("config*.yaml")) or any(folder.glob("profile*.yaml")):
            return folder.resolve()
    raise UserError(
        f"--profile {name}: no such profile. Use slurm, or a Snakemake profile's folder."
    )


def _snakemake(arguments: list[str], directory: Path) -> None:
    # The Snakefile reads the command line too.
    sys.argv = ["snakemake", *arguments]
    try:
        succeeded = execute(arguments)
    finally:
        os.chdir(directory)
    if not succeeded:
        raise SystemExit(1)
