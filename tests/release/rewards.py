"""A user's reward file, with each form that the manual allows. Every call is written beside it."""

import json
from pathlib import Path


def _score(form, text, **arguments):
    with Path(__file__).with_name("calls.jsonl").open("a") as calls:
        calls.write(json.dumps({"form": form, "text": text, "arguments": arguments}) + "\n")
    return sum(map(str.isalpha, text)) / 3


def with_columns(completions, ground_truth, **columns):
    given = {"completions": completions, "ground_truth": ground_truth, **columns}
    return [_score("with_columns", completions[0], **given)]


def by_position(answers, level):
    return [_score("by_position", answers[0], answers=answers, level=level) or None]


def as_in_verl(data_source, solution_str, ground_truth, extra_info):
    given = {"data_source": data_source, "ground_truth": ground_truth, "extra_info": extra_info}
    return {"score": _score("as_in_verl", solution_str, **given)}


async def awaited(completions, prompts):
    return [_score("awaited", completions[0], prompts=prompts)]


class Instance:
    def __call__(self, completions, **columns):
        return [_score("Instance", completions[0], **columns)]
