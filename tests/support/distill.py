"""Distillation in plain torch, from whole logits."""

import torch
import torch.nn.functional as F

from tests.support import any_model, reference, runs

ON_POLICY = {"distill.on_policy": True, "distill.max_new_tokens": 6, "distill.temperature": 0.9}


def divergence(student, teacher, beta, temperature=1.0):
    """Of each row, from whole logits."""
    shared = min(student.shape[-1], teacher.shape[-1])
    q, p = (F.log_softmax(x[..., :shared] / temperature, dim=-1) for x in (student, teacher))

    def kl(first, second):
        return F.kl_div(second, first, reduction="none", log_target=True).sum(dim=-1)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    m = (beta * p.exp() + (1 - beta) * q.exp()).log()
    return beta * kl(p, m) + (1 - beta) * kl(q, m)


def loss_against(folder, beta, temperature):
    teacher = any_model.load(folder)

    def of_row(model, ids, labels):
        with torch.no_grad():
            theirs = teacher(input_ids=torch.tensor([ids[:-1]])).logits[0]
        own = divergence(
            model(input_ids=torch.tensor([ids[:-1]])).logits[0], theirs, beta, temperature
        )
        return own[torch.tensor(labels[1:]) != -100]

    return lambda model, rows: torch.cat([of_row(model, *row) for row in rows]).mean()


def loss_and_reference(values):
    config = runs.config_of(values)
    own = config.distill
    loss = loss_against(own.teacher, own.beta or 0, own.temperature)
    return loss, reference.train(config, loss_of=loss, model=any_model.load(config.model.path))
