"""The identity and abilities of this machine."""

import functools
import os
import platform
from pathlib import Path

import psutil
import torch

from slimgate.core.base.cpu_quota import tightest_quota
from slimgate.core.base.errors import InputError
from slimgate.core.base.record import Record

# The instruction sets that change which kernels a runtime picks.
_KERNEL_FEATURES = frozenset({"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16", "asimddp"})
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Hardware(Record):
    cpu: str
    cores: int
    features: list[str]
    gpu: str | None

    def __str__(self) -> str:
        return self.gpu or f"{self.cpu}, {self.cores} cores"


def identify_hardware() -> Hardware:
    return Hardware(
        cpu=_cpu_info().get("model name") or platform.processor() or platform.machine(),
        cores=_visible_cores(),
        features=sorted(cpu_features()),
        gpu=torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    )


def usable_cores() -> int:
    """Counts the cores that this rank may use.

    A container sees all the cores of its node, and its share shows in a variable or in its quota.
    """
    quota = tightest_quota()
    cores = min(_visible_cores(), int(quota.cores)) if quota else _visible_cores()
    cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(cores, int(threads)) if threads.isdecimal() else cores)


def usable_memory() -> int:
    """A container sees all the memory of its node, too."""
    limit, total = _MEMORY_LIMIT.read_text().strip() if _MEMORY_LIMIT.exists() else "", psutil.virtual_memory().total
    return int(min(total, int(limit)) if limit.isdecimal() else total)


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_features() -> frozenset[str]:
    info = _cpu_info()
    return _KERNEL_FEATURES.intersection(info.get("flags", info.get("Features", "")).split())


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        if not torch.cuda.is_available():
            raise InputError("CUDA was asked for, but PyTorch finds no CUDA device on this machine.")
        _keep_to_built_kernels()
    return torch.device(name)


def _keep_to_built_kernels() -> None:
    """Newer PyTorch sends some products to Triton, which needs a C compiler and Python's headers."""
    native = getattr(torch.backends, "python_native", None)
    if native and native.triton.enabled:
        native.triton.disable()


def yield_gpu_memory() -> None:
    """PyTorch keeps what it has freed, out of the reach of ONNX Runtime and of other processes."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def check_gpus(device: str, count: int) -> None:
    """Refuses more GPUs than there are. With the device `cpu`, ranks are processes on the CPU."""
    if count > 1 and device != "cpu" and count > (found := torch.cuda.device_count()):
        raise InputError(f"A step is to train on {count} GPUs, but PyTorch finds {found} on this machine.")


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
