"""Evaluates the model that the ranks hold, and writes `eval/<name>.json`."""

import itertools
import logging
import math
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nodewise.checkpoints.assets import stop_ids
from nodewise.data.samples import Samples
from nodewise.data.summary import TOKENIZER
from nodewise.data.tokenizer import load_tokenizer
from nodewise.evaluation.generate import generate
from nodewise.evaluation.grading import is_correct
from nodewise.evaluation.loss import validation_loss
from nodewise.specs import RunSpec
from nodewise.storage.files import write_json, write_lines
from nodewise.training.model import Model

log = logging.getLogger(__name__)


def evaluate(model: Model, run: RunSpec, target: Path) -> None:
    samples, settings = Samples(run.valid_data.entry), run.config.eval
    loss = validation_loss(model, samples, settings.max_samples)
    metrics: dict[str, Any] = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "accuracy": None,
        "samples": min(settings.max_samples, len(samples)),
    }
    questions = samples.questions(settings.max_samples) if settings.max_new_tokens else []
    # Prompts of like length go together, which keeps the KV cache small.
    order = sorted(range(len(questions)), key=lambda number: len(questions[number].prompt))
    stops = stop_ids(run)
    mine: dict[int, list[int]] = {}
    for numbers in itertools.batched(
        order[model.data_rank :: model.layout.data], settings.batch_size
    ):
        prompts = [questions[number].prompt for number in numbers]
        answers = generate(model, prompts, settings.max_new_tokens, stops)
        mine.update(zip(numbers, answers, strict=True))
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, mine if model.speaks else {})
    if dist.get_rank() > 0:
        return

    if questions:
        answered = {number: ids for rank in ranks for number, ids in rank.items()}
        decode = load_tokenizer(run.valid_data.entry / TOKENIZER).backend_tokenizer.decode
        graded = []
        for number, (prompt, reference) in enumerate(questions):
            completion = decode(answered[number], skip_special_tokens=False)
            graded.append(
                {
                    "prompt": decode(prompt, skip_special_tokens=False),
                    "reference": reference,
                    "completion": completion,
                    "correct": is_correct(completion, reference),
                }
            )
        write_lines(target.with_suffix(".samples.jsonl"), graded)
        metrics["accuracy"] = sum(row["correct"] for row in graded) / len(graded)
        cut_off = sum(len(ids) == settings.max_new_tokens for ids in answered.values())
        metrics["unfinished_share"] = cut_off / len(graded)
    log.info("%s: %s", target.stem, metrics)
    write_json(target, metrics)
