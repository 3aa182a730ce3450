"""Choose the precision that ships by measuring its speed and its damage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from slimgate.core.base.errors import InputError
from slimgate.core.base.journal import Shortcut
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import WEIGHTS_ONLY, Precision, QuantizeConfig, Target, Workload
from slimgate.core.data.dataset import TrainingData
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.timer import export_for_timing, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.effort import Effort
from slimgate.core.models.feed import Feed
from slimgate.core.precision.bits import choose_bits
from slimgate.core.precision.sensitivity import measure_sensitivity, rank_sensitivity
from slimgate.core.precision.shipping import ship
from slimgate.core.precision.tune import tune, tuned_full
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.structure.layers import weighted_layers, wide_head

_LEAST_GAIN = 1.05  # Less could be noise.
_CLEAR_MARGIN = 1.2
_TIMED_PAIRS = 30
_NEGLIGIBLE = 0.2  # Of a doubling. So little damage is not worth a search for sensitive layers.
_UNBEATABLE = 0.02  # And so little is not worth trying another precision.


def choose_precision(
    teacher: Bundle,
    data: TrainingData,
    wanted: str,
    target: Target,
    workload: Workload,
    config: QuantizeConfig,
    static: bool,
) -> PrecisionPlan:
    """The candidate whose speed is worth most after its damage, at the rate that pruning would charge for it."""
    full, free = tuned_full(teacher, workload), wanted == "auto"
    if not (free or find_runtime(workload.runtime).has_hardware_for(cast(Precision, wanted))):
        raise InputError(f"This CPU has no instructions for {wanted}. Use --precision fp32 or auto.")
    if not (lower := [x for x in draft_plans(teacher, workload, full, static)[1:] if free or x.name == wanted]):
        if wanted not in ("auto", "fp32"):
            raise InputError(f"This model has no {wanted} on this workload. Use another precision, or auto.")
        return full
    baseline = export_baseline(teacher, workload.runtime, full.baseline)
    needed = _needed_speedup(baseline, target, workload) if free else math.inf
    if needed <= 1:
        log.info("The teacher meets the target as it is, so it stays in fp32.")
        return full

    trials = _Trials(teacher, baseline, Feed(data, teacher), workload, config, target if free else None, needed)
    for plan in sorted(lower, key=lambda plan: plan.name != "w8"):  # That loses next to nothing, and may be enough.
        if trials.best_worth < math.log2(needed) - _UNBEATABLE:
            trials.try_precision(tune(teacher, plan, workload))
    if trials.best:
        return trials.with_reserve(trials.best)
    if not free:
        why = f"runs at {trials.speedup:.2f}×, which is no gain" if trials.speedup else "overflows in this model"
        decoding = ", or set workload.phase=decode" * (wanted in WEIGHTS_ONLY and workload.phase != "decode")
        raise InputError(f"{wanted} {why}. Use --precision fp32 or auto{decoding}.")
    log.info("That does not pay, so the model stays in fp32.")
    return trials.with_reserve(full.model_copy(update={"alone": trials.first}))


def draft_plans(
    teacher: Bundle, workload: Workload, full: PrecisionPlan | None = None, static: bool = False
) -> list[PrecisionPlan]:
    """One for each precision that this model can have on this machine, from fp32 down."""
    full, generates = full or PrecisionPlan.full(workload, teacher), wide_head(teacher.model) is not None
    by_token = generates and not static
    # A GPU's kernels bear all eight bits, whatever those of its host do.
    shared = {"static": static} | ({"levels": 127} if workload.tensorrt else {})
    plans = [full]
    # TensorRT has no scale for each token, and a language model does not bear one for all.
    lacking = ("int8",) * workload.tensorrt if generates else WEIGHTS_ONLY
    for name in filter(find_runtime(workload.runtime).has_hardware_for, workload.precisions[1:]):
        own = {"half": name in WEIGHTS_ONLY and workload.device == "cuda", "by_token": by_token and name == "int8"}
        plans += [full.model_copy(update=shared | own | {"name": name})] if name not in lacking else []
    return plans


@dataclass
class _Trials:
    teacher: Bundle
    baseline: Bundle
    feed: Feed
    workload: Workload
    config: QuantizeConfig
    target: Target | None  # None if the precision is given, and then fp32 is no rival.
    needed: float

    def __post_init__(self) -> None:
        self.best: PrecisionPlan | None = None
        self.best_worth = 0.0 if self.target else -math.inf
        self.first: Shortcut | None = None
        self._sufficient: list[tuple[float, PrecisionPlan]] = []  # With their damage.
        self.speedup = 0.0  # Of the last that did not overflow.
        self._price = self.config.kl_per_doubling * self.feed.task.pruning_price
        self._pairs = Effort.of_timing(self.teacher, self.workload).count("auto", _TIMED_PAIRS, least=8)

    def try_precision(self, plan: PrecisionPlan) -> None:
        if plan.packs:  # Rounding such a model well takes minutes, and a draft shows whether that can pay.
            self.speedup = self._draft_speedup(plan)
            if self.speedup < _LEAST_GAIN or self._gain(self.speedup) <= self.best_worth:
                log.info("%s runs at %.2f×, which does not pay.", plan.name, self.speedup)
                return
        for candidate in self._candidates(plan):
            # A module is cast as a whole.
            if self._ends_the_search(candidate) or find_runtime(self.workload.runtime).runs_module:
                return

    def with_reserve(self, chosen: PrecisionPlan) -> PrecisionPlan:
        """The price of pruning is only a guess, so the export compares its result with this."""
        ranked = (plan for _, plan in sorted(self._sufficient, key=lambda pair: pair[0]) if plan.name != chosen.name)
        return chosen.model_copy(update={"reserve": next(ranked, None)})

    def _candidates(self, plan: PrecisionPlan) -> Iterator[PrecisionPlan]:
        """Every layer rounded, and then the most sensitive 1, 2, 4… spared."""
        if plan.name == "w4":
            sizes = {name: layer.weight.numel() for name, layer in weighted_layers(self.teacher.model).items()}
            damage = measure_sensitivity(self.teacher, plan.name, self.feed)
            plan = choose_bits(plan, damage, sizes, self._draft_speedup, _LEAST_GAIN * self.needed, self._price)
        yield plan
        ranked, count = (
            [] if plan.name in (*WEIGHTS_ONLY, "bf16") else rank_sensitivity(self.teacher, plan.name, self.feed),
            1,
        )
        while count < len(ranked):
            yield plan.model_copy(update={"float_layers": ranked[:count]})
            count *= 2

    def _ends_the_search(self, plan: PrecisionPlan) -> bool:
        candidate, workload = ship(self.teacher, plan, self.feed, self.config), self.workload
        speedup = time_against(self.baseline, candidate, workload, self._pairs).speedup
        spared = f" with {len(plan.float_layers)} layers in float" if plan.float_layers else ""
        try:
            damage = Judge(self.teacher, self.feed).score_file(candidate, workload.runtime, workload.device)
        except FloatingPointError:
            log.info("%s%s overflows.", plan.name, spared)
            return False
        log.info("%s%s runs at %.2f× and is %.3f from the teacher in KL.", plan.name, spared, speedup, damage.kl)
        alone = damage.as_shortcut(f"{plan.name} alone{spared}", speedup)
        self.speedup, self.first = speedup, self.first or alone
        if speedup < _LEAST_GAIN:
            return True
        gain, loss = self._gain(speedup), damage.kl / self._price
        allowed = not self.target or self.target.allows(damage.largest_drop, damage.perplexity_rise)
        plan = plan.model_copy(update={"alone": alone})
        if allowed and gain - loss > self.best_worth:
            self.best, self.best_worth = plan, gain - loss
        if allowed and speedup >= _LEAST_GAIN * self.needed:
            self._sufficient.append((damage.kl, plan))
        # Sparing more layers only costs speed, so later candidates cannot gain more than this one.
        return gain <= self.best_worth or (allowed and loss < _NEGLIGIBLE)

    def _gain(self, speedup: float) -> float:
        return math.log2(min(speedup, self.needed))

    def _draft_speedup(self, plan: PrecisionPlan) -> float:
        draft = export_for_timing(self.teacher, plan, self.workload.runtime)
        return time_against(self.baseline, draft, self.workload, self._pairs).speedup


def _needed_speedup(baseline: Bundle, target: Target, workload: Workload) -> float:
    if target.latency_ms is None:
        return target.speedup or math.inf
    teacher_ms = time_against(baseline, baseline, workload, _TIMED_PAIRS).baseline_ms
    return float(_CLEAR_MARGIN * teacher_ms / target.latency_ms)
