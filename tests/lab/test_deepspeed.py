"""ms-swift and LLaMA-Factory under DeepSpeed on two Slurm nodes, compared with plain torch."""

import re
import zipfile

import psutil
import pytest
from peft import PeftModel
from pytest import approx
from torch.nn import functional
from transformers import AutoModelForCausalLM

from nodewise.core.storage.files import read_json, read_lines
from nodewise.models.checkpoints.folders import iteration_folder, last_whole_step
from tests.lab import plain_torch
from tests.support import runs, tiny
from tests.support.commands import finish, wait_until
from tests.support.lab import ON_SLURM, folder_of
from tests.support.needs import engine_python

pytestmark = [pytest.mark.engines, pytest.mark.parametrize("engine", ["llamafactory", "swift"])]

BETA = 0.1
_IN_ORDER = {
    "llamafactory": {"template": "default", "disable_shuffling": True},
    "swift": {
        **{"model_type": "llama", "template": "chatml"},
        **{"dataset_shuffle": False, "train_dataloader_shuffle": False},
    },
}
_LORA_DPO = {
    "llamafactory": {"stage": "dpo", "finetuning_type": "lora", "pref_beta": BETA},
    "swift": {"rlhf_type": "dpo", "tuner_type": "lora", "beta": BETA, "lora_dropout": 0},
}
_ENTRIES = {"llamafactory": "llamafactory.launcher", "swift": "swift.cli.rlhf"}
# The question and the answer of each chat's first exchange.
_EXCHANGES = [[turn["content"] for turn in row["messages"][:2]] for row in tiny.chats(40)]


def _values(lab, engine, method, stage, rows, args, **keys):
    name = f"{engine}-{method}-zero{stage}"
    keys |= {"train__global_batch_size": 4, "train__schedule": "linear"}
    values = lab.tiny_run(name, "engines", train__weight_decay=0, **keys)
    data = tiny.write_rows(values["model.path"] / f"{name}.jsonl", rows)
    zero = f"zero{stage}" if engine == "swift" else _deepspeed_file(data, stage)
    return values | {
        **{"data.train": data, "data.valid": data},
        **{"train.engine": engine, "engine.python": engine_python(engine)},
        "engine.args": _IN_ORDER[engine] | args | {"deepspeed": zero},
    }


def _deepspeed_file(beside, stage):
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    zero = {"stage": stage, "reduce_bucket_size": "auto"}
    if stage == 3:
        # By default a tensor as small as these would stay whole.
        zero["stage3_param_persistence_threshold"] = 0
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    settings = dict.fromkeys((*sizes, "gradient_clipping"), "auto") | {"zero_optimization": zero}
    return str(tiny.write_rows(beside.with_suffix(".deepspeed.json"), [settings]))


def _chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _pair(engine, question, chosen, rejected):
    if engine == "swift":
        return {"messages": _chat(question, chosen), "rejected_response": rejected}
    return {"instruction": question, "chosen": chosen, "rejected": rejected}


def _assert_follows(lab, values, losses, norms):
    """Each step is in MLflow once, with the figures that plain torch has."""
    assert lab.steps_in_mlflow(values) == list(range(1, len(losses) + 1))
    assert lab.in_mlflow(values, "train/loss") == approx(losses, rel=1e-4)
    assert lab.in_mlflow(values, "train/grad_norm") == approx(norms, rel=1e-3)


def _bytes_by_rank(values, kind):
    """Of the tensors in DeepSpeed's last files of this kind. Only DeepSpeed can unpickle them."""
    last = iteration_folder(folder_of(values).checkpoints, values["train.steps"])
    sizes = []
    for file in last.glob(f"global_step*/*zero_pp_rank_*_{kind}_states.pt"):
        with zipfile.ZipFile(file) as stored:
            sizes.append(sum(p.file_size for p in stored.infolist() if "/data/" in p.filename))
    return sizes


def _assert_is_sharded(values, model):
    """Each rank has saved half of the trained weights, and of Adam's two moments, in fp32."""
    whole = 3 * 4 * model.num_parameters(only_trainable=True)
    assert _bytes_by_rank(values, "optim") == approx([whole / 2] * 2, rel=0.01)


