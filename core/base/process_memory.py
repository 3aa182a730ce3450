"""The memory of this process. It needs no PyTorch."""

import ctypes
import mmap
import re
import resource
import sys
from pathlib import Path

# These are the words of PyTorch and ONNX Runtime, on either device.
OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Failed to allocate|bad_alloc|MemoryError", re.IGNORECASE
)
_MADV_PAGEOUT = 21


def release_freed() -> None:
    """glibc would keep the gigabytes that a stage has freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reset_peak() -> None:
    """Resets the peak of this process's memory, which only Linux can do.

    Elsewhere the peak stays that since the start.
    """
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def page_out(address: int, size: int) -> None:
    """Asks Linux to take this memory away until it is next read. That frees what is mapped from a file."""
    if sys.platform == "linux":
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)
