"""Runs the decoder on ranks, and transformers on what it gave."""

import random

import torch

from nodewise.trainer.rollout.decoder import Decoder
from nodewise.trainer.rollout.interface import Request
from tests.support.runs import load_model

# So many that answers end at all sorts of lengths.
STOPS = tuple(range(0, 263, 12))


def requests(prompts=7, each=3, tokens=20):
    draw = random.Random(0)
    texts = [draw.choices(range(256), k=draw.choice([1, 5, 70])) for _ in range(prompts)]
    return [Request(t, tokens, draw.getrandbits(56)) for t in texts for _ in range(each)]


def decode(run, asked, settings, device):
    """For each setting, the answers in the order of the requests."""
    model, found = load_model(run, device), []
    for sampling, batch_size in settings:
        decoder = Decoder(model, sampling, batch_size, run.config.train.cuda_graphs)
        # The first call leaves its graphs and a used cache behind.
        list(decoder.generate(asked[::-1]))
        found.append([answer for _, answer in sorted(decoder.generate(asked), key=lambda x: x[0])])
    return found


@torch.no_grad()
def distribution(model, request, answer, temperature):
    """What transformers makes of each of the answer's positions."""
    ids = torch.tensor([[*request.prompt, *answer.tokens[:-1]]], device=model.device)
    logits = model(ids).logits[0, len(request.prompt) - 1 :].float().cpu()
    return torch.distributions.Categorical(logits=logits / temperature)


def greedy(model, request, penalty):
    ids = torch.tensor([request.prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=request.max_new_tokens,
        do_sample=False,
        eos_token_id=list(STOPS),
        repetition_penalty=penalty,
    )
    return out[0, ids.shape[1] :].tolist()
