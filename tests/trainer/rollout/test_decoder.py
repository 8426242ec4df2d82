import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM

from nodewise.trainer.rollout import decoder
from nodewise.trainer.rollout.interface import Request, Sampling
from tests.support import decoding, runs
from tests.support.decoding import STOPS
from tests.support.ranks import on_ranks
from tests.support.runs import layout

DRAWN = Sampling(STOPS, temperature=0.6, top_k=50, top_p=0.9, repetition_penalty=1.2)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", layout()),
        ("qwen2", layout(2, 2)),
        ("qwen3", layout(1, 2, parallel__interleave=2)),
    ],
    ids=str,
)
def test_answers_are_transformers_whatever_the_layout_and_batch(family, keys, values, tiny_model):
    run, asked = (
        runs.prepare(values | keys | {"model.path": tiny_model(family)}),
        decoding.requests(5, 2, 12),
    )
    settings = [(Sampling(STOPS), 99), (Sampling(STOPS, repetition_penalty=1.5), 5), (DRAWN, 3)]
    ranks = on_ranks(keys["cluster.devices_per_node"], decoding.decode, run, asked, settings)
    model = AutoModelForCausalLM.from_pretrained(tiny_model(family))

    *greedy, drawn = ranks[0]
    for answers, penalty in zip(greedy, (1.0, 1.5), strict=True):
        assert [a.tokens.tolist() for a in answers] == [
            decoding.greedy(model, r, penalty) for r in asked
        ]
    assert {answer.truncated for answer in drawn} == {True, False}
    for request, answer in zip(asked, drawn, strict=True):
        exact = decoding.distribution(model, request, answer, 0.6)
        assert answer.log_probs == approx(exact.log_prob(torch.tensor(answer.tokens)), abs=1e-4)
        assert answer.summed_entropy == approx(exact.entropy().sum().item(), rel=1e-4)
        assert [token in STOPS for token in answer.tokens].count(True) == (not answer.truncated)

    alone = runs.prepare(values | {"model.path": tiny_model(family)})
    ((expected,),) = on_ranks(1, decoding.decode, alone, asked, [(DRAWN, 99)])
    for *_, answers in ranks:
        assert [a.tokens.tolist() for a in answers] == [a.tokens.tolist() for a in expected]


def _pack_sizes(run, asked, batch_size, spare, device):
    model, sizes = runs.load_model(run, device), []
    infer = model.infer
    model.infer = lambda pack, *others: sizes.append(len(pack)) or infer(pack, *others)
    decoder.memory.spare_now = lambda device: spare
    assert len(
        list(decoder.Decoder(model, Sampling(()), batch_size, False).generate(asked))
    ) == len(asked)
    return sizes


def test_a_group_shares_one_prefill_and_finished_slots_are_refilled_at_once(values):
    lengths = (2, 9, 2, 2, 2, 2)
    asked = [Request([n // 2] * 50, length) for n, length in enumerate(lengths)]
    (sizes,) = on_ranks(1, _pack_sizes, runs.prepare(values), asked, 3, 2**30)
    # The long answer runs beside all three groups.
    assert sizes == [50, 2, 50, 3, 50, 3, 1, 1, 1, 1, 1]


def test_fewer_sequences_run_at_once_where_memory_is_short(values):
    one_slot = 64 * 4 * 2 * 2 * 8 * 4
    asked = [Request([n] * 50, 2) for n in range(6)]
    (sizes,) = on_ranks(1, _pack_sizes, runs.prepare(values), asked, 99, 5 * one_slot)
    assert sizes == [100, 2] * 3
