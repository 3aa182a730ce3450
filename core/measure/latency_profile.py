"""Time pruned versions of the teacher on the user's workload, and fit a polynomial in the kept fractions to them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from scipy.optimize import nnls

from slimgate.core.base.errors import InputError
from slimgate.core.base.figures import in_ms
from slimgate.core.base.progress import log, track
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import ProfileConfig, PruningConfig, Target, Workload
from slimgate.core.config.section import Count
from slimgate.core.feeding.effort import Amounts, Effort, count_work, total
from slimgate.core.measure.timer import Comparison, export_for_timing, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan

Fraction = TypeVar("Fraction", float, torch.Tensor)

_MEASUREMENT_NOISE = 0.02
_TERM_SPREAD = 0.25  # How far one layer's efficiency may differ from the model-wide one.
_PRIOR_PULL = 0.02
_FEW_PAIRS = 6
_LEAST_EFFICIENCY = 0.2
_IDLE_FLOOR = 0.6  # The smallest plan has a few percent of the arithmetic, and often half of the launches.
# Takes a plan and a number of timed pairs. Gives latency as a share of the teacher's at fp32.
Probe = Callable[[Plan, Count], float]


class CostModel(Record):
    """Latency as a share of the teacher's at fp32. The term with no sites is what no pruning removes."""

    terms: list[tuple[tuple[str, ...], float]]
    prices: dict[str, float] = {}  # Of one unit of each kind of work, by which a model in another form is costed.

    def __call__(self, fractions: Mapping[str, Fraction]) -> Fraction:
        return sum(cost * math.prod(fractions[site] for site in sites) for sites, cost in self.terms)  # type: ignore

    def slopes(self, fractions: Mapping[str, float]) -> dict[str, float]:
        """The derivative with respect to each fraction."""
        slopes = dict.fromkeys(fractions, 0.0)
        for sites, cost in self.terms:
            for index, site in enumerate(sites):
                slopes[site] += cost * math.prod(fractions[other] for other in sites[:index] + sites[index + 1 :])
        return slopes

    def scaled(self, factor: float) -> "CostModel":
        terms = [(sites, cost * factor) for sites, cost in self.terms]
        return CostModel(terms=terms, prices={kind: price * factor for kind, price in self.prices.items()})

    def of(self, work: dict[str, Amounts]) -> "CostModel":
        """Makes a cost model for other work at the same prices."""
        costs = _priced(work, self.prices)
        return CostModel(terms=[(sites, cost) for sites, cost in costs.items() if cost], prices=self.prices)


def _priced(work: dict[str, Amounts], prices: dict[str, float]) -> Amounts:
    costs: Amounts = defaultdict(float)
    for kind, amounts in (work | {"fixed": {(): 1.0}}).items():
        for sites, amount in amounts.items():
            costs[sites] += prices.get(kind, 0.0) * amount
    return costs


def fit_cost_model(work: dict[str, Amounts], plans: list[dict[str, float]], latencies: list[float]) -> CostModel:
    """First one price for each kind of work, then a cautious correction for each layer."""
    measured = np.array(latencies)
    kinds: list[Amounts] = [*work.values(), {(): 1.0}]
    wholes = np.array([sum(amounts.values()) for amounts in kinds])
    # Rows are divided by the measurement, so the fit minimises relative error.
    design = np.array([[total(amounts, plan) for amounts in kinds] for plan in plans]) / wholes / measured[:, None]
    # The kinds are nearly collinear; a weak pull towards arithmetic keeps noise from choosing among them.
    prior = np.array([float(kind == "macs") for kind in [*work, "fixed"]])
    pull = _PRIOR_PULL * np.eye(len(kinds)) / measured.max()
    prices, _ = nnls(np.vstack([design, pull]), np.concatenate([np.ones(len(plans)), _PRIOR_PULL * prior]))

    by_kind = dict(zip([*work, "fixed"], (prices / wholes).tolist(), strict=True))
    costs = _priced(work, by_kind)
    shares = np.array([[total({sites: cost}, plan) for sites, cost in costs.items()] for plan in plans])
    shares /= measured[:, None]
    covariance = shares @ shares.T + (_MEASUREMENT_NOISE / _TERM_SPREAD) ** 2 * np.eye(len(plans))
    corrections = 1 + shares.T @ np.linalg.solve(covariance, 1 - shares.sum(1))
    corrected = np.maximum(corrections, _LEAST_EFFICIENCY) * list(costs.values())
    terms = [(sites, cost) for sites, cost in zip(costs, corrected.tolist(), strict=True) if cost]
    return CostModel(terms=terms, prices=by_kind)


