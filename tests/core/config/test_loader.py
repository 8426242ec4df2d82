import pytest

from nodewise.core.config import loader, units
from nodewise.core.config.schema import KEYS, effect_of
from nodewise.errors import UserError
from tests.core.config.examples import REQUIRED


def test_files_layer_from_left_to_right_and_overrides_come_last(load):
    config = load(
        REQUIRED + "train: {lr: 1, steps: 5, warmup_steps: 2}\ncluster: {env: {A: 1, B: 2}}",
        "train: {lr: 2, epochs: 3}\ncluster: {env: {B: true}}",
        sets=["train.lr=1e-5", "cluster.env.C=a b"],
    )
    assert (config.train.lr, config.train.warmup_steps) == (1e-5, 2)
    assert (config.train.steps, config.train.epochs) == (None, 3)
    assert config.cluster.env == {"A": "1", "B": "true", "C": "a b"}


def test_the_demo_runs_only_without_a_config_and_leaks_into_none(load):
    assert load().name == "demo"
    assert (load(REQUIRED).name, load(REQUIRED).train.lr) == ("run", 1e-5)


def test_values_mean_what_people_mean_and_survive_being_written(load):
    text = "name: 007\ntrain: {lr: 3e-4}\ncluster: {time: 8:00:00, qos: no, env: {X: '1e5'}}"
    config = load(REQUIRED + text)
    assert (config.name, config.train.lr, config.cluster.qos) == ("007", 3e-4, "no")
    assert units.minutes(config.cluster.time) == 480
    assert load(loader.to_yaml(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load, encoding):
    assert load(REQUIRED.replace("\n", "\r\n").encode(encoding)) == load(REQUIRED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lrr: 1", r"0.yaml:4: unknown key train.lrr. Did you mean train.lr\?"),
        ("lr: 1", r"Did you mean train.lr\?"),
        ("train:\n  lr: fast", r"0.yaml:4: train.lr: must be a valid number.*'fast'.*1e-05"),
        ("train: {lr: .nan}", "train.lr"),
        ("train: {steps: true}", "train.steps: is not a switch"),
        ("train: {steps: 0}", "train.steps: must be greater than or equal to 1"),
        ("train: {steps: 1, epochs: 1}", "not both"),
        ("train: {min_lr: 1}", "min_lr is above train.lr"),
        ("train: {method: ppo}", "'sft', 'pretrain', 'grpo'"),
        ("train: 5", "train must hold keys"),
        ("train:\n  lr: 1\n  lr: 2", "0.yaml:5: train.lr is already set on line 4"),
        ("train:\n\tlr: 1", "0.yaml:4: .*not tabs"),
        ("name: 1.10", "put it in quotes"),
        ("cluster: {env: {VERSION: 3.10}}", "put it in quotes"),
        ("results_dir: ~scratch/r", "results_dir: is not a path here"),
        ("name: ../up", "name: must be letters"),
        ("cluster: {time: soon}", "cluster.time: must be a time"),
        ("cluster: {env: {'A B': 1}}", "'A B' is not a name"),
        ("cluster: {nodes: 2, devices_per_node: [1, 2, 3]}", "lists 3 nodes"),
        ("x: !!python/object/apply:os.getcwd []", "0.yaml:3: the tag .* is not supported"),
    ],
)
def test_a_bad_config_is_refused_with_its_place_and_cause(load, text, message):
    with pytest.raises(UserError, match=message):
        load(REQUIRED + text)


def test_required_keys_are_named(load):
    with pytest.raises(UserError, match=r"(?s)model.path is required.*data.train is required"):
        load("name: x")


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1:30", 2), ("1:30:00", 90), ("1-2", 1560), ("1-2:30", 1590), ("1.5h", 90)],
)
def test_times_read_as_sbatch_reads_them(text, minutes):
    assert units.minutes(text) == minutes


def test_no_key_of_the_cluster_or_the_layout_affects_the_result():
    layout = [key for key in KEYS if key.startswith(("parallel.", "cluster."))]
    assert {effect_of(key) for key in [*layout, "train.micro_batch_size"]} == {
        "layout",
        "bookkeeping",
    }


def test_parallel_auto_holds_until_a_later_layer_names_sizes():
    given = ["model.path=m", "data.train=d", "parallel.tensor=2", "parallel=auto"]
    assert loader.load([], [*given, "parallel.overlap=false"]).parallel.auto
    assert not loader.load([], [*given, "parallel.pipeline=2"]).parallel.auto
