"""The Snakefile's one object. It gives the rules their inputs, resources and commands."""

import shlex
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar

from nodewise.cluster.slurm.resources import (
    RESOURCE_NAMES,
    Resources,
    check_needed_jobs,
    idle_resources,
)
from nodewise.core.config.loader import with_values
from nodewise.core.config.schema import Config
from nodewise.core.garbage_collection import collect_rarely
from nodewise.errors import UserError, exit_on_error
from nodewise.workflow.jobs.export_manifest import as_the_job_saw_it, describe_export
from nodewise.workflow.plan import late_plan
from nodewise.workflow.plan.code_snapshot import Code
from nodewise.workflow.plan.members import members_of
from nodewise.workflow.plan.plan import CPU_JOBS, PLAN_FILE, SERVES, STAGES, Plan
from nodewise.workflow.submit import freezing, snakemake_api, summary
from nodewise.workflow.submit.controller import Controller
from nodewise.workflow.submit.graph import job_name
from nodewise.workflow.submit.places import Places
from nodewise.workflow.submit.resume import refuse_own_best
from nodewise.workflow.submit.settings import read_settings
from nodewise.workflow.submit.snakemake_api import Hook, Invocation, Jobs, unless_newer
from nodewise.workflow.submit.work import Request, Work

_RULES = ("all", "digest", "plan", *STAGES, *SERVES, "export", "compare")
# Counts the runs that hold devices, or wait for them.
_RUNS = "nodewise_runs"
_GOES_BY = {"plan": late_plan.FILE, "digest": late_plan.PROVISIONAL_FILE}

_OfJob = Callable[[Any], Any]


