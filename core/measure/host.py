"""What the timer asks of the operating system and of the GPU."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import torch

from slimgate.core.base.cpu_load import seconds_waited, thread_folders

_FIRST_IN_LINE = -20
_GPU_TRIALS, _LONGEST_PAUSE_SECONDS = 30, 2e-3
_LATE_KERNEL_SECONDS = 3e-4  # On an idle card it takes about 0.05 ms, and another process's turn lasts about 2 ms.


class Host:
    def __init__(self) -> None:
        self.now, self.cpu_time, self.sleep = time.perf_counter, time.thread_time, time.sleep

    @cached_property
    def has_fine_cpu_clock(self) -> bool:
        """Some sandboxes count CPU time in ticks of 10 ms."""
        return len({self.cpu_time() for _ in range(20)}) > 2

    def waited(self) -> float:
        """The seconds that this process's threads have queued for a core. Only Linux tells."""
        return seconds_waited() or 0.0

    def gpu_load(self) -> float:
        """The share of the time in which other processes work on the GPU, which they take turns on.

        It is read from how often a trivial kernel is late, since a container may not see those processes.
        """
        one_number, late = torch.zeros(1, device="cuda"), 0
        torch.cuda.synchronize()
        for number in range(_GPU_TRIALS):
            # Pauses of many lengths meet every part of another process's turn.
            self.sleep(_LONGEST_PAUSE_SECONDS * (number + 1) / _GPU_TRIALS)
            start = self.now()
            one_number.zero_()
            torch.cuda.synchronize()
            late += self.now() - start > _LATE_KERNEL_SECONDS
        return late / _GPU_TRIALS

    @contextmanager
    def precedence(self) -> Iterator[None]:
        """Go before other processes of the same container. That takes the capability SYS_NICE, which root has."""
        usual = os.getpriority(os.PRIO_PROCESS, 0)
        _renice(_FIRST_IN_LINE)
        try:
            yield
        finally:
            _renice(usual)


def _renice(niceness: int) -> None:
    for thread in thread_folders():
        with suppress(PermissionError, ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)
