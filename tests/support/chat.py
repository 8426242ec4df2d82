"""What `nodewise chat` must print, from transformers' logits."""

import torch
from transformers import AutoModelForCausalLM

from nodewise.cli.terminal_text import visible
from tests.support import tiny


def greedy_answer(folder, ids, stops=(257, 259)):
    model, own = AutoModelForCausalLM.from_pretrained(folder), []
    while len(own) < 12:
        if (token := int(model(torch.tensor([ids + own])).logits[0, -1].argmax())) in stops:
            break
        own.append(token)
    return own


def printed(ids):
    return visible(tiny.tokenizer().backend_tokenizer.decode(ids, skip_special_tokens=False)) + "\n"
