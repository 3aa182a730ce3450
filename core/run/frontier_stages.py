"""The stages that answer "how fast, at what loss?" with no training."""

import math
from pathlib import Path

from slimgate.core.base.progress import log
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import FormConfig, ImportanceConfig, ProbeConfig, QuantizeConfig, Target
from slimgate.core.data.dataset import TrainingData
from slimgate.core.measure.frontier import LEAST_GAIN, Candidate, Frontier
from slimgate.core.measure.latency_profile import LatencyProfile
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.memory_needs import why_untrainable
from slimgate.core.precision.survey import Bench
from slimgate.core.pruning.planner import UNTIMED, Planner
from slimgate.core.pruning.views import Views
from slimgate.core.runtimes.quantize import PrecisionPlan

_CUTS = 4  # So many lie between the precision alone and the top speed, evenly in ratio.
_TOP_SPEEDUP, _LEAST_RANGE = 6.3, 2.0
_BRIEF_PROBES = ProbeConfig(pairs=12, attempts=1)  # A cut need not land on any certain speed.
_SHY_OF_FLOOR = 0.9  # An aim at the smallest allowed model's own speed could be out of reach by noise.
_USABLE_DROP = 5.0  # This is in points. Past the top speed, cuts go on only while they lose less.


def explore_cuts(
    teacher: Bundle,
    data: TrainingData,
    frontier: Frontier,
    profile: LatencyProfile,
    importance: ImportanceConfig,
    refit: RefitConfig,
    quantize: QuantizeConfig,
    form: FormConfig,
    is_timed: bool = True,
    importance_file: Path | None = None,
) -> Frontier:
    """Adds the teacher itself, and a cut with one refit round at each of several speeds.

    Unless the planning `is_timed`, it goes by the cost model alone. Each cut's file is timed either way.
    """
    precision = profile.precision
    bench = Bench(teacher, data, profile.workload, quantize, frontier.full)
    found = [bench.measure(teacher, frontier.full)]
    alone = next((x for x in (*found, *frontier.candidates) if x.precision.is_like(precision)), None)
    if alone is None:  # The survey had postponed this precision.
        found.append(alone := bench.measure(teacher, precision))
    if not teacher.structure.sites and "resolution" in form.kinds:
        return frontier.with_candidates(found + _smaller_images(teacher, bench, precision))
    if data.shortcuts_only or not teacher.structure.sites:
        return frontier.with_candidates(found)
    if why := why_untrainable(teacher.model, bench.feed.device):
        log.warning("%s So nothing is pruned.", why)
        return frontier.with_candidates(found)

    probes = _BRIEF_PROBES if is_timed else UNTIMED
    planner = Planner(teacher, bench.feed, profile, form, importance, probes, refit, importance_file)
    reachable = 1 / planner.floor()
    top = min(reachable, max(_TOP_SPEEDUP, _LEAST_RANGE * alone.speedup))
    step = max(LEAST_GAIN, (top / alone.speedup) ** (1 / _CUTS))
    last: Candidate = alone
    for number in range(1, 1 + math.floor(math.log(reachable / alone.speedup, step) + 1e-9)):
        if number > _CUTS and last.scores.likely_drop > _USABLE_DROP:
            break
        cut = planner.choose(Target(speedup=max(1.0, alone.speedup * step**number)), trials=1).cut
        found.append(last := bench.measure(cut, precision))
    return frontier.with_candidates(found)


def _smaller_images(teacher: Bundle, bench: Bench, precision: PrecisionPlan) -> list[Candidate]:
    """Measures smaller images for a teacher that cannot be cut. The sizes fall until one loses too much."""
    views, found = Views(teacher, bench.feed, bench.judge), []
    for size in views.ladder():
        found.append(candidate := bench.measure(teacher.formed(views[size].form), precision))
        if len(found) >= _CUTS and candidate.scores.likely_drop > _USABLE_DROP:
            break
    return found


def choose_target(frontier: Frontier, profile: LatencyProfile, limits: Target) -> Target:
    """The speed-up at which an untrained cut would reach the quality limit. All that training wins back is margin."""
    # The student is pruned in one precision, so what the others gain says nothing of it.
    alike = [x for x in frontier.candidates if x.is_teacher or x.precision.is_like(profile.precision)]
    # The profile knows only narrower layers, and a smaller image may be faster than any of those.
    reachable = max(1 / profile.floor, *(candidate.speedup for candidate in alike if not candidate.plan))
    speedup = min(Frontier(full=frontier.full, candidates=alike).speedup_inside(limits), _SHY_OF_FLOOR * reachable)
    unpruned = [x.speedup for x in frontier.candidates if x.is_unpruned and x.keeps_limit(limits)]
    if speedup < LEAST_GAIN * max([1.0, *unpruned]):
        log.info("No cut keeps the limit, so nothing is pruned.")
        return Target(speedup=1)
    log.info("Untrained, the limit is reached at about %.2f×, so that is the aim.", speedup)
    return Target(speedup=speedup)
