"""Measure the ways to speed up a rebuilt model's files with no training, each on top of the best before it."""

import math
from typing import TYPE_CHECKING, Any

from slimgate.core.base.progress import log
from slimgate.core.config.recipe import FormKind, Precision
from slimgate.core.measure.frontier import Candidate, is_gain
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import FileShortcuts

if TYPE_CHECKING:
    from slimgate.core.precision.survey import Bench

FILE_SHORTCUTS: tuple[FormKind, ...] = ("window", "tokens", "shortlist")
_SHORTLISTS = (256, 64)
_RETIMED = 3
_KEPT_FRAMES = (0.75, 0.6, 0.5, 0.42, 0.35, 0.29, 0.24)
_DROP_PER_DOUBLING = 1.0  # This is in points. It is about what merging frames costs.
_USABLE_DROP = 1.0  # This is in points. Beyond it, pruning and training buy speed for less.


def rounded_plans(teacher: Bundle, full: PrecisionPlan) -> list[PrecisionPlan]:
    """An encoder is bound by its arithmetic, so only int8 speeds it up. A decoder is bound by reading its weights."""
    rules: Any = teacher.spec.preprocessing
    plans = [full.model_copy(update={"name": "int8", "by_token": True})]
    decoders: tuple[Precision, ...] = ("w8", "w4") if rules.generation else ()
    return plans + [full.model_copy(update={"name": name, "encoder": "int8"}) for name in decoders]


def survey_rebuilt(
    teacher: Bundle, bench: "Bench", full: PrecisionPlan, wanted: str, allowed: list[FormKind]
) -> list[Candidate]:
    """The best candidate is the one whose speed is worth most after its loss.

    1. int8 alone, which also finds the layers that must stay in float.
    2. Each precision of the decoder, with a short window.
    3. A shortlist, on the one of those that is best with it.
    4. The best so far with ever more frames merged, until too much is lost.
    """
    rules: Any = teacher.spec.preprocessing
    window = FileShortcuts(window=rules.kind == "whisper" and "window" in allowed)
    found: list[Candidate] = []

    def measure(plan: PrecisionPlan, **changes: Any) -> None:
        shortcuts = plan.shortcuts.model_copy(update=changes)
        found.append(bench.measure(teacher, plan.model_copy(update={"shortcuts": shortcuts})))

    def best() -> PrecisionPlan:
        return max(_usable(found), key=lambda x: _worth(x, x.speedup)).precision if found else full

    plans, spared = [plan for plan in rounded_plans(teacher, full) if wanted in ("auto", plan.name)], []
    if window and wanted in ("auto", "fp32"):
        measure(full, window=True)
    if plans and plans[0].name == "int8":
        found += bench.measure_precision(plans[0])
        spared = found[-1].precision.float_layers if found else []

    for plan in (plan.model_copy(update={"float_layers": spared, "shortcuts": window}) for plan in plans):
        if any(candidate.precision.is_like(plan) for candidate in found):
            continue
        # Four bits cost quality, so they are rounded only if a draft shows that they gain speed.
        if plan.name == "w4" and found and not is_gain(bench.draft_speedup(plan) / max(x.speedup for x in found)):
            log.info("A decoder in w4 is no faster here than one in 8 bits.")
            continue
        measure(plan)

    if rules.generation and "shortlist" in allowed:
        base = _best_under_a_shortlist(bench, found) if found else full
        for size in _SHORTLISTS:
            measure(base, shortlist=size)
    if rules.kind == "whisper" and "tokens" in allowed:
        base = best()
        for kept in _KEPT_FRAMES:
            measure(base, kept_frames=kept)
            if not _is_usable(found[-1]):
                break
    return found


def _best_under_a_shortlist(bench: "Bench", found: list[Candidate]) -> PrecisionPlan:
    """Much of what a precision gains may be in the head, which a shortlist replaces. So the fastest are timed again."""

    def worth(candidate: Candidate) -> float:
        shortcuts = candidate.precision.shortcuts.model_copy(update={"shortlist": _SHORTLISTS[0]})
        return _worth(candidate, bench.draft_speedup(candidate.precision.model_copy(update={"shortcuts": shortcuts})))

    fastest = sorted(_usable(found), key=lambda candidate: candidate.speedup)[-_RETIMED:]
    return (max(fastest, key=worth) if len(fastest) > 1 else fastest[0]).precision


def _worth(candidate: Candidate, speedup: float) -> float:
    """Gives the speed-up less the price of the drop, in doublings of speed."""
    return math.log2(speedup) - candidate.scores.expected_drop / _DROP_PER_DOUBLING


def _usable(found: list[Candidate]) -> list[Candidate]:
    """Gives the usable candidates, or all of them if none is usable."""
    return list(filter(_is_usable, found)) or found


def _is_usable(candidate: Candidate) -> bool:
    return candidate.scores.likely_drop <= _USABLE_DROP and not candidate.scores.has_more_endless
