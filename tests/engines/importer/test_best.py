import pytest

from tests.engines.importer.short_jobs import FACTORY, SWIFT


@pytest.mark.parametrize(
    ("script", "export", "patience"),
    [
        (f"{SWIFT} --load_best_model_at_end true --early_stop_interval 4", "best", 4),
        (f"{FACTORY} --early_stopping_steps 2 --metric_for_best_model eval_loss", None, 2),
        (f"{FACTORY} --load_best_model_at_end False --metric_for_best_model bleu", None, None),
    ],
)
def test_the_best_step_and_early_stopping_are_carried(script, export, patience, imported):
    values = imported(f"{script} --eval_steps 50").values
    assert values["train.engine"] == "mcore"
    assert (values.get("train.export"), values.get("train.early_stopping")) == (export, patience)


def test_a_best_step_by_another_metric_is_left_to_fill_in(imported):
    found = imported(f"{SWIFT} --load_best_model_at_end true --metric_for_best_model rouge-l")
    assert "by the loss, not by rouge-l" in found.values["train.export"]


def test_a_trainer_that_is_kept_stops_early_by_itself(imported):
    values = imported(f"{SWIFT} --early_stop_interval 4 --optim sgd").values
    assert values["engine.args"]["early_stop_interval"] == 4
    assert "train.early_stopping" not in values
