"""Bounds on a YAML text, checked while it is read and before any alias is expanded."""

from typing import Any, NamedTuple

import yaml
from yaml.composer import Composer

MAX_BYTES = 4 * 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32
_KINDS = ("str", "int", "float", "null", "seq", "map")


class Refused(yaml.MarkedYAMLError):
    """Valid YAML that we do not take."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _Extent(NamedTuple):
    values: int
    characters: int
    depth: int


class BoundedComposer(Composer):
    """An alias counts as all that it stands for, which is what later steps have to walk."""

    tags = tuple(f"tag:yaml.org,2002:{kind}" for kind in _KINDS)

    def compose_document(self) -> yaml.Node | None:
        self._values = self._characters = self._depth = self._deepest = 0
        self._anchored: dict[str, _Extent] = {}
        return super().compose_document()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[attr-defined]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in self._anchored:
                self._count(self._anchored[event.anchor], event.start_mark)
            elif event.anchor in self.anchors:
                raise Refused(f"*{event.anchor} is inside the value it names", event.start_mark)
            return super().compose_node(parent, index)
        if event.tag not in (None, *self.tags):
            raise Refused(
                f"the tag {event.tag:.60} is not supported. Put text that starts with ! in quotes",
                event.start_mark,
            )
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(_Extent(1, len(getattr(event, "value", "")), 1), event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._anchored[event.anchor] = _Extent(
                self._values - values, self._characters - characters, self._deepest - self._depth
            )
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, more: _Extent, mark: Any) -> None:
        self._values += more.values
        self._characters += more.characters
        self._deepest = max(self._deepest, self._depth + more.depth)
        if self._deepest > MAX_DEPTH:
            raise Refused(f"this nests more than {MAX_DEPTH} levels deep", mark)
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise Refused(
                f"by here the file holds over {MAX_VALUES:,} keys and values or"
                f" {MAX_BYTES // 2**20} MiB of text, with its aliases written out",
                mark,
            )
