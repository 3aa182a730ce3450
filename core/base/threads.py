"""Keep the number of compute threads at the number of cores that are really free.

The threads of an operation wait for each other at its end, and spin while they wait. If one of them has no core, each
operation lasts a time slice of the scheduler, and training all but stops. Threads that sleep instead of spinning
would slow down an idle machine. So a watcher reads the machine's load, and the number of threads follows it.
"""

import _thread
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

import torch

from slimgate.core.base.cpu_load import Reading, cores_left_by_others, cores_left_in_quota, take_reading

_SECONDS_BETWEEN_READINGS = 0.5
# A core counts as free while others use less than this share of it. Stalls then cost less than giving it up would.
_BEARABLE_LOAD = 0.3
_NOTICEABLE_WAIT = 0.15  # This is in seconds per second, summed over the threads.
_SESSION_LIFE = 10  # A session is kept for at least so many times as long as it took to open.
_WAKE_UP = signal.SIGURG  # Programs ignore it by default. It is only simulated, so it interrupts no system call.

Given = TypeVar("Given")
Result = TypeVar("Result")


class ThreadCount:
    """Decides from readings of the machine how many threads to use, up to a ceiling."""

    def __init__(self, ceiling: int, first: Reading) -> None:
        self.ceiling, self._last = ceiling, first
        quota = first.quota.cores if first.quota else math.inf
        self._usable = min(ceiling, len(first.busy), quota)  # The cores of this process on an idle machine.
        self.wanted = _whole(self._usable)
        self._seconds = self._free_core_seconds = 0.0

    def update(self, reading: Reading) -> None:
        before, self._last = self._last, reading
        seconds = reading.clock - before.clock
        on_machine, in_quota = cores_left_by_others(before, reading), cores_left_in_quota(before, reading)
        self._seconds += seconds
        self._free_core_seconds += seconds * min(self._usable, on_machine, in_quota)

        # Others may fill the machine and still give way, if they have a low priority or this pod has its cores
        # guaranteed. So their load lowers the count only when our threads have really had to queue.
        if before.waited is not None and reading.waited is not None:
            has_queued = reading.waited - before.waited > _NOTICEABLE_WAIT * seconds
            if not has_queued:
                on_machine = max(on_machine, self.wanted)
        self.wanted = _whole(min(self.ceiling, len(reading.busy), on_machine, in_quota))

    @property
    def free_share(self) -> float:
        """Of the cores that this process would have had on an idle machine, over all readings so far."""
        return self._free_core_seconds / (self._seconds * self._usable) if self._seconds else 1.0


def _whole(cores: float) -> int:
    return max(1, math.floor(cores + _BEARABLE_LOAD))


class _Watcher:
    """Reads the load in a thread of its own. PyTorch's count can only be set by the thread that computes."""

    def __init__(self) -> None:
        self.count = ThreadCount(torch.get_num_threads(), take_reading())
        self.applied, self.is_paused = self.count.ceiling, False
        self._ended = threading.Event()

    def apply(self) -> None:
        # PyTorch's compiler fails if the count changes while it traces. The next reading asks again.
        if self.count.wanted != self.applied and not self.is_paused and not torch.compiler.is_compiling():
            self.applied = self.count.wanted
            torch.set_num_threads(self.applied)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A signal's handler runs in the main thread between any two operations, wherever the run is at that time.
        # Other threads cannot have one, and follow the count where they call `follow_now`.
        can_wake = threading.current_thread() is threading.main_thread()
        with ExitStack() as cleanup:
            cleanup.callback(self._restore)
            if can_wake:
                usual = signal.signal(_WAKE_UP, lambda *_: self.apply())
                cleanup.callback(signal.signal, _WAKE_UP, usual or signal.SIG_DFL)
            reader = threading.Thread(target=self._keep_reading, args=(can_wake,), name="slimgate-load", daemon=True)
            reader.start()
            cleanup.callback(reader.join)
            cleanup.callback(self._ended.set)
            self.apply()
            yield

    def _keep_reading(self, can_wake: bool) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_READINGS):
            if self.is_paused:
                continue
            self.count.update(take_reading())
            if can_wake and self.count.wanted != self.applied:
                _thread.interrupt_main(_WAKE_UP)

    def _restore(self) -> None:
        if self.applied != self.count.ceiling:
            torch.set_num_threads(self.count.ceiling)


class _OfThisThread(threading.local):
    watcher: _Watcher | None = None


_current = _OfThisThread()


@contextmanager
def following_free_cores() -> Iterator[None]:
    """Within the block, PyTorch's thread count follows the free cores. Blocks may be nested.

    The count at the start is the ceiling, so OMP_NUM_THREADS and `torch.set_num_threads` are respected.
    """
    if _current.watcher:
        yield
        return
    _current.watcher = _Watcher()
    try:
        with _current.watcher.watching():
            yield
    finally:
        _current.watcher = None


@contextmanager
def fixed_threads() -> Iterator[None]:
    """For a timing, which sets its own count and must not be disturbed by readings."""
    watcher = _current.watcher
    if watcher is None or watcher.is_paused:
        yield
        return
    watcher.is_paused = True
    try:
        yield
    finally:
        watcher.is_paused = False


def follow_now() -> int:
    """Applies the latest decision, and gives the number of threads."""
    if _current.watcher:
        _current.watcher.apply()
    return torch.get_num_threads()


def most_threads() -> int:
    """The ceiling, whatever the load is now."""
    return _current.watcher.count.ceiling if _current.watcher else torch.get_num_threads()


def free_share() -> float:
    """The share of its cores that other processes have left to this run so far."""
    return _current.watcher.count.free_share if _current.watcher else 1.0


class FollowingSession(Generic[Given, Result]):
    """A runtime fixes its threads when it opens a session, so this opens the session again when the count changes."""

    def __init__(self, open_with: Callable[[int], Callable[[Given], Result]]) -> None:
        self._open_with = open_with
        self._open(follow_now())

    def __call__(self, given: Given) -> Result:
        threads = follow_now()
        if threads != self._threads and time.monotonic() >= self._kept_until:
            del self._run  # Two sessions of a large model might not fit into memory.
            self._open(threads)
        return self._run(given)

    def _open(self, threads: int) -> None:
        start = time.monotonic()
        self._run, self._threads = self._open_with(threads), threads
        self._kept_until = start + _SESSION_LIFE * (time.monotonic() - start)
