"""The one timer. It runs two models in alternation, so that a busy machine slows both alike."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

_WARMUP_CALLS = 3
_PAIRS_PER_SESSION = 30
# Very fast models get more pairs than were asked for, because one short moment is no fair sample.
_LEAST_SECONDS_PER_PAIR = 0.004
_RESAMPLES = 1000


class Runner(Protocol):
    """A loaded model whose input already lies on its device."""

    def run(self) -> None: ...

    def synchronize(self) -> float | None:
        """Waits for the last call. Gives its seconds, if the device has a clock of its own."""


@dataclass(frozen=True)
class Comparison:
    """Milliseconds per call, as (session, pair)."""

    baseline: np.ndarray
    candidate: np.ndarray
    waited: float = 0.0  # The share of their time in which the calling thread was on no core.

    @property
    def speedup(self) -> float:
        return float(np.median(self.baseline / self.candidate))

    def speedup_interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval. Sessions are resampled too, because each has its own memory layout."""
        ratios = self.baseline / self.candidate
        rng = np.random.default_rng(0)
        sessions = rng.integers(len(ratios), size=(_RESAMPLES, len(ratios), 1))
        pairs = rng.integers(ratios.shape[1], size=(_RESAMPLES, *ratios.shape))
        low, high = np.quantile(np.median(ratios[sessions, pairs], axis=(1, 2)), [0.025, 0.975])
        return float(low), float(high)


def compare(
    open_baseline: Callable[[], Runner],
    open_candidate: Callable[[], Runner],
    pairs: int,
    clock: Callable[[], float] = time.perf_counter,
    thread_clock: Callable[[], float] = time.thread_time,
) -> Comparison:
    def time_call(runner: Runner) -> float:
        start = clock()
        runner.run()
        return runner.synchronize() or clock() - start

    sessions = math.ceil(pairs / _PAIRS_PER_SESSION)
    per_session = None
    seconds, on_core, in_all = [], 0.0, 0.0
    for _ in range(sessions):
        runners = open_baseline(), open_candidate()
        warmup = [sum(map(time_call, runners)) for _ in range(_WARMUP_CALLS)]
        per_session = per_session or math.ceil(pairs / sessions * max(1, _LEAST_SECONDS_PER_PAIR / min(warmup)))
        thread_start, start = thread_clock(), clock()
        seconds.append([[time_call(runner) for runner in runners] for _ in range(per_session)])
        in_all, on_core = in_all + clock() - start, on_core + thread_clock() - thread_start
        del runners
    milliseconds = 1000 * np.array(seconds)
    return Comparison(milliseconds[..., 0], milliseconds[..., 1], waited=max(0.0, 1 - on_core / in_all))
