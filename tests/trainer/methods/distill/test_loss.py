"""The sliced divergence and its gradients, against torch's `kl_div` and autograd."""

import pytest
import torch

from nodewise.trainer.methods.distill import loss as module
from nodewise.trainer.methods.distill.loss import Divergence, Lesson
from nodewise.trainer.model.head import Head
from nodewise.trainer.model.transformers.own_head import OwnHead
from tests.support.distill import divergence


@pytest.mark.parametrize("tokens", [0, 300])
@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_it_matches_torch_and_holds_only_a_slice(beta, is_own, tokens, monkeypatch):
    monkeypatch.setattr(module, "_ON_A_CPU", 128 * 48)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 8, requires_grad=True) for n in (tokens, 48))
    theirs, their_weight, rows = torch.randn(tokens, 6), torch.randn(40, 6), []

    def logits(own):
        return 3 * torch.tanh(own @ weight.t()) if is_own else own @ weight.t()

    whole, of_logits = Divergence(beta, 0.7, 37), Divergence.of_logits
    monkeypatch.setattr(
        Divergence,
        "of_logits",
        lambda own, x, *rest: rows.append(len(x)) or of_logits(own, x, *rest),
    )
    head = OwnHead(None, 48, None, make_logits=logits) if is_own else Head(weight, 45, None)
    lesson = Lesson(Head(their_weight, 37, None), theirs)
    expected = divergence(logits(hidden), (theirs @ their_weight.t())[:, :37], beta, 0.7).sum()

    found = whole.loss(head, hidden, lesson, 0.01)
    torch.testing.assert_close(found, 0.01 * expected)
    torch.testing.assert_close(whole.total(head, hidden, lesson).float(), expected)
    gradients = [
        torch.autograd.grad(each, (hidden, weight), materialize_grads=True)
        for each in (found, 0.01 * expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)
    assert max(rows, default=128) == 128


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_token_that_both_rule_out_changes_nothing(beta):
    student, teacher = torch.randn(2, 3, 9)
    expected = Divergence(beta, 0.5, 8).of_logits(student, teacher, None)
    student[:, 8] = teacher[:, 8] = -torch.inf
    loss, gradient = Divergence(beta, 0.5, 9).of_logits(student, teacher, None)
    torch.testing.assert_close((loss, gradient[:, :8]), expected)
    assert not gradient[:, 8].any()
