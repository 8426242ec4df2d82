import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from nodewise.trainer.rollout.interface import Sampling
from nodewise.trainer.rollout.sampling import sample

DRAWS, VOCABULARY = 10_000, 1100


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    "settings", [(1.0, 0, 1.0, 1.0), (0.6, 0, 0.8, 1.0), (1.5, 20, 0.9, 1.3)], ids=str
)
def test_draws_follow_transformers_distribution(settings, varying):
    temperature, top_k, top_p, penalty = settings
    logits = 2 * torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(0))
    past = logits.topk(6).indices[:, ::2]
    shaped = RepetitionPenaltyLogitsProcessor(penalty)(past, logits.clone())
    for warp in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or VOCABULARY),
        TopPLogitsWarper(top_p),
    ):
        shaped = warp(past, shaped)
    expected = DRAWS * shaped[0].softmax(0)

    seen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, past, True)
    counters = [torch.arange(DRAWS) * 7919, torch.full((DRAWS,), 5)][
        :: 1 if varying == "seed" else -1
    ]
    tokens, log_probs, entropies = sample(
        logits.expand(DRAWS, -1), Sampling((), *settings), *counters, seen
    )

    counts, often = torch.bincount(tokens.long(), minlength=VOCABULARY), expected > 10
    assert not counts[expected == 0].any()
    assert counts[often].all()
    # Chi-squared, within four of its standard deviations.
    cells, misfit = often.sum(), ((counts - expected).square() / expected)[often].sum()
    assert misfit < cells + 4 * (2 * cells).sqrt()
    unshaped = torch.distributions.Categorical(logits=logits[0] / temperature)
    torch.testing.assert_close(log_probs, unshaped.log_prob(tokens))
    torch.testing.assert_close(entropies, unshaped.entropy().expand(DRAWS))
