"""Do the reading in other processes, ahead of its use and in order."""

import gc
import multiprocessing
import os
import shutil
from collections.abc import Callable, Generator, Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from slimgate.core.base.errors import InputError
from slimgate.core.base.hardware import usable_cores
from slimgate.core.base.progress import log
from slimgate.core.config.section import Auto

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_AUTOMATIC = 16  # Each costs memory and the time to start it, in every pass.
_AHEAD = 2  # Batches for each worker.
_SHARED_MEMORY = Path("/dev/shm")


def count_workers(setting: int | Auto, device: str) -> int:
    """`device` is the kind that computes on the batches. A CPU needs its cores for that."""
    if multiprocessing.current_process().daemon:
        if setting not in ("auto", 0):
            raise InputError("data.workers must be 0 in a daemonic process, such as a Pool's, which may start none.")
        return 0
    if setting != "auto":
        return setting
    return min(_MOST_AUTOMATIC, usable_cores() - 1) if device == "cuda" else 0


def in_workers(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int, result_bytes: int, pin: bool
) -> Generator[Result, None, None]:
    """Maps `work` over the jobs in worker processes.

    The workers start with the first result that is asked for, and end when the generator is closed.
    """
    if not (workers := workers and _fit_shared_memory(workers, result_bytes)):
        yield from map(work, jobs)
        return
    loader = DataLoader(
        _Work(work),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=lambda result: result,
        pin_memory=pin,
        worker_init_fn=_settle,
        # Any other way to start them runs the user's script again, unless it has a `__main__` guard.
        multiprocessing_context="fork",
        generator=torch.Generator(),  # Or the loader would draw from the generator that training uses.
        prefetch_factor=_AHEAD,
    )
    results = _start(loader)
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # Its finalizer would wait for any traceback that refers to it.


class _Work(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._work = work

    def __getitem__(self, job: Any) -> Any:
        try:
            return self._work(job)
        except InputError as error:  # The loader would bury its message in a traceback.
            return error


def _start(loader: DataLoader[Any]) -> Any:
    """A worker must never collect what it inherits: freeing a CUDA tensor there would crash it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return iter(loader)
    finally:
        if collecting:
            gc.enable()


def _settle(_: int) -> None:
    gc.freeze()
    gc.enable()


def _fit_shared_memory(workers: int, result_bytes: int) -> int:
    """Results travel through it. A container has 64 MB unless told otherwise, and a worker dies when that is full."""
    if not _SHARED_MEMORY.is_dir():
        return workers
    room = shutil.disk_usage(_SHARED_MEMORY).free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # Beside those that wait, the reading process holds the batch in use and the one before.
    fitting = max(0, (room // result_bytes - 2) // _AHEAD)
    if fitting < workers:
        _warn_once(fitting, workers)
    return min(workers, fitting)


@cache
def _warn_once(fitting: int, workers: int) -> None:
    log.warning(
        "%s has room for the batches of %d of the %d workers, so only those start. Enlarge it, as with --shm-size.",
        *(_SHARED_MEMORY, fitting, workers),
    )