class LatencyProfile(Record):
    workload: Workload
    precision: PrecisionPlan
    pruning: PruningConfig
    teacher_ms: float
    cost: CostModel
    floor: float  # The measured latency of the smallest allowed plan, as a share of the teacher's.

    def budget(self, target: Target) -> float:
        """The target as a share of the teacher's latency."""
        if target.latency_ms is not None:
            return target.latency_ms / self.teacher_ms
        assert target.speedup is not None
        return 1 / target.speedup

    def check_reachable(self, target: Target, floor: float) -> None:
        if self.budget(target) < min(1.0, floor):
            raise InputError(
                f"The target is out of reach. The smallest allowed model runs at {1 / floor:.2f}× "
                f"({in_ms(floor * self.teacher_ms)}) in {self.precision.name}. Ask for less, or lower "
                "pruning.min_keep or pruning.multiple."
            )


class Prober:
    """Times a plan as it would ship: the same exporter, precision, runtime and timer."""

    def __init__(
        self, teacher: Bundle, workload: Workload, precision: PrecisionPlan, base: Bundle | None = None
    ) -> None:
        """Plans cut `base`, which is the teacher in some form."""
        self._base = base or teacher
        self._workload = workload
        self._precision = precision
        self._baseline = export_baseline(teacher, workload.runtime, precision.baseline)

    def __call__(self, plan: Plan, pairs: int) -> Comparison:
        candidate = export_for_timing(self._base.pruned(plan), self._precision, self._workload.runtime)
        if not find_runtime(self._workload.runtime).runs_module:  # The cut weights need no room beside the sessions.
            candidate = replace(candidate, model=self._base.model)
        return time_against(self._baseline, candidate, self._workload, pairs)


def make_probe(teacher: Bundle, profile: LatencyProfile, target: Target, base: Bundle | None = None) -> Probe:
    prober = Prober(teacher, profile.workload, profile.precision, base)
    effort = Effort.of_timing(teacher, profile.workload)

    def probe(plan: Plan, pairs: Count) -> float:
        comparison = prober(plan, effort.count(pairs, usual=120, least=30))
        # A machine's speed drifts, and a ratio with it. The target has to hold in its worse moments too.
        slower = max(1.0, comparison.baseline_ms / profile.teacher_ms) if target.latency_ms else 1.0
        return slower / comparison.speedup_interval()[0]

    return probe


def profile_latency(
    teacher: Bundle, workload: Workload, precision: PrecisionPlan, config: ProfileConfig, pruning: PruningConfig
) -> LatencyProfile:
    if precision.is_enough or not teacher.structure.sites:
        return _unpruned_profile(teacher, workload, precision, pruning)
    limits = Limits(teacher.structure, pruning)
    rng, effort = np.random.default_rng(0), Effort.of_timing(teacher, workload)
    # The cost model needs as many plans, however long each request is.
    levels = np.linspace(0.2, 0.95, Effort(effort.share).count(config.plans, usual=24, least=8) - 2)
    pairs = effort.count(config.pairs, usual=16, least=6)
    plans = [limits.smallest_plan(), teacher.structure.keep_all(), *(limits.random_plan(rng, x) for x in levels)]
    prober = Prober(teacher, workload, precision)
    comparisons = [prober(plan, pairs) for plan in track(plans, "timing plans")]

    # So few calls say little of a p95. The probes correct the model to that.
    latencies = [1 / replace(comparison, percentile=50).speedup for comparison in comparisons]
    cost = fit_cost_model(count_work(teacher), [teacher.structure.fractions(plan) for plan in plans], latencies)
    floor = 1 / comparisons[0].speedup_interval()[1]  # Noise must not refuse a target.
    teacher_ms = float(np.median([comparison.baseline_ms for comparison in comparisons]))
    log.info("The teacher takes %.3g ms; narrower layers can reach %.1f× at most.", teacher_ms, 1 / floor)
    if workload.device == "cuda" and latencies[0] > _IDLE_FLOOR * latencies[1]:
        graphs_may_help = workload.runtime == "onnxruntime" and not workload.cuda_graphs
        log.warning(
            "This workload is too small for pruning to speed it up: the GPU waits for launches, and the smallest "
            "allowed model still takes %.0f%% of the unpruned one's time. Raise workload.batch_size%s.",
            100 * latencies[0] / latencies[1],
            ", or set workload.cuda_graphs=true" if graphs_may_help else "",
        )
    return LatencyProfile(
        workload=workload, precision=precision, pruning=pruning, teacher_ms=teacher_ms, cost=cost, floor=floor
    )


def _unpruned_profile(
    teacher: Bundle, workload: Workload, precision: PrecisionPlan, pruning: PruningConfig
) -> LatencyProfile:
    """Where nothing will be pruned, one plan is all there is to time."""
    timing = Prober(teacher, workload, precision)({}, _FEW_PAIRS)
    share = 1 / timing.speedup
    cost = CostModel(terms=[((), share)])
    return LatencyProfile(
        workload=workload, precision=precision, pruning=pruning, teacher_ms=timing.baseline_ms, cost=cost, floor=share
    )
