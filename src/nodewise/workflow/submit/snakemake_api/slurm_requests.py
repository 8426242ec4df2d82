"""The sbatch commands that the Slurm plugin will run, tried before any job is submitted.

Only Snakemake's graph knows which jobs there are, and what a profile adds to their requests.
"""

import functools
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nodewise.cluster.slurm import commands
from nodewise.cluster.slurm.trial import try_request
from nodewise.errors import UserError, exit_on_error
from nodewise.workflow.plan.plan import CPU_JOBS


def sbatch_command(resources: Mapping[str, Any], settings: Any = None) -> str:
    """As the plugin builds it. Its settings are by default those of our profile."""
    from snakemake.iocontainers import ResourceList
    from snakemake_executor_plugin_slurm.submit_string import get_submit_command
    from snakemake_executor_plugin_slurm.utils import set_gres_string

    job = SimpleNamespace(resources=ResourceList(fromdict=dict(resources)), threads=1)
    account = re.split(r"[,\s]", str(resources.get("slurm_account", "")))[0]
    partition = str(resources.get("slurm_partition") or _default_partition())
    words = {
        **{"run_uuid": "nodewise", "comment_str": "trial", "workdir": None},
        "slurm_logfile": Path.cwd() / "%j.log",
        "account": f"-A {shlex.quote(account)}" if account else "",
        "partition": f"-p {shlex.quote(partition)}" if partition else "",
    }
    if not hasattr(settings, "requeue"):
        settings = SimpleNamespace(requeue=True, qos=None, reservation=None)
    return str(get_submit_command(job, words, settings) + set_gres_string(job))


@functools.cache
def _default_partition() -> str:
    """The plugin names it, and a site's rules may go by the name."""
    names = commands.run("sinfo", "--noheader", "--format=%P", within_s=commands.GLANCE_S)
    return next((name.removesuffix("*") for name in names if name.endswith("*")), "")


def try_requests_first(workflow: Any, names: Mapping[str, str]) -> None:
    """`names` are the workflow's names of our rules, with ours."""
    build = workflow._build_dag

    def build_and_try() -> None:
        build()
        if workflow.executor_plugin is None or not commands.available():
            return
        with exit_on_error():
            try:
                requests = {command: rule for rule, command in _requests(workflow, names)}
            except commands.SlurmError:
                # Only a dry run gets this far without Slurm, and it has warned of that.
                return
            for command, rule in requests.items():
                if not _is_answered(rule, command):
                    return

    workflow._build_dag = build_and_try


def _requests(workflow: Any, names: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for job in sorted(workflow.dag.needrun_jobs(), key=lambda job: job.name):
        if job.name in names and job.name not in workflow._localrules:
            # `job.resources` would keep what is known now, though a late plan may change it.
            found = job.rule.expand_resources(job.wildcards_dict, job.input, 1, {"tmpdir"})
            if found.get("cpus_per_task"):
                yield names[job.name], sbatch_command(found, workflow.executor_settings)


def _is_answered(rule: str, command: str) -> bool:
    verdict, words = try_request(command)
    shown = shlex.join(["sbatch", *shlex.split(command.partition("--comment trial")[2])])
    if verdict == "refused":
        keys = "cpu_mem and cpu_sbatch_args" if rule in CPU_JOBS else "mem, gres and sbatch_args"
        raise UserError(
            f"Slurm would refuse the {rule} job: {words}.\nIt was tried with: {shown}\nNothing was"
            f" submitted. See account, qos, {keys} under cluster; or let `nodewise init --site`"
            " find what this site takes."
        )
    if verdict == "not now":
        text = f"Slurm could not start the {rule} job at present ({words}). It asks for: {shown}"
        print(f"Warning: {text}", file=sys.stderr)
    elif verdict == "no answer":
        print(f"Warning: the jobs' requests could not be tried: {words}.", file=sys.stderr)
    return verdict != "no answer"
