"""A run's generator and collector, from its config."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from nodewise.core.specs.run import RewardSpec, RunSpec
from nodewise.data.preprocessing.tokenizer import load_tokenizer
from nodewise.data.rewards.scorer import Scorer
from nodewise.data.summary import TOKENIZER
from nodewise.trainer.export.assets import stop_ids
from nodewise.trainer.model.gpt import Model
from nodewise.trainer.rollout.collect import Collector
from nodewise.trainer.rollout.decoder import Decoder
from nodewise.trainer.rollout.interface import Generator, Sampling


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
