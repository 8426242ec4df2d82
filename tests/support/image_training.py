"""The settings of the tests that train on images, and transformers on one sample at a time."""

import torch
from transformers import AutoModelForImageTextToText

from nodewise.core.storage.files import read_lines
from nodewise.data.images.processor import ImageProcessor
from nodewise.data.preprocessing.tokenizer import load_tokenizer
from tests.support import tiny_vlms

ROWS = 6
REWARD = (
    "def letters(completions, **_):\n    return [sum(map(str.isalpha, c)) for c in completions]"
)


def sft_values(model, data):
    """Three steps, each on all the rows."""
    own = {"model.path": model, "data.train": data, "data.valid": data}
    own |= {"train.steps": 3, "train.warmup_steps": 0}
    return own | {"train.global_batch_size": ROWS, "train.adam_eps": 1e-5}


def grpo_values(reward):
    """`reward` is a file that holds `REWARD`."""
    own = {"train.method": "grpo", "grpo.rewards": f"{reward}:letters"}
    return own | {"grpo.group_size": 3, "grpo.max_new_tokens": 8, "grpo.temperature": 1.0}


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def own_inputs(values, prompt=False):
    folder, data = values["model.path"], values["data.train"]
    processor = ImageProcessor(folder, load_tokenizer(folder)).own
    return [tiny_vlms.own_inputs(processor, data.parent, row, prompt) for row in read_lines(data)]


def labelled(values):
    """Every answer is letters from the start of the alphabet, between a header and an end token."""
    tokenizer, rows = load_tokenizer(values["model.path"]), own_inputs(values)
    for inputs in rows:
        ids = inputs["input_ids"][0].tolist()
        inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
        for at in range(len(ids)):
            if tokenizer.decode(ids[:at]).endswith(("assistant\n", "model\n")):
                end = ids.index(tokenizer.eos_token_id, at) + 1
                inputs["labels"][0, at:end] = torch.tensor(ids[at:end])
    return rows


def mean_loss(model, rows):
    counts = [(row["labels"] != -100).sum() for row in rows]
    losses = [model(**row, use_cache=False).loss * n for row, n in zip(rows, counts, strict=True)]
    return sum(losses) / sum(counts)