class Rules:
    # `nodewise run` has planned its work by the time that it starts Snakemake.
    given: ClassVar[Work | None] = None

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        self._workflow, self.names = workflow, dict[str, str]()
        self._frozen: dict[str, Plan] = {}
        self.is_module = bool(snakemake_api.module_name(workflow))
        self._files = snakemake_api.command_line_config(workflow)[0]
        self._work = Rules.given
        self._experiment = self._work.experiment if self._work else None
        self._controller: Controller | None = None
        self._is_job, self._executes = not workflow.is_main_process, False
        self._spelling: dict[Path, str] = {}
        if frozen := snakemake_api.frozen_for_jobs(workflow):
            self.places = Places.model_validate(frozen)
            return
        self._experiment = self._experiment or read_settings(workflow, config)
        self._members = self._work.members if self._work else members_of(self._experiment)
        self.places = Places.of(self._experiment, self._members, None if self._work else Path.cwd())

    @classmethod
    def of(cls, workflow: Any, config: dict[str, Any]) -> "Rules":
        """Each `use rule` statement reads a module's Snakefile anew."""
        collect_rarely()
        snakemake_api.keep_site_variables()
        if not workflow.is_main_process:
            # The job's leader handles this signal. Its Snakemake must not die of it first.
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        clients, module = Hook.of(workflow).clients, snakemake_api.module_name(workflow)
        with exit_on_error():
            rules = clients[module] if module in clients else cls(workflow, config)
            assert isinstance(rules, Rules)
            rules.names |= snakemake_api.names_in_workflow(workflow, _RULES)
        clients[module] = rules
        return rules

    @property
    def work(self) -> Work:
        if self._work is None:
            raise UserError("a module that takes another's results must come after that one.")
        return self._work

    def plan(self, invocation: Invocation, hook: Hook) -> None:
        self._executes = invocation.executes
        if self._work is None:
            assert self._experiment is not None
            request = _request(invocation)
            refuse_own_best(self._experiment, self._files, request.goals)
            if invocation.uses_conda:
                self._experiment = self._experiment.with_configs(_in_conda)
                self._members = members_of(self._experiment)
            self._work = Work(self._experiment, request, self._members)
            self._work.plan(hook.producers)
            summary.say_what_is_set_aside(self._work)
        work, runs = self.work, self.work.runs
        if "tasks" in invocation.targets and not any("tasks" in r.final_stages for r in runs):
            raise UserError("there are no tasks to run. Name some in eval.tasks.")
        if work.request.on_slurm:
            for run in runs:
                check_needed_jobs(run.plan.resources if run.plan else {}, run.todo)
            snakemake_api.try_requests_first(self._workflow, self.names)
        if not work.request.on_slurm:
            hook.limit(_RUNS, 1)
        elif not work.experiment.is_single:
            hook.limit(_RUNS, work.experiment.config.cluster.concurrent_runs)
        if all("trials-0" in run.todo for run in runs if "sweep" in run.todo):
            for name in (name for name, ours in self.names.items() if ours == "sweep"):
                hook.make_local(name)

    def outputs_of(self, rule: str) -> list[str] | None:
        if rule == "export":
            trained = (run for run in self.work.runs if "train" in run.goals)
            return [self.places.spelt(run.member.folder.export_manifest)[0] for run in trained]
        if rule == "compare":
            return self.places.spelt(self.work.folder.comparison)[: self.work.compares]
        return None if rule == "all" else self.work.graph.outputs_of([rule])

    def outdated(self) -> list[str]:
        if self._work is None:
            return []
        # Snakemake would not make even a missing summary, if what follows from it exists.
        markers = (run.outputs[job] for run in self.work.runs for job in run.todo)
        summaries = (file for at in self.work.stale_summaries() for file in self.places.spelt(at))
        return [*map(str, filter(Path.exists, markers)), *summaries]

    def for_jobs(self) -> Any:
        return self.places.model_dump(mode="json")

    def check_inputs_stay(self, outputs: Collection[str]) -> None:
        """A rule may run for another of its outputs, which planning does not foresee."""
        planned = (run for run in self.work.runs if not run.is_late)
        if file := next((f for run in planned for f in run.generated if f in outputs), None):
            raise UserError(
                f"a rule is about to make {file} again, but training was planned on it as it is."
                " Name that rule's missing outputs as the only targets first."
            )

    def start(self, jobs: Jobs, hook: Hook) -> None:
        if any(rule not in ("all", "export") for rule, _ in jobs):
            snakemake_api.wait_for_room(self._workflow)
            self._controller = Controller(self.work)
            self._controller.start({w.run for _, w in jobs if hasattr(w, "run")}, hook)

    def end(self, has_succeeded: bool, failed: Jobs, logs: list[str]) -> None:
        if self._controller and has_succeeded:
            self._controller.succeed()
        elif self._controller:
            jobs = [(w.run, job_name(rule, w.key)) for rule, w in failed if hasattr(w, "run")]
            self._controller.fail(jobs, logs)
        elif has_succeeded:
            Controller(self.work).report_if_done()

    def everything(self, _: Any) -> list[str]:
        """The inputs of `all`."""
        if self._is_job:
            return []
        final = self.work.graph.outputs_of(["train", "tasks"])
        return [*final, *(self.outputs_of("export") or ()), *(self.outputs_of("compare") or ())]

    def inputs(self, rule: str) -> _OfJob:
        def of_job(wildcards: Any) -> list[str]:
            if self._is_job:
                return []
            run, job = self.work.graph.runs[wildcards.run], job_name(rule, wildcards.key)
            files = run.inputs(job)
            return files if job in run.todo else unless_newer(files, run.outputs[job])

        return of_job

    def exported(self, wildcards: Any) -> list[str]:
        """The inputs of `export`."""
        if self._is_job:
            return []
        folder = self._spelt_one_way(wildcards.folder)
        name = self.places.root.name if self.places.is_single else folder.name
        run = self.work.graph.runs.get(name)
        if run is None or "train" not in run.goals:
            known = ", ".join(self.places.exports()[:3])
            raise UserError(
                f"{wildcards.folder} is no run that is to be trained. There is {known}."
            )
        files = [str(run.outputs[stage]) for stage in run.final_stages]
        return files if run.todo else unless_newer(files, run.member.folder.export_manifest)

    def finished_reports(self, wildcards: Any) -> list[str]:
        """For `--report`. It is no output, since the job writes it."""
        report = self.places.folder(Path(wildcards.folder).name).report
        return [str(report)] * (self.places.is_single and not self._executes and report.exists())

    def export_text(self, wildcards: Any) -> str:
        name = self.places.root.name if self.places.is_single else Path(wildcards.folder).name
        if not self._executes:
            return ""
        run = self.work.graph.runs[name]
        seen = "train" in run.todo and as_the_job_saw_it(run.outputs["train"])
        return seen or describe_export(run.member.folder)

    def compared(self, wildcards: Any) -> list[str]:
        """The inputs of `compare`."""
        if self._is_job:
            return []
        self._spelt_one_way(wildcards.folder)
        return self.work.graph.outputs_of(["train", "tasks"])

    def _spelt_one_way(self, folder: str) -> Path:
        """Two jobs for one file would delete each other's output."""
        if (first := self._spelling.setdefault(Path(folder).resolve(), folder)) != folder:
            raise UserError(f"rules name one folder as {first} and as {folder}. Use the first.")
        return Path(folder)

    def resources(self, rule: str) -> dict[str, _OfJob]:
        def of_job(wildcards: Any) -> Resources | None:
            return self._resources(rule, wildcards.run)

        names = (*RESOURCE_NAMES, _RUNS)
        return {n: snakemake_api.resource_function(self._workflow, n, of_job) for n in names}

    def _resources(self, rule: str, run: str) -> Resources | None:
        """Snakemake asks again just before it submits, by when a late run has its plan."""
        if (plan := self._plan(run)) is None:
            return None
        if SERVES.get(rule, rule) in plan.idle or (rule == "sweep" and plan.trial_jobs):
            return idle_resources(plan.resources["preprocess"])
        return plan.resources[rule] | ({} if rule in CPU_JOBS else {_RUNS: 1})

    def _plan(self, name: str) -> Plan | None:
        if name in self._frozen:
            return self._frozen[name]
        if self._is_job:
            self._frozen[name] = freezing.submitted_plan(self.places.folder(name))
        elif plan := freezing.plan_in_force(self.work.graph.runs[name]):
            self._frozen[name] = plan
        return self._frozen.get(name) or self.work.graph.runs[name].plan

    def command(self, rule: str) -> _OfJob:
        def of_job(wildcards: Any) -> str:
            job, folder = job_name(rule, wildcards.key), self.places.folder(wildcards.run)
            if self._is_job and (plan := self._plan(wildcards.run)):
                code, submission = plan.code, plan.submission
            else:
                code = freezing.code_of(self.work)
                submission = self.work.graph.runs[wildcards.run].submission
            file = submission / _GOES_BY.get(rule, PLAN_FILE)
            link = self.places.log(rule).replace("{run}", wildcards.run)
            link = link.replace("{key}", wildcards.key)
            linking = shlex.join(["ln", "-sf", f"../../{folder.logs.name}/{job}.log", link])
            return f"{linking}; {leader_command(code, job, file)}"

        return of_job

    def compare_command(self, _: Any) -> str:
        if self._is_job:
            return ""
        return leader_command(freezing.code_of(self.work), "compare", self.places.root)


def leader_command(code: Code, job: str, file: Path) -> str:
    module = ["-P", "-m", code.leader, job, str(file)]
    path = f'PYTHONPATH={shlex.quote(str(code.copy_in))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    # The controlling process handles Ctrl-C and a hang-up, so the job ignores them.
    return f"trap '' INT HUP USR1; {path} exec {shlex.join([sys.executable, *module])}"


def _request(invocation: Invocation) -> Request:
    """A user's rule, and any of ours that needs a trained model, ask for training."""
    stages = invocation.targets & {*STAGES} - {"tasks"}
    needs_all = invocation.has_other_targets or invocation.targets - stages
    # A rule of the user's that is named beside a study need not want training too.
    trains = invocation.targets - stages or not stages
    return Request(
        goals=frozenset(stages | ({"train"} if trains else set())),
        on_slurm=invocation.is_on_slurm(),
        dry_run=not invocation.executes,
        with_tasks=bool(needs_all),
        force="train" in invocation.forced,
    )


def _in_conda(config: Config) -> Config:
    """The ranks run in the rule's environment, unless the config names another."""
    cluster = config.cluster
    is_named = cluster.python or cluster.image or cluster.hosts
    return config if is_named else with_values(config, {"cluster.python": "python3"})
