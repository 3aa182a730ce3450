"""The one timer. It runs two models in alternation, and counts only what other work on the machine has not spoilt."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, cycle

import numpy as np

from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.hardware import identify_hardware, pick_device, yield_gpu_memory
from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.base.process_memory import page_out
from slimgate.core.base.threads import fixed_threads
from slimgate.core.config.recipe import Workload
from slimgate.core.data.sequences import SequenceRules
from slimgate.core.measure.host import Host
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.gguf.writing import write_gguf
from slimgate.core.runtimes.quantize import PrecisionPlan, nearest_grids
from slimgate.core.runtimes.rebuilt.graphs import write_graphs
from slimgate.core.runtimes.rebuilt.parts import draft_parts
from slimgate.core.runtimes.runtime import Runner, find_runtime
from slimgate.core.runtimes.smooth_quant import drafted
from slimgate.core.structure.layers import Rebuilt
from slimgate.core.tasks.plugin import Arrays

BUSY_ABOVE = 0.2
_WARMUP_CALLS = 3
_PAIRS_PER_SESSION = 30
# Very fast models get more pairs than were asked for, because one short moment is no fair sample.
_LEAST_SECONDS_PER_PAIR = 0.004
_QUICK_PAIR_SECONDS = 0.02
_RESAMPLES = 1000
_LENGTHS = 20
_TOLERANCE, _ROUGH_TOLERANCE = 0.05, 0.15
_WAKING_SECONDS = 2e-4  # A sleeping thread waits up to so long for a core, even for an idle one.
_TICKS_SECONDS = 0.03
_PATIENCE_SECONDS, _FEWEST_REPEATS = 60, 3
_CACHED_BYTES = 64 * 2**20
_VERDICT_SECONDS, _PROBE_SECONDS = 60.0, 10.0
_LONGEST_REST = 6  # A rest lasts at most as long as so many pairs.


@dataclass(frozen=True)
class Comparison:
    """Milliseconds per call, as (session, pair)."""

    baseline: np.ndarray
    candidate: np.ndarray
    disturbed: float = 0.0  # The share of pairs that waited for a core, in the worst session.
    percentile: int = 50  # The latency at this percentile counts.
    is_spread: bool = False  # Whether its sessions were spread over time, to meet the machine in several states.

    @property
    def baseline_ms(self) -> float:
        return float(np.percentile(self.baseline, self.percentile))

    @property
    def speedup(self) -> float:
        return float(self._ratio(self.baseline, self.candidate))

    def _ratio(self, baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        """Pairs cancel a machine's drift, but the slow calls of two models do not come in pairs."""
        if self.percentile == 50:
            return np.median(baseline / candidate, axis=(-2, -1))
        return np.divide(*(np.percentile(x, self.percentile, axis=(-2, -1)) for x in (baseline, candidate)))

    def speedup_interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval. Sessions are resampled too, because each has its own memory layout.

        That of a spread timing also covers the speed-ups of single sessions, as a later timing may meet any of them.
        """
        rng, shape = np.random.default_rng(0), self.baseline.shape
        drawn = (
            rng.integers(shape[0], size=(_RESAMPLES, shape[0], 1)),
            rng.integers(shape[1], size=(_RESAMPLES, *shape)),
        )
        low, high = np.quantile(self._ratio(self.baseline[drawn], self.candidate[drawn]), [0.025, 0.975])
        if self.is_spread:
            by_session = self._ratio(self.baseline[:, None], self.candidate[:, None])
            low, high = min(low, np.quantile(by_session, 0.05)), max(high, np.quantile(by_session, 0.95))
        return float(low), float(high)

    def is_steady(self, tolerance: float) -> bool:
        """Other work also shares the caches, which no clock shows. So on a busy machine the ratios must agree."""
        return self.disturbed <= BUSY_ABOVE or np.ptp(self.speedup_interval()) <= 2 * tolerance * self.speedup


def compare(
    open_pair: Callable[[], list[Runner]],
    workload: Workload,
    pairs: int,
    host: Host,
    is_slow: bool = False,
    least_seconds: float = 0.0,
) -> Comparison:
    """`open_pair` loads both afresh, and gives their runners in turn for each shape. If `is_slow`, one call warms up.

    Sessions are added until `least_seconds` have passed. Raises `Withheld` if the machine stays too busy.
    """
    wanted, size = math.ceil(pairs / _PAIRS_PER_SESSION), 0
    # Who asks for under one session, as the profile does for each of its many plans, wants a rough figure.
    tolerance = _TOLERANCE if pairs >= _PAIRS_PER_SESSION else _ROUGH_TOLERANCE
    sessions: list[list[list[float]]] = []
    repeats: list[float] = []  # Their seconds.
    disturbed, failures, began = 0.0, 0, host.now()
    with ExitStack() as precedence:
        while len(repeats) < _FEWEST_REPEATS or sum(repeats) < _PATIENCE_SECONDS:
            start, session = host.now(), _Session(open_pair(), workload, host, is_slow)
            size = size or math.ceil(pairs / wanted * max(1, _LEAST_SECONDS_PER_PAIR / session.fastest_pair))
            size += -size % session.shapes
            # If precedence did not help, a CPU quota may be the cause, and rests let that refill.
            timed, share = session.time(size, rest=min(max(0, failures - 1), _LONGEST_REST))
            del session
            if share > BUSY_ABOVE >= disturbed:
                precedence.enter_context(host.precedence())
            disturbed, failures = max(disturbed, share), failures + (not timed)
            sessions += [timed] if timed else []
            is_complete = len(sessions) >= wanted and host.now() - began >= least_seconds
            if is_complete:
                milliseconds = 1000 * np.array(sessions)
                comparison = Comparison(milliseconds[..., 0], milliseconds[..., 1], disturbed, workload.percentile)
                if comparison.is_steady(tolerance):
                    return replace(comparison, is_spread=least_seconds > 0)
            if not timed or is_complete:
                repeats.append(host.now() - start)
    raise Withheld(
        f"The machine is too busy to time on: other work, or a CPU quota, disturbed it for {sum(repeats):.0f} s."
    )


class _Session:
    def __init__(self, runners: list[Runner], workload: Workload, host: Host, is_slow: bool) -> None:
        self._workload, self._host = workload, host
        # One thread's CPU time is its latency on a core of its own. That of several says nothing of how they overlap.
        self._by_cpu_time = (workload.device, workload.threads) == ("cpu", 1) and host.has_fine_cpu_clock
        self._off_core = self._in_calls = 0.0
        self.shapes, self._turns = len(runners) // 2, cycle(zip(runners[::2], runners[1::2], strict=True))
        self.fastest_pair = math.inf  # The warm-up finds it.
        self._gpu_load_before = self._gpu_load()
        warm_up = 1 if is_slow else max(_WARMUP_CALLS, self.shapes)
        self.fastest_pair = min(sum(self._pair(0)[0]) for _ in range(warm_up))

    def time(self, size: int, rest: int) -> tuple[list[list[float]], float]:
        """The seconds of `size` pairs, or of none if most were spoilt, and the share that was disturbed."""
        kept: list[list[float]] = []
        calm: list[bool] = []
        last: list[float] = []
        self._off_core = self._in_calls = 0.0
        while len(kept) < size and len(calm) - len(kept) <= 12 + 4 * len(kept):
            seconds, is_calm = self._pair(rest)
            calm.append(is_calm)
            if self._by_cpu_time:
                kept.append(seconds)
            elif calm[-2:] == [True, True]:  # A thread's wait is booked when it ends, which may be a pair later.
                kept.append(last)
            last = seconds
        # A clock that counts in ticks says nothing of one pair, but is right about a session.
        coarse = self._workload.device == "cpu" and not self._host.has_fine_cpu_clock
        if coarse and self._off_core > _TOLERANCE * self._in_calls + _TICKS_SECONDS:
            return [], 1.0
        if (load := max(self._gpu_load_before, self._gpu_load())) > BUSY_ABOVE:
            return [], load
        return kept if len(kept) == size else [], 1 - sum(calm) / len(calm)

    def _gpu_load(self) -> float:
        """It is read only before and after a session, as its pauses would let the card and the core cool down."""
        if self._workload.device == "cpu":
            return 0.0
        load = self._host.gpu_load()
        # A core that wakes late can make an idle card look busy, so a high reading must be confirmed.
        return self._host.gpu_load() if load > BUSY_ABOVE else load

    def _pair(self, rest: int) -> tuple[list[float], bool]:
        host, workload, runners = self._host, self._workload, next(self._turns)
        if rest:  # Or the baseline alone would pay for waking the cores.
            self._call(runners[1])
        waited = 0.0 if self._by_cpu_time else host.waited()
        if not self._by_cpu_time and self.fastest_pair < _QUICK_PAIR_SECONDS:
            # That reading slows the next call of a quick model by up to a quarter, so one pair is not timed.
            for runner in runners:
                self._call(runner)
        walls, on_core = zip(*map(self._call, runners), strict=True)
        if rest:
            host.sleep(rest * sum(walls))
        waited = 0.0 if self._by_cpu_time else abs(host.waited() - waited)
        # A quota stops threads without queueing them, so only the CPU clock shows it. Beside a GPU a thread may sleep.
        stopped = sum(walls) - sum(on_core) if workload.device == "cpu" and host.has_fine_cpu_clock else 0.0
        is_calm = max(waited, stopped) <= _TOLERANCE * min(walls) + _WAKING_SECONDS * workload.threads
        return list(on_core if self._by_cpu_time else walls), is_calm

    def _call(self, runner: Runner) -> tuple[float, float]:
        start, cpu_start = self._host.now(), self._host.cpu_time()
        runner.run()
        on_device = runner.synchronize()
        on_core, wall = self._host.cpu_time() - cpu_start, self._host.now() - start
        self._off_core, self._in_calls = self._off_core + wall - on_core, self._in_calls + wall
        return on_device or wall, on_core


def check_workload(workload: Workload) -> None:
    pick_device(workload.device)
    find_runtime(workload.runtime).check_installed()
    if workload.threads > (cores := identify_hardware().cores):
        raise InputError(f"workload.threads is {workload.threads}, but this machine has {cores} cores to time on.")


def timed_inputs(spec: ModelSpec, workload: Workload) -> Arrays:
    if isinstance(rules := spec.preprocessing, SequenceRules):
        return rules.request(rules.usual_size if workload.percentile == 50 else rules.timed_sizes[-1])
    return spec.task.timed_inputs(spec.preprocessing.example(workload.batch_size), workload).arrays()


def timed_requests(spec: ModelSpec, workload: Workload) -> list[Arrays]:
    """One of the full size, or several that are as long as the data's batches would be."""
    if isinstance(rules := spec.preprocessing, SequenceRules):
        # The longest comes first, so that the warm-up takes all the memory that the others need.
        return [rules.request(size) for size in reversed(rules.timed_sizes)]
    whole = timed_inputs(spec, workload)
    if workload.lengths == "fixed":
        return [whole]
    if not (known := getattr(spec.preprocessing, "lengths", None)):
        raise InputError("workload.lengths is data, and only a run with that setting measures those.")
    # A batch is padded to its longest text. Neighbours differ, as requests do.
    shares = ((7 * np.arange(_LENGTHS) % _LENGTHS + 0.5) / _LENGTHS) ** (1 / workload.batch_size)
    lengths = np.quantile(known, shares, method="nearest")
    return [{name: _with_length(x, length) if x.ndim > 1 else x for name, x in whole.items()} for length in lengths]


