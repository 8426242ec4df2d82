import pytest

from tests.engines.importer.short_jobs import FACTORY, SWIFT

VERL = (
    "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=gsm8k.parquet"
    " actor_rollout_ref.model.path=m actor_rollout_ref.rollout.n=4 "
)
SWITCH = "+data.apply_chat_template_kwargs"


@pytest.mark.parametrize(
    "script",
    [
        f"{VERL}{SWITCH}.enable_thinking=false",
        f"{VERL}'{SWITCH}={{enable_thinking:False}}'",
        f"{SWIFT} --enable_thinking false",
        f"""{SWIFT} --chat_template_kwargs '{{"enable_thinking": false}}'""",
        f"{FACTORY} --enable_thinking False",
    ],
)
def test_thinking_stays_off(script, imported):
    found = imported(script)
    assert found.values["train.engine"] == "mcore"
    assert found.values["data.template_args"] == {"enable_thinking": False}


def test_a_trainer_that_is_kept_is_given_its_own_switch(imported):
    found = imported(f"{VERL}{SWITCH}.enable_thinking=false", engine="verl")
    assert found.values["engine.args"][f"+{SWITCH}.enable_thinking"] is False
    assert "data.template_args" not in found.values


@pytest.mark.parametrize(
    ("scale", "engine", "trains_empty"),
    [
        ("default", "mcore", None),
        ("ignore_empty_think", "mcore", False),
        ("default+ignore_empty_think", "mcore", False),
        ("last_round+ignore_empty_think", "swift", None),
    ],
)
def test_swifts_loss_scale_is_followed_or_its_trainer_kept(scale, engine, trains_empty, imported):
    values = imported(f"{SWIFT} --loss_scale {scale}").values
    assert (values["train.engine"], values.get("data.train_empty_think")) == (engine, trains_empty)
