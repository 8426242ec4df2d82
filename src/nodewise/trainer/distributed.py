"""A rank's device and its process groups."""

import contextlib
import datetime
import importlib
import os
import socket
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from nodewise.cluster.accelerators import ACCELERATORS
from nodewise.core.config.sections.cluster import Cluster
from nodewise.errors import NodewiseError, UserError
from nodewise.models.layout import Layout
from nodewise.trainer import compat

# The watchdog ends a hang, and says where it is. A slow step must not end in this.
_TIMEOUT = datetime.timedelta(hours=24)


def claim_device(accelerator: str) -> torch.device:
    if accelerator == "cpu":
        compat.run_on_cpu()
        return torch.device("cpu")
    host, adapter = socket.gethostname(), ACCELERATORS[accelerator].adapter
    if adapter:
        try:
            importlib.import_module(adapter)
        except ImportError as error:
            raise UserError(f"{host} cannot use {accelerator} devices: {error}.") from None
    needed, seen = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if seen < needed:
        raise UserError(
            f"{host} is to run {needed} rank(s), but torch {torch.__version__} sees {seen}"
            f" {accelerator.upper()} device(s) there. Lower cluster.devices_per_node, name a"
            " cluster.partition that has them, or set cluster.accelerator: cpu."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def join(
    device: torch.device, store: dist.Store, rank: int, world: int, backend: str | None = None
) -> None:
    backend = backend or ("gloo" if device.type == "cpu" else "nccl")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=_TIMEOUT)


def join_from_environment(device: torch.device, cluster: Cluster) -> None:
    """Rank 0 serves the rendezvous on the socket that its agent has held since the preflight."""
    rank, world, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    held = None if rank else int(os.environ["NODEWISE_STORE_FD"])
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"], port, world, rank == 0, _TIMEOUT, master_listen_fd=held
    )
    join(device, store, rank, world, ACCELERATORS[cluster.accelerator].backend)


def leave() -> None:
    """Not for a rank that has failed: that one must exit at once, and not wait for its peers."""
    dist.barrier()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


@contextlib.contextmanager
def alone(device: torch.device) -> Iterator[None]:
    """A world of this process only."""
    join(device, dist.HashStore(), rank=0, world=1)
    yield
    leave()


def arrange(layout: Layout) -> None:
    """Form Megatron's process groups."""
    if dist.get_world_size() != layout.world:
        raise NodewiseError(
            f"{dist.get_world_size()} rank(s) joined, but {layout} needs {layout.world}."
        )
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.interleave if layout.interleave > 1 else None,
        distributed_timeout_minutes=int(_TIMEOUT.total_seconds() // 60),
        create_gloo_process_groups=False,
    )
    # With no dropout there is no use in switching generators, which a CUDA graph could not record.
    model_parallel_cuda_manual_seed(0, inference_rng_tracker=True, force_reset_rng=True)
