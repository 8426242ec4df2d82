"""The variables that torch, CUDA and Triton get on a host. Whatever is already set there wins."""

from collections.abc import Iterator, Sequence

from nodewise.cluster.accelerators import ACCELERATORS
from nodewise.cluster.gpu_generation import AMPERE, BLACKWELL, HOPPER
from nodewise.cluster.precision import fp8_refusal
from nodewise.cluster.preflight.host_info import HostInfo
from nodewise.cluster.preflight.hosts import names_of
from nodewise.core.config.schema import Config
from nodewise.core.specs.tasks import DoctorTask, EvaluateTask, HarnessTask, Task, TrainTask

# A variable that is None is taken out of the ranks' environment.
Variables = dict[str, str | None]

_EXPANDABLE, _CONNECTIONS = "expandable_segments:True", "CUDA_DEVICE_MAX_CONNECTIONS"
_ROCR = "ROCR_VISIBLE_DEVICES"


def device_variables(host: HostInfo, task: Task, accelerator: str, ranks: int) -> Variables:
    kind, engine = ACCELERATORS[accelerator], _other_engine(task)
    ours: Variables = {}
    if accelerator == "cpu":
        return ours
    ours["TRITON_CACHE_DIR"] = host.triton_cache
    if (config := _config(task)) and config.model.backend == "transformers":
        ours["TORCHINDUCTOR_CACHE_DIR"] = host.triton_cache and f"{host.triton_cache}/inductor"
    # Packs vary in size, which fragments memory that is allocated in fixed segments. Another
    # trainer may run vLLM, whose all-reduce cannot share expandable ones.
    if not (allocator := _allocator(host)) and not engine:
        ours["PYTORCH_CUDA_ALLOC_CONF"] = allocator = _EXPANDABLE
    # A CUDA graph that holds collectives would have NCCL register such segments, which faults.
    if kind.library and _EXPANDABLE in allocator:
        ours["NCCL_GRAPH_REGISTER"] = "0"
    if _wants_one_connection(host, task, accelerator):
        ours[_CONNECTIONS] = "1"
    if isinstance(task, DoctorTask) and task.layouts:
        # NVIDIA's images round fp32 products to TF32, which would pass for a layout's fault.
        ours["NVIDIA_TF32_OVERRIDE"] = "0"
    # Slurm names the devices of a `gpu` GRES itself, but of no other.
    if kind.gres != "gpu":
        ours[kind.visible_devices] = ",".join(map(str, range(ranks)))
    if _ROCR in host.settings and accelerator == "cuda":
        # Slurm sets every maker's variable unless the site tells it which, and verl refuses two.
        return _not_given(ours, host) | {_ROCR: None}
    if _ROCR in host.settings and engine == "verl" and kind.visible_devices not in host.settings:
        ours |= {kind.visible_devices: host.settings[_ROCR], "CUDA_VISIBLE_DEVICES": None}
        return _not_given(ours, host) | {_ROCR: None}
    return _not_given(ours, host)


def check_precision(hosts: Sequence[HostInfo], task: Task) -> None:
    config = _config(task)
    old = [host for host in hosts if (host.compute_capability or HOPPER) < HOPPER]
    if old and config and config.train.precision == "fp8":
        raise fp8_refusal(f"those on {names_of(old)} are older")


def device_warnings(hosts: Sequence[HostInfo], task: Task, accelerator: str) -> Iterator[str]:
    config = _config(task)
    old = [host for host in hosts if (host.compute_capability or AMPERE) < AMPERE]
    if old and config and config.train.precision == "bf16":
        yield (
            f"the GPUs on {names_of(old)} are older than Ampere, so bf16 is emulated there, slowly"
            " and with more memory. train.precision: fp32 suits them, and starts the run afresh"
        )
    if unordered := [
        host
        for host in hosts
        if host.settings.get(_CONNECTIONS, "1") != "1"
        and _wants_one_connection(host, task, accelerator)
    ]:
        yield (
            f"{unordered[0].describe(_CONNECTIONS)} on {names_of(unordered)} keeps tensor parallel"
            " traffic from overlapping with compute. Leave it unset, and it is 1"
        )
    expandable = [host for host in hosts if _EXPANDABLE in _allocator(host)]
    has_vllm = config and config.method.generates and _other_engine(task) == "verl"
    if expandable and accelerator != "cpu" and has_vllm:
        yield (
            f"{_EXPANDABLE} is set for torch's allocator on {names_of(expandable)}, which crashes"
            " vLLM's all-reduce. Leave it unset"
        )


def _wants_one_connection(host: HostInfo, task: Task, accelerator: str) -> bool:
    """With one queue, a layer's collective starts before the product that it is to overlap.

    Another trainer decides for itself, since FSDP wants the opposite.
    """
    config = _config(task)
    is_split = config and config.parallel.tensor > 1 and not _other_engine(task)
    is_checked = isinstance(task, DoctorTask) and task.layouts
    is_old = accelerator == "cuda" and (host.compute_capability or 0) < BLACKWELL
    return bool(is_split or is_checked) and is_old


def _not_given(variables: Variables, host: HostInfo) -> Variables:
    return {name: value for name, value in variables.items() if name not in host.settings}


def _allocator(host: HostInfo) -> str:
    return "".join(host.settings.get(f"PYTORCH_{n}ALLOC_CONF", "") for n in ("", "CUDA_"))


def _config(task: Task) -> Config | None:
    runs = isinstance(task, TrainTask | DoctorTask | EvaluateTask | HarnessTask)
    return task.run.config if runs else None  # type: ignore[union-attr]


def _other_engine(task: Task) -> str | None:
    """Its export is evaluated by our own ranks, in a task of another kind."""
    if isinstance(task, TrainTask | DoctorTask) and not task.run.is_mcore:
        return task.run.config.train.engine
    return None
