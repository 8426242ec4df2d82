import pytest
from mlflow import MlflowClient

from nodewise.analysis.experiment_records import ExperimentRecord, Member
from nodewise.analysis.study_records import Trial
from nodewise.analysis.tracking.experiments import members_of
from nodewise.analysis.tracking.names import names_of
from nodewise.core.storage.run_folder import ExperimentFolder
from tests.analysis.tracking.made_folders import made, runs_in, send_unsent, store_in, with_sweep


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        (
            {"train.lr": [3e-5, 1.23456e-4], "train.warmup_steps": [10, 0], "seed": [1, 1]},
            ["lr=3e-05, warmup_steps=10", "lr=0.000123, warmup_steps=0"],
        ),
        ({"train.lr": [1.0001e-4, 1.0002e-4]}, ["lr=0.00010001", "lr=0.00010002"]),
        ({"model.path": ["/m/small/", "Qwen/big"]}, ["model.path=small", "model.path=big"]),
        ({"data.train": ["a/x.txt", "b/x.txt"]}, ["data.train=a/x.txt", "data.train=b/x.txt"]),
        (
            {"stages.sft.train.lr": [1, 2], "stages.rl.train.lr": [3, 4]},
            ["sft.lr=1, lr=3", "sft.lr=2, lr=4"],
        ),
        (
            {"grpo.beta": [1, 2], "dpo.beta": [3, 4]},
            ["grpo.beta=1, dpo.beta=3", "grpo.beta=2, dpo.beta=4"],
        ),
    ],
)
def test_a_name_is_as_short_as_it_can_be_and_still_differ(columns, names):
    points = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert names_of(points, "rl") == names


@pytest.mark.parametrize(
    ("members", "names"),
    [
        ([("sft", {}), ("rl", {})], ["sft", "rl"]),
        ([("train", {"seed": 1}), ("train", {"seed": 2})], ["seed=1", "seed=2"]),
    ],
)
def test_stages_and_a_matrix_may_each_stand_alone(members, names, tmp_path):
    ExperimentRecord(
        **{"id": "e", "name": "e", "status": "running", "keys": [], "variants": []},
        stages=list(dict(members)),
        members=[Member(folder=f"runs/{n}", stage=s, point=p) for n, (s, p) in enumerate(members)],
    ).save(folder := ExperimentFolder(tmp_path))
    assert [member.name for member in members_of(folder).values()] == names


def test_trials_are_renamed_as_the_sweep_grows_unless_a_user_has_named_them(results):
    folder, store = with_sweep(made(results / "a", "a", {})), store_in(results)

    def add(number, seed, rate):
        point = {"seed": seed, "train.lr": rate}
        Trial(number=number, point=point, state="COMPLETE").save(folder.sweep)
        send_unsent(folder, store)
        return {name: run.info.run_id for name, run in runs_in(store).items() if name[0] != "a"}

    (first,) = add(0, 1, 0.1).values()
    assert (two := add(1, 1, 0.2)).keys() == {"lr=0.1", "lr=0.2"} and two["lr=0.1"] == first
    MlflowClient(store.uri).update_run(first, name="mine")
    assert add(2, 2, 0.2).keys() == {"mine", "seed=1, lr=0.2", "seed=2, lr=0.2"}
    assert {"seed=2, lr=0.2 (trial 2)", "seed=2, lr=0.2 (trial 3)"} < add(3, 2, 0.2).keys()
