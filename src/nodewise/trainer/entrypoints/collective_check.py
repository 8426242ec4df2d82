"""Runs a real collective in each process group, before any model is loaded, and times it."""

import os
import socket
import statistics
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from nodewise.cluster.agent import mailbox
from nodewise.cluster.failures import Failure
from nodewise.cluster.preflight.hosts import format_hosts
from nodewise.core.storage.files import write_json
from nodewise.core.storage.run_folder import RunFolder
from nodewise.trainer.distributed import ProcessGroups

_DEADLINE_S = 180
# The bytes of the large message, and the GB/s below which a link is slow, as 10 Gbit Ethernet is.
_CPU, _ACCELERATOR = (2**20, 0.01), (2**26, 1.5)


def check_collectives(folder: RunFolder, groups: ProcessGroups, device: torch.device) -> None:
    size, slow = _CPU if device.type == "cpu" else _ACCELERATOR
    model = "CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
    own = {name: _measure(name, g, size, device) for name, g in groups.of.items() if g.size() > 1}
    ranks: list[Any] = [None] * dist.get_world_size()
    me: dict[str, Any] = {"host": socket.gethostname(), "device": model}
    if device.type == "cuda":
        me["memory_gb"] = torch.cuda.get_device_properties(device).total_memory / 2**30
    dist.all_gather_object(ranks, me | {"groups": own})
    if dist.get_rank() > 0:
        return

    def hosts(numbers: list[int]) -> str:
        return format_hosts(list(dict.fromkeys(ranks[number]["host"] for number in numbers)))

    # The slowest group of each kind sets the pace.
    links = {
        name: min((r["groups"][name] for r in ranks), key=lambda g: g["bus_gb_per_s"])
        for name in own
    }
    for link in links.values():
        link["is_slow"] = link["bus_gb_per_s"] < slow
    warnings = [
        f"the {name} parallel link among {hosts(link['ranks'])} is slow:"
        f" {link['bus_gb_per_s']:.2g} GB/s"
        for name, link in links.items()
        if link["is_slow"]
    ]
    models = {
        m: [n for n, r in enumerate(ranks) if r["device"] == m]
        for m in {r["device"] for r in ranks}
    }
    if len(models) > 1:
        found = "; ".join(
            f"{model} on {hosts(numbers)}" for model, numbers in sorted(models.items())
        )
        warnings.append(f"the devices differ, and the slowest sets the pace: {found}")
    devices = [{key: rank[key] for key in me} for rank in ranks]
    write_json(
        folder.links, {"format_version": 1, "ranks": devices, "groups": links, "warnings": warnings}
    )
    for warning in warnings:
        mailbox.post("note", f"Warning: {warning}.")


def _measure(name: str, group: Any, size: int, device: torch.device) -> dict[str, Any]:
    members = dist.get_process_group_ranks(group)
    timer = threading.Timer(_DEADLINE_S, _give_up, (name, members))
    timer.start()

    def seconds(elements: int, times: int) -> float:
        taken = []
        # The first all-reduce also connects the group, so it is not counted.
        for _ in range(1 + times):
            ones, started = torch.ones(elements, device=device), time.perf_counter()
            dist.all_reduce(ones, group=group)
            if (total := ones[-1].item()) != len(members):
                raise RuntimeError(f"ranks {members} added up their ones to {total}")
            taken.append(time.perf_counter() - started)
        return statistics.median(taken[1:])

    try:
        latency, large = seconds(1, 5), seconds(size // 4, 2)
    finally:
        timer.cancel()
    mailbox.report_progress()
    # Bus bandwidth is counted as in nccl-tests: by what each link carries in a ring.
    carried = 2 * size * (len(members) - 1) / len(members)
    speed = {"latency_s": latency, "bus_gb_per_s": carried / large / 1e9}
    return {"ranks": members, "message_bytes": size, **speed}


def _give_up(name: str, members: list[int]) -> None:
    text = (
        f"the first all-reduce of the {name} parallel ranks {members} has not ended in"
        f" {_DEADLINE_S} s, though their hosts reach each other. In cluster.env, NCCL_DEBUG: INFO"
        " shows why; NCCL_IB_DISABLE: 1 or NCCL_P2P_DISABLE: 1 may get around it."
    )
    failure = Failure(kind="error", message=text, rank=dist.get_rank())
    mailbox.post("failure", failure.model_dump_json())
    os._exit(1)
