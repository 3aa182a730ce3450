"""Find the largest batch whose peak memory stays under a cap."""

from collections.abc import Callable

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.process_memory import OUT_OF_MEMORY, peak_bytes, release_freed, reset_peak

_LARGEST = 1024


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def largest_batch(peak_of: Callable[[int], int], cap: float, least: int, most: int) -> int:
    """Doubles from `least`. A size that the last two show to be too large is not tried, as Linux would kill it."""
    size, peaks = least, list[int]()
    while size <= max(least, min(most, _LARGEST)):
        if len(peaks) > 1 and peaks[-1] + 2 * (peaks[-1] - peaks[-2]) > cap:
            break
        try:
            peak = peak_of(size)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            peak = None
        if peak is None or peak > cap:
            if not peaks:
                needs = f"takes {peak / 1e9:.2f} GB" if peak else "runs out of memory"
                raise InputError(f"memory_gb is {cap / 1e9:g}, but training on a batch of {size} {needs}.")
            break
        peaks.append(peak)
        size *= 2
    return size // 2


def measure_peak(work: Callable[[], object], device: torch.device) -> int:
    """All that PyTorch holds on a GPU or, on a CPU, all that the process holds."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_reserved(device)
    release_freed()
    reset_peak()
    work()
    return peak_bytes()
