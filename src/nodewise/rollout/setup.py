"""A run's generator and collector, from its config."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from nodewise.checkpoints.assets import stop_ids
from nodewise.data.summary import TOKENIZER
from nodewise.data.tokenizer import load_tokenizer
from nodewise.rewards.scorer import Scorer
from nodewise.rollout.collect import Collector
from nodewise.rollout.decoder import Decoder
from nodewise.rollout.interface import Generator, Sampling
from nodewise.specs.run import RewardSpec, RunSpec
from nodewise.training.model import Model


def generator_for(model: Model, run: RunSpec, batch_size: int, greedy: bool = False) -> Generator:
    grpo, stops = run.config.grpo, tuple(stop_ids(run))
    drawn = Sampling(stops, grpo.temperature, grpo.top_k, grpo.top_p, grpo.repetition_penalty)
    sampling = Sampling(stops) if greedy else drawn
    return Decoder(model, sampling, batch_size, run.config.train.cuda_graphs)


@contextlib.contextmanager
def collecting(model: Model, run: RunSpec, rewards: Sequence[RewardSpec]) -> Iterator[Collector]:
    decode = load_tokenizer(run.valid_data.entry / TOKENIZER).backend_tokenizer.decode
    settings = run.config.grpo
    with contextlib.closing(
        Scorer(rewards, settings.reward_workers, settings.reward_timeout)
    ) as scorer:
        yield Collector(model, scorer, functools.partial(decode, skip_special_tokens=False))
