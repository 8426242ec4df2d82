"""Held-out accuracy under nodewise and under TRL's GRPOTrainer: python -m benchmarks.learning."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from typing import Any

from nodewise.core.config import loader
from nodewise.core.config.schema import Config
from nodewise.core.storage.files import read_json, read_lines
from nodewise.core.storage.run_folder import RunFolder
from nodewise.data.rewards.graders import gsm8k
from nodewise.data.sources import demo
from nodewise.workflow.plan.code_snapshot import ROOT

CONFIG = ROOT / "config" / "grpo-demo.yaml"
# By step: the accuracy, and the share of answers with no number in them.
Curve = dict[int, tuple[float, float]]


def nodewise(config: Config) -> Curve:
    settings = [f"--set=seed={config.seed}", f"--set=results_dir={config.results_dir}"]
    command = [sys.executable, "-m", "nodewise", "run", str(CONFIG), *settings]
    subprocess.run(command, check=True, stdout=sys.stderr, cwd=config.results_dir)
    folder = RunFolder(config.results_dir / config.name)
    base, steps = read_json(folder.evaluation("base")), read_lines(folder.metrics)
    return {0: (base["accuracy"], base["unparsed_share"])} | {
        line["step"]: (line["eval/accuracy"], line["eval/unparsed_share"])
        for line in steps
        if "eval/accuracy" in line
    }


def trl(config: Config) -> Curve:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    def rows(source: str) -> list[dict[str, Any]]:
        turns = (("system", "system"), ("user", "question"))
        return [
            {"prompt": [{"role": r, "content": row[c]} for r, c in turns], "answer": row["answer"]}
            for row in read_lines(demo.write(source, config.cache))
        ]

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [float(gsm8k(turns[0]["content"], right).correct) for turns, right in pairs]

    assert config.data.valid and config.train.steps
    train, grpo, held_out = config.train, config.grpo, rows(config.data.valid[0].path)
    model: Any = AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(config.model.path, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        [row["prompt"] for row in held_out],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )

    def accuracy() -> tuple[float, float]:
        out = model.generate(**prompts, max_new_tokens=grpo.max_new_tokens, do_sample=False)
        texts = tokenizer.batch_decode(out[:, prompts["input_ids"].shape[1] :])
        grades = [gsm8k(text, row["answer"]) for text, row in zip(texts, held_out, strict=True)]
        right, unparsed = sum(g.correct for g in grades), sum(not g.parsed for g in grades)
        return right / len(grades), unparsed / len(grades)

    curve = {0: accuracy()}

    class Evaluate(TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step % config.eval.every == 0:
                curve[state.global_step] = accuracy()

    settings = GRPOConfig(
        output_dir=str(config.results_dir),
        seed=config.seed,
        max_steps=train.steps,
        learning_rate=train.lr,
        lr_scheduler_type=train.schedule,
        weight_decay=train.weight_decay,
        max_grad_norm=train.clip_grad,
        per_device_train_batch_size=train.micro_batch_size,
        gradient_accumulation_steps=config.samples_per_update // train.micro_batch_size,
        num_generations=grpo.group_size,
        max_completion_length=grpo.max_new_tokens,
        temperature=grpo.temperature,
        loss_type="dapo",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list(rows(config.data.train[0].path))
    trainer = GRPOTrainer(model, reward, settings, data, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Evaluate())
    trainer.train()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", choices=["nodewise", "trl"])
    given = parser.parse_args()
    trainers = [t for t in (nodewise, trl) if given.only in (None, t.__name__)]
    for trainer, seed in itertools.product(trainers, given.seeds):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            curve = trainer(loader.load([CONFIG], [f"seed={seed}", f"results_dir={folder}"]))
        points = (f"{step}: {right:.1%} ({none:.1%})" for step, (right, none) in curve.items())
        seconds = time.perf_counter() - started
        print(
            f"| {trainer.__name__} | {seed} | {' | '.join(points)} | {seconds:.0f} s |", flush=True
        )


if __name__ == "__main__":
    main()