def _assert_has_learned(exported, reference, base):
    before, after = base.state_dict(), reference.state_dict()
    found = exported.state_dict()
    for name, weight in after.items():
        assert (found[name] - weight).norm() <= 1e-3 * (weight - before[name]).norm(), name


def test_zero_3_sft_is_stopped_and_resumed_and_exports_a_whole_model(lab, engine):
    rows = [{"messages": _chat(*each)} for each in _EXCHANGES]
    keys = {"train__steps": 60, "train__save_every": 1000, "eval__every": 30}
    values = _values(lab, engine, "sft", 3, rows, {}, **keys)
    config, folder = lab.config(values), folder_of(values)
    running = lab.start("nodewise", "run", config, *ON_SLURM)
    wait_until(lambda: folder.metrics.exists() and read_lines(folder.metrics), running, 600)
    lab.ask("nodewise", "stop", folder.root)
    running.communicate()
    assert 0 < last_whole_step(folder.checkpoints) < 60
    finish(lab.start("nodewise", "run", config, *ON_SLURM))

    base, model = (AutoModelForCausalLM.from_pretrained(values["model.path"]) for _ in range(2))
    settings = runs.config_of(values).train
    figures = plain_torch.train(
        model, lambda batch: plain_torch.sft_loss(model, engine, batch), _EXCHANGES, settings
    )
    _assert_follows(lab, values, *figures)
    _assert_is_sharded(values, model)
    # Unlike ZeRO-2, it has no whole copy of the model either.
    assert max(_bytes_by_rank(values, "model")) < 0.01 * 4 * model.num_parameters()
    _assert_has_learned(AutoModelForCausalLM.from_pretrained(folder.export), model, base)
    assert not [*folder.export.glob("latest"), *folder.export.glob("*.py")]
    scores = read_json(folder.eval_metrics)
    assert scores["trained"]["loss"] < scores["base"]["loss"]


@pytest.mark.parametrize("stage", [2, 3])
def test_dpo_with_lora_outlives_a_killed_rank_and_is_merged(lab, engine, stage):
    pairs = [(question, answer, f"x{answer[::-1]}") for question, answer in _EXCHANGES]
    rows = [_pair(engine, *pair) for pair in pairs]
    keys = {"train__steps": 24, "train__save_every": 1, "train__keep_checkpoints": 24}
    values = _values(lab, engine, "dpo", stage, rows, _LORA_DPO[engine], eval__every=12, **keys)
    config, folder = lab.config(values), folder_of(values)
    running = lab.start("nodewise", "run", config, *ON_SLURM)
    wait_until(lambda: last_whole_step(folder.checkpoints) >= 3, running, 600)
    # A rank is older than its loader's workers, which have the same command.
    min(lab.processes(_ENTRIES[engine], folder.root), key=psutil.Process.create_time).kill()
    # The rank's last output is quoted, where a worker that it left may have written a traceback.
    output = running.communicate(timeout=900)[0]
    assert running.returncode == 0, output
    ours, quotes = re.subn(r"(?s)killed by SIGKILL.*?Resuming after", "", output, count=1)
    assert quotes and "Restarting" in ours and "Traceback" not in ours, output

    base, model = (AutoModelForCausalLM.from_pretrained(values["model.path"]) for _ in range(2))
    # While each B is zero no A has a gradient, so the first step leaves those as they were drawn.
    model = PeftModel.from_pretrained(
        model, iteration_folder(folder.checkpoints, 1), is_trainable=True
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    margins = []

    def loss_of(batch):
        each = plain_torch.dpo_margins(model, engine, batch, BETA)
        margins.append(each.mean().item())
        return -functional.logsigmoid(each).mean()

    figures = plain_torch.train(model, loss_of, pairs, runs.config_of(values).train)
    _assert_follows(lab, values, *figures)
    _assert_is_sharded(values, model)
    assert lab.in_mlflow(values, "engine/rewards/margins") == approx(margins, abs=1e-4)
    assert len(lab.in_mlflow(values, "engine/eval_rewards/margins")) == 2
    # ms-swift's rows are chats too, which end in the chosen answer.
    scores = read_json(folder.eval_metrics)
    assert "trained" in scores if engine == "swift" else "are pairs" in scores["not_evaluated"]
    merged = AutoModelForCausalLM.from_pretrained(folder.merged)
    _assert_has_learned(merged, model.merge_and_unload(), base)
