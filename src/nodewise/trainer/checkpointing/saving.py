"""Saves and loads training state. Training waits only for a copy into host memory."""

import mmap
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as strategies

from nodewise.core.storage.files import partial_name
from nodewise.errors import UserError
from nodewise.models.checkpoints import folders
from nodewise.trainer.checkpointing.gather_files import ship_to_first_rank
from nodewise.trainer.checkpointing.loading import load_shards
from nodewise.trainer.checkpointing.optimizer_shards import optimizer_shards
from nodewise.trainer.model.gpt import Model
from nodewise.trainer.optimizer import Optimizer
from nodewise.trainer.packing import round_up

_DISK_FULL = re.compile(r"No space left|quota exceeded|unexpected pos|file write failed")


def load_optimizer(model: Model, optimizer: Optimizer, root: Path, step: int) -> None:
    shards = optimizer_shards(optimizer, model.sharded_state(), model.frozen_layers)
    folder = folders.iteration_folder(root, step)
    load_shards({"optimizer": shards}, folder, validate_access_integrity=False)
    optimizer.resume_after(step)


class Saver:
    """A checkpoint gets its name only once every rank has written its part."""

    def __init__(self, model: Model, optimizer: Optimizer, root: Path, keep: int) -> None:
        self._model, self._optimizer, self._root, self._keep = model, optimizer, root, keep
        self._snapshot = _Snapshot(model.device)
        # The writer's collectives must not mix with those of the steps that go on meanwhile.
        self._group = dist.new_group(backend="gloo")
        self._worker = ThreadPoolExecutor(1, "save")
        self._writing: Future[None] | None = None
        # A job that was asked to stop has left its last checkpoint so.
        self._has_unproven = True

    def snapshot(self, step: int) -> None:
        self.wait()
        partial = partial_name(folders.iteration_folder(self._root, step))
        if dist.get_rank() == 0:
            for leftover in self._root.glob(partial_name(Path("iter_*")).name):
                shutil.rmtree(leftover)
            partial.mkdir(parents=True)
        with self._optimizer.settled():
            state = self._model.sharded_state()
            state["optimizer"] = optimizer_shards(self._optimizer, state, self._model.frozen_layers)
            state |= {"iteration": step, "checkpoint_version": 3.0}
            # torch checks that the pieces cover each tensor once; Megatron's check wants a grid.
            dist_checkpointing.save(
                state, str(partial), self._snapshot, validate_access_integrity=False
            )

    def write(self, step: int) -> None:
        """Start writing the snapshot."""
        self._has_unproven = True
        self._writing = self._worker.submit(self._write, step)

    def prune(self) -> None:
        """Call it after a good step, which proves the newest checkpoint fit to replace the old."""
        if self._has_unproven and dist.get_rank() == 0:
            self._worker.submit(folders.prune, self._root, self._keep)
        self._has_unproven = False

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if self._writing:
            self._writing.result()
            self._writing = None
        self._worker.submit(lambda: None).result()

    def close(self) -> None:
        self.wait()
        self._worker.shutdown()
        self._snapshot.release()

    def _write(self, step: int) -> None:
        folder = folders.iteration_folder(self._root, step)
        try:
            self._write_parts(partial_name(folder))
            if dist.get_rank() == 0:
                folders.seal(partial_name(folder))
                partial_name(folder).rename(folder)
                folders.point_tracker(self._root, step)
        except BaseException as error:
            # torch's writer may report a full disk as no more than a wrong position in a file.
            is_full = _DISK_FULL.search(str(error)) or shutil.disk_usage(self._root).free < 2**16
            if not is_full:
                raise
            shutil.rmtree(partial_name(folder), ignore_errors=True)
            raise UserError(
                f"the disk or quota of {self._root} is full, so step {step} could not be saved."
                " Earlier checkpoints are whole. Free some space, or lower train.keep_checkpoints,"
                " and run the same command."
            ) from error
        dist.barrier(self._group)

    def _write_parts(self, partial: Path) -> None:
        dcp.save(
            self._snapshot.state,
            storage_writer=dcp.FileSystemWriter(partial, per_thread_copy_ahead=0),
            planner=strategies.MCoreSavePlanner(
                dedup_replicated_tensors=False,
                flatten_state_dict=False,
                flatten_sharded_tensors=False,
            ),
            process_group=self._group,
        )
        ship_to_first_rank(partial, self._group)


class _Snapshot(strategies.TorchDistSaveShardedStrategy):
    """Megatron's strategy up to the writing. Its own asynchronous one needs another package."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._memory: mmap.mmap | None = None
        self.state: dict[str, Any] = {}

    def save(self, sharded_state_dict: Any, checkpoint_dir: Any) -> None:
        by_key = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)[0]
        shards = [s for same in by_key.values() for s in same if isinstance(s, ShardedTensor)]
        sizes = [round_up(shard.data.nbytes, 64) for shard in shards]
        memory, offset = self._reserve(sum(sizes)), 0
        for shard, size in zip(shards, sizes, strict=True):
            live = shard.data.detach()
            copy = torch.frombuffer(memory, dtype=live.dtype, count=live.numel(), offset=offset)
            shard.data = copy.view(live.shape).copy_(live, non_blocking=True)
            offset += size
        torch.cuda.synchronize()
        self.state = strategies.mcore_to_pyt_state_dict(by_key, False)

    def _reserve(self, size: int) -> mmap.mmap:
        """Pinned by hand and kept, because torch would round the size up to a power of two."""
        if self._memory is None:
            self._memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
            if self._device.type == "cuda":
                status = torch.cuda.cudart().cudaHostRegister(self._address(), len(self._memory), 0)
                torch.cuda.check_error(int(status))
        return self._memory

    def _address(self) -> int:
        return torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()

    def release(self) -> None:
        if self._memory is not None and self._device.type == "cuda":
            torch.cuda.cudart().cudaHostUnregister(self._address())
        self.state, self._memory = {}, None