def _with_length(tokens: np.ndarray, length: int) -> np.ndarray:
    """A text may be longer than the workload's own length, and then the tokens are repeated."""
    return np.ascontiguousarray(tokens[:, np.arange(length) % tokens.shape[1]])


def time_against(
    baseline: Bundle | Stored,
    candidate: Bundle | Stored,
    workload: Workload,
    pairs: int,
    other: Workload | None = None,
    *,
    is_verdict: bool = False,
) -> Comparison:
    """The candidate may have an `other` workload, in another runtime.

    A whole request can take seconds. So only a verdict times all lengths, and the search a few at the percentile.
    """
    yield_gpu_memory()
    for bundle in (baseline, candidate):
        if isinstance(bundle, Bundle) and bundle.spec.architecture.compact:
            for weight in bundle.model.parameters():  # They are idle now, and the two sessions need their room.
                page_out(weight.data_ptr(), weight.nbytes)
    other, requests = other or workload, timed_requests(candidate.spec, workload)
    if (is_slow := candidate.spec.task.writes_text) and not is_verdict:
        requests, pairs = [timed_inputs(candidate.spec, workload)], _count_brief_pairs(candidate.spec)

    def open_pair() -> list[Runner]:
        first = find_runtime(workload.runtime).runners(baseline, workload, requests)
        # Two sessions of a large model might not fit.
        second = first if baseline is candidate else find_runtime(other.runtime).runners(candidate, other, requests)
        return list(chain.from_iterable(zip(first, second, strict=True)))

    with fixed_threads():
        return compare(
            open_pair, workload, pairs, Host(), is_slow, spread_seconds(baseline, workload, pairs, is_verdict)
        )


