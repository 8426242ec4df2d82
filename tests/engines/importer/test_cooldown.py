from tests.engines.importer.short_jobs import SWIFT

WSD = f"{SWIFT} --max_steps 100 --warmup_steps 5 --learning_rate 1e-4"
WSD += " --lr_scheduler_type warmup_stable_decay"
KEYS = ("schedule", "cooldown_steps", "cooldown_shape", "decay_steps", "min_lr")


def _schedule(found):
    return [found.values.get(f"train.{key}") for key in KEYS]


def test_transformers_schedule_is_carried(imported):
    given = '{"num_decay_steps": 20, "num_stable_steps": 60, "min_lr_ratio": 0.5}'
    found = imported(f"{WSD} --lr_scheduler_kwargs '{given}'")
    assert _schedule(found) == ["wsd", 20, "cosine", 85, 5e-5]
    assert "has no num_decay_steps" in imported(WSD).values["train.cooldown_steps"]


def test_megatrons_is_carried_with_its_own_default_shape(imported):
    script = "torchrun pretrain_gpt.py --lr 1e-4 --train-iters 100 --global-batch-size 4"
    script += " --num-layers 2 --seq-length 8 --micro-batch-size 1 --tensor-model-parallel-size 1"
    script += " --lr-decay-style WSD --lr-wsd-decay-samples 80"
    assert _schedule(imported(script)) == ["wsd", 20, "exponential", None, None]
    assert (
        _schedule(imported(f"{script} --lr-wsd-decay-style minus_sqrt", engine="mcore"))[2]
        == "sqrt"
    )


def test_a_trainer_that_is_kept_gets_all_of_its_own_settings(imported):
    text = "model: /m\ndataset: a.jsonl\noptim: sgd\nlr_scheduler_type: warmup_stable_decay\n"
    text += "lr_scheduler_kwargs: {num_decay_steps: 20, min_lr_ratio: 0.5}\n"
    found = imported(text, name="job.yaml")
    assert _schedule(found) == ["wsd", None, None, None, None]
    given = found.values["engine.args"]["lr_scheduler_kwargs"]
    assert given == {"num_decay_steps": 20, "min_lr_ratio": 0.5}
