"""An experiment's own files: its record, `runs.csv`, and the comparison of what has finished."""

from pathlib import Path

from nodewise.analysis.experiment_records import ExperimentRecord, read_experiment
from nodewise.analysis.value_text import value_text
from nodewise.core.storage.csv_files import write_table
from nodewise.core.storage.files import write_text
from nodewise.core.storage.run_folder import ExperimentFolder, RunFolder


def save_record(folder: ExperimentFolder, record: ExperimentRecord) -> None:
    record.save(folder)
    rows = [
        [*(value_text(variant.point[key]) for key in record.keys), stage, run]
        for variant in record.variants
        for stage, run in variant.runs.items()
    ]
    write_table(folder.runs_csv, [[*record.keys, "stage", "folder"], *rows])


def conclude(folder: ExperimentFolder, record: ExperimentRecord) -> None:
    # The comparison needs scipy, which a dry run is not to wait for.
    from nodewise.analysis.comparison.experiment import write_comparison

    save_record(folder, record)
    write_text(folder.verdict, "".join(f"{line}\n" for line in write_comparison(folder)))


def compare(root: Path) -> None:
    """The job of the rule whose inputs are all the runs."""
    record = read_experiment(folder := ExperimentFolder(root))
    assert record is not None
    record.status = "finished"
    for member in record.members:
        member.finish(RunFolder(root / member.folder))
    conclude(folder, record)