def spread_seconds(baseline: Bundle | Stored, workload: Workload, pairs: int, is_verdict: bool) -> float:
    """Decoding reads every weight for one token, so it shares the memory's speed with all neighbours."""
    outgrows_cache = baseline.file is not None and baseline.file.size > _CACHED_BYTES
    if (workload.phase, workload.device) != ("decode", "cpu") or not outgrows_cache:
        return 0.0
    if is_verdict:
        return _VERDICT_SECONDS
    return _PROBE_SECONDS if pairs >= _PAIRS_PER_SESSION else 0.0


def _count_brief_pairs(spec: ModelSpec) -> int:
    """A decoder is bound by memory, which neighbours share, so its time varies more than an encoder's alone."""
    return 5 if getattr(spec.preprocessing, "generation", None) else 2


def export_for_timing(bundle: Bundle, plan: PrecisionPlan, runtime: str = "onnxruntime") -> Bundle:
    if isinstance(bundle.model, Rebuilt):
        return write_graphs(bundle, plan, draft_parts(bundle.model, plan))
    if runtime == LLAMA_CPP:
        plan = plan.model_copy(update={"runtime": runtime})
        return write_gguf(bundle, plan.name, nearest_grids(bundle, plan) if plan.packs else {})
    # Calibration ranges do not change the latency, so one random input will do.
    draft = find_runtime(runtime).export(export_onnx(drafted(bundle, plan), plan.tuning), plan, [bundle.example(1)])
    return replace(draft, model=bundle.model)
