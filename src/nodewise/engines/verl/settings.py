"""verl's settings, from the config that it prints or from overrides that a shell echoes."""

import re

_NAMES = {
    "data.train_batch_size": "train.global_batch_size",
    "data.max_prompt_length": "data.max_length",
    "data.max_response_length": "grpo.max_new_tokens",
    "actor_rollout_ref.rollout.n": "grpo.group_size",
    "actor_rollout_ref.actor.ppo_mini_batch_size": "grpo.mini_batch_size",
    "trainer.save_freq": "train.save_every",
    "trainer.test_freq": "eval.every",
    "trainer.nnodes": "cluster.nodes",
}
_PER_NODE = "trainer.n_gpus_per_node"
_WANTED = (*_NAMES, _PER_NODE)

_OVERRIDE = re.compile(
    rf"(?<![\w.])({'|'.join(map(re.escape, _WANTED))})=['\"]?(-?\d{{1,9}})(?![\w.])"
)
_RAY_PREFIX = re.compile(r"pid=(\d{1,9})[^)]{0,80}\)")
# Strings are tokens so that the braces of a chat template are passed over.
_TOKEN = re.compile(
    r"'(?P<key>\w+)': (?:(?P<opens>\{)|(?P<number>-?\d{1,9})(?=[,}]))?"
    r"""|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[{}]"""
)
# pprint wraps its lines, so a longer one is something else.
_WIDEST = 500


class VerlConfig:
    def __init__(self) -> None:
        self._printed: dict[str, int] = {}
        self._echoed: dict[str, int] = {}
        # The open dicts as (column, key), by process, since Ray interleaves their output.
        self._open: dict[str, list[tuple[int, str]]] = {}

    def read(self, line: str) -> None:
        if "': " in line and len(line) <= _WIDEST:
            self._read_printed(line)
        if "data." in line or "trainer." in line or "actor_rollout_ref." in line:
            self._echoed.update((key, int(value)) for key, value in _OVERRIDE.findall(line))

    def settings(self) -> dict[str, int]:
        found = self._echoed | self._printed
        settings = {ours: found[key] for key, ours in _NAMES.items() if found.get(key, 0) > 0}
        # verl's "never" is -1. `eval.every` has 0 for that; `train.save_every` has nothing.
        if "trainer.test_freq" in found:
            settings.setdefault("eval.every", 0)
        return settings

    def devices(self) -> int | None:
        found = self._echoed | self._printed
        return max(found.get("trainer.nnodes", 0), 0) * max(found.get(_PER_NODE, 0), 0) or None

    def _read_printed(self, line: str) -> None:
        ray = _RAY_PREFIX.search(line)
        parents = self._open.setdefault(ray[1] if ray else "", [])
        for index, token in enumerate(_TOKEN.finditer(line[ray.end() :] if ray else line)):
            # Indentation still gives the depth where a line with a closing brace was lost.
            while index == 0 and parents and parents[-1][0] >= token.start():
                parents.pop()
            if token["opens"] or token[0] == "{":
                parents.append((token.start(), token["key"] or ""))
            elif token[0] == "}":
                del parents[-1:]
            elif token["number"]:
                key = ".".join([*(name for _, name in parents if name), token["key"]])
                if key in _WANTED:
                    self._printed[key] = int(token["number"])
