"""What each rule's job does: `python -m nodewise.pipeline.stages STAGE PLAN`.

This process leads the job. It holds the lock and starts the ranks, which do the heavy work.
"""

import signal
import sys
from pathlib import Path

from nodewise.config.loader import to_yaml
from nodewise.config.schema import Cluster
from nodewise.errors import NodewiseError, exit_on_error
from nodewise.launch.start import launch
from nodewise.pipeline import provenance
from nodewise.pipeline.claim import claim
from nodewise.pipeline.inputs import check_inputs, input_warnings
from nodewise.pipeline.plan import Plan
from nodewise.pipeline.status import Status, StatusBoard
from nodewise.sources import hub
from nodewise.specs import ConvertTask, PreprocessTask
from nodewise.storage.files import PRIVATE, read_json, write_json, write_text
from nodewise.storage.lock import locked


def fetch(plan: Plan, board: StatusBoard) -> None:
    for file in plan.downloads:
        board.post(Status(doing=f"fetching {file.path.name}"))
        hub.fetch(file)


def preprocess(plan: Plan, board: StatusBoard) -> None:
    board.post(Status(doing="tokenising"))
    task = PreprocessTask(cache=plan.run.config.cache, data=plan.data)
    launch(task, _one_cpu_rank(plan), plan.places, plan.folder.logs / "preprocess")
    for run in plan.sweep.variants.values() if plan.sweep else [plan.run]:
        check_inputs(run)


def convert(plan: Plan, board: StatusBoard) -> None:
    board.post(Status(doing="converting the model"))
    task = ConvertTask(cache=plan.run.config.cache, models=plan.models)
    launch(task, _one_cpu_rank(plan), plan.places, plan.folder.logs / "convert")


def train(plan: Plan, board: StatusBoard) -> None:
    folder = plan.folder
    with locked(folder.lock("train"), str(folder.train), wait=False):
        task, state, notes = claim(plan.run)
        write_text(folder.config, to_yaml(plan.recorded), PRIVATE)
        notes += [f"Warning: {text}." for text in input_warnings(plan.run)]
        board.post(Status(metrics=folder.metrics, after=task.done, steps=task.steps, notes=notes))
        state.status = "failed"
        try:
            if task.done < task.steps or task.evaluate or not folder.export.exists():
                provenance.begin_segment(task, plan.code)
                launch(task, plan.run.config.cluster, plan.places, folder.logs / "train")
            metrics = {model: read_json(folder.evaluation(model)) for model in ("base", "trained")}
            write_json(folder.eval_metrics, metrics)
            state.status = "finished"
        finally:
            state.save(folder)


def sweep(plan: Plan, board: StatusBoard) -> None:
    from nodewise.tuning.study import run_study

    with locked(plan.folder.lock("sweep"), str(plan.folder.sweep), wait=False):
        run_study(plan, board)


def _one_cpu_rank(plan: Plan) -> Cluster:
    alone = {"nodes": 1, "devices_per_node": 1, "cpus_per_node": None}
    return plan.run.config.cluster.model_copy(
        update=alone | {"accelerator": "cpu", "launcher": "local"}
    )


def main(stage: str, plan_file: Path) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    plan = Plan.model_validate_json(plan_file.read_text(encoding="utf-8"))
    board = StatusBoard(plan.submission, stage)
    work = {step.__name__: step for step in (fetch, preprocess, convert, train, sweep)}[stage]
    with exit_on_error():
        try:
            work(plan, board)
        except NodewiseError as error:
            board.fail(error)
            raise
        except Exception as error:
            log = plan.folder.logs / f"{stage}.log"
            board.fail(NodewiseError(f"{stage} failed: {error!r}\nLog: {log}"))
            raise
    board.finish()
    write_text(plan.marker(stage), "")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
