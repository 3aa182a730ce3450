"""What the timer asks of the operating system."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from slimgate.core.base.cpu_load import seconds_waited, thread_folders

_FIRST_IN_LINE = -20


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
