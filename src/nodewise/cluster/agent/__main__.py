"""`python -m nodewise.cluster.agent LAUNCH_FOLDER NODE`: obeys the leader while that speaks.

The folder only tells one launch's agents from another's; the node need not see it.
"""

import os
import queue
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

from nodewise.cluster.agent import mailbox, protocol
from nodewise.cluster.agent.protocol import Message
from nodewise.cluster.agent.ranks import Ranks
from nodewise.cluster.preflight.engine_env import with_engine_info
from nodewise.cluster.preflight.host_info import collect_host_info
from nodewise.cluster.preflight.probe import Beacon, probe_addresses
from nodewise.core.process_signals import STOP_SIGNALS

_TICK_S = 0.05


class _Agent:
    def __init__(self, node: int, box: Path) -> None:
        self._node, self._box = node, box
        self._orders = queue.SimpleQueue[Message]()
        self._speaking, self._signalled = threading.Lock(), False
        self._beacon: Beacon | None = None
        self.ranks: Ranks | None = None
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def serve(self) -> None:
        threading.Thread(target=self._hear, daemon=True).start()
        self._say("hello", host=socket.gethostname())
        # Counted in ticks, so that time spent suspended is not the leader's silence.
        ticks = heard = 0
        while (ticks - heard) * _TICK_S < 2 * protocol.SILENCE_S:
            time.sleep(_TICK_S)
            ticks += 1
            while not self._orders.empty():
                heard, order = ticks, self._orders.get()
                if order["kind"] == "end":
                    return
                self._obey(order)
            if self._signalled:
                self._signalled = False
                self._say("signalled")
            failures = self.ranks.outcome() if self.ranks else None
            for text in mailbox.collect(self._box, "note"):
                self._say("note", text=text)
            if self.ranks and failures is not None:
                self.ranks.kill()
                self._say("ended", failures=[f.model_dump(exclude={"node"}) for f in failures])
                return
            if ticks % round(1 / _TICK_S) == 0:
                idle = {"progressed": False, "frozen_s": 0}
                self._say("beat", **(self.ranks.progress_report() if self.ranks else idle))

    def _obey(self, order: Message) -> None:
        kind = order["kind"]
        if kind == "survey":
            self._beacon = Beacon(order["on_loopback"])
            host = collect_host_info(
                self._beacon, order["inputs"], Path(order["output"]), order["accelerator"]
            )
            if engine := order.get("engine"):
                host = with_engine_info(host, **engine)
            self._say("survey", **host.model_dump())
        elif kind == "probe":
            self._say("probe", errors=probe_addresses(order["targets"][self._node]))
        elif kind == "start":
            assert self._beacon is not None
            self._announce(order)
            with self._beacon.hand_over() as server:
                self.ranks = Ranks(self._node, order, self._box, server, self._log)
        elif kind == "save":
            (self._box / mailbox.SAVE).touch()
        elif kind == "stacks":
            self._say("stacks", ranks=self.ranks.stacks() if self.ranks else {})

    def _announce(self, order: Message) -> None:
        counts, own = order["ranks_per_node"], os.environ | order["variables"][self._node]
        telling = ("SLURM_CPUS_PER_TASK", "_VISIBLE_DEVICES", "_IFNAME", "_FAMILY", "_IB_HCA")
        shown = ", ".join(f"{name}={own[name]}" for name in sorted(own) if name.endswith(telling))
        self._log(
            f"== {time.strftime('%F %T')}: node {self._node} of {len(counts)} is"
            f" {socket.gethostname()}, with {counts[self._node]} rank(s), {shown}"
            f" and {sys.executable}"
        )

    def _hear(self) -> None:
        decoder = protocol.Decoder()
        try:
            # Not sys.stdin, whose lock this thread would hold when the interpreter exits.
            with os.fdopen(os.dup(0), encoding="utf-8") as lines:
                for line in lines:
                    if message := decoder.feed(line.removesuffix("\n")):
                        self._orders.put(message)
        finally:
            self._orders.put({"kind": "end"})

    def _log(self, text: str) -> None:
        """As a message, since srun would cut a long line, perhaps in the middle of a secret."""
        self._say("log", text=text)

    def _say(self, kind: str, **fields: object) -> None:
        with self._speaking:
            print(protocol.encode({"kind": kind, **fields}), end="", flush=True)


def main(node: int) -> None:
    with tempfile.TemporaryDirectory(prefix="nodewise-") as box:
        agent = _Agent(node, Path(box))
        try:
            agent.serve()
        finally:
            if agent.ranks:
                agent.ranks.kill()


if __name__ == "__main__":
    main(int(sys.argv[2]))
