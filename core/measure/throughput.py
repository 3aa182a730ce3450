"""Find the batch size that serves the most samples inside a limit on latency or memory."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from slimgate.core.base.figures import in_ms
from slimgate.core.base.progress import log
from slimgate.core.base.record import Record
from slimgate.core.config.options import ThroughputConfig
from slimgate.core.config.recipe import Workload
from slimgate.core.feeding.effort import Effort
from slimgate.core.measure.memory import peak_memory
from slimgate.core.measure.timer import time_against, timed_inputs
from slimgate.core.models.bundle import Bundle

_USUAL_MOST = 256


class Trial(Record):
    batch_size: int
    median_ms: float
    samples_per_second: float
    peak_memory_bytes: int


class Throughput(Record):
    HEADER: ClassVar = ("batch", "latency", "samples per second", "memory")

    trials: list[Trial]  # The last may be outside the limits.
    best: Trial | None

    def rows(self) -> Iterator[tuple[str, ...]]:
        for x in self.trials:
            memory = f"{x.peak_memory_bytes / 1e6:,.0f} MB"
            yield str(x.batch_size), in_ms(x.median_ms), f"{x.samples_per_second:,.1f}", memory

    def __str__(self) -> str:
        if self.best is None:
            return "no batch size is inside the limits"
        best = self.best
        return (
            f"{best.samples_per_second:,.1f} samples per second at batch {best.batch_size}, "
            f"in {in_ms(best.median_ms)} and {best.peak_memory_bytes / 1e6:,.0f} MB"
        )


def sweep_batch_sizes(shipped: Bundle, workload: Workload, config: ThroughputConfig) -> Throughput:
    def measure(batch_size: int) -> Trial:
        sized = workload.model_copy(update={"batch_size": batch_size})
        # First, as its process may run out of memory without taking this one along.
        memory = peak_memory(Path(folder), sized, timed_inputs(shipped.spec, sized))
        timed = time_against(shipped, shipped, sized, Effort.of_timing(shipped, sized).count("auto", 30, least=4))
        calls = np.concatenate([timed.baseline, timed.candidate])
        rate = 1000 * batch_size / calls.mean()
        return Trial(
            batch_size=batch_size, median_ms=np.median(calls), samples_per_second=rate, peak_memory_bytes=memory
        )

    with tempfile.TemporaryDirectory() as folder:
        shipped.save(Path(folder))
        return find_best(measure, config)


def find_best(measure: Callable[[int], Trial], config: ThroughputConfig) -> Throughput:
    """Doubles the batch until a limit is passed."""
    trials, inside, most = [], [], config.max_batch_size or _USUAL_MOST
    for size in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
        try:
            trial = measure(size)
        except MemoryError:
            log.warning("A batch of %d runs out of memory.", size)
            break
        trials.append(trial)
        limits = (trial.median_ms, config.max_latency_ms), (trial.peak_memory_bytes / 1e6, config.max_memory_mb)
        if any(limit and value > limit for value, limit in limits):
            break
        inside.append(trial)
    return Throughput(trials=trials, best=max(inside, key=lambda trial: trial.samples_per_second, default=None))
