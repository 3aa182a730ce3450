"""The stages from a latency profile to a student that meets the target."""

from pathlib import Path

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.loops import RefitConfig, SearchConfig
from slimgate.core.config.recipe import (
    FormConfig,
    ImportanceConfig,
    ProbeConfig,
    ProfileConfig,
    PruningConfig,
    Target,
    Workload,
)
from slimgate.core.data.dataset import TrainingData
from slimgate.core.distributed.launch import on_ranks
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure import latency_profile
from slimgate.core.measure.latency_profile import LatencyProfile, make_probe
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.memory_needs import check_training_memory
from slimgate.core.pruning import search
from slimgate.core.pruning.known import Known
from slimgate.core.pruning.planner import Planner
from slimgate.core.pruning.refit import refit_if_better
from slimgate.core.pruning.solver import Landing, tighten
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.runtimes.quantize import PrecisionPlan

_CLEARLY_INSIDE = 0.85


def profile_latency(
    teacher: Bundle,
    workload: Workload,
    precision: PrecisionPlan,
    config: ProfileConfig,
    pruning: PruningConfig,
    known: Known | None = None,
) -> LatencyProfile:
    """Other weights take the same time, so a champion's profile holds for a teacher that was only trained again."""
    if known and (profile := known.profile_for(precision)):
        log.info("The champion's latency profile still holds.")
        return profile
    return latency_profile.profile_latency(teacher, workload, precision, config, pruning)


def build_gated_student(
    teacher: Bundle,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    config: ImportanceConfig,
    form: FormConfig,
    probes: ProbeConfig,
    refit: RefitConfig,
    known: Known | None = None,
    importance_file: Path | None = None,
) -> GatedStudent:
    """Chooses the student's form, and puts gates on the units that it may lose."""
    budget = profile.budget(target)
    if data.shortcuts_only or not teacher.structure.sites:
        return _best_shortcut(teacher, data, profile, target, form, probes)
    if profile.precision.is_enough or budget == 1 or _precision_is_enough(teacher, profile, target, probes):
        log.info("The target is met in %s with nothing pruned.", profile.precision.name)
        return GatedStudent(teacher, {}, profile.cost)
    check_training_memory(teacher.model, (feed := Feed(data, teacher)).device)
    planner = Planner(teacher, feed, profile, form, config, probes, refit, importance_file)
    if known and (student := known.first_candidate(teacher, feed, profile, planner, refit)):
        return student
    if budget < profile.floor:
        profile.check_reachable(target, planner.floor())
    return planner.choose(target).student


def _best_shortcut(
    teacher: Bundle,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    form: FormConfig,
    probes: ProbeConfig,
) -> GatedStudent:
    """The largest image that meets the target, or else the teacher as it is. With no cost model, only timings tell."""
    if probes.enabled and profile.budget(target) < 1 and not _precision_is_enough(teacher, profile, target, probes):
        planner = Planner(teacher, Feed(data, teacher), profile, form, ImportanceConfig(), probes, RefitConfig())
        if trial := planner.shrink_image(target):
            return trial.student
    return GatedStudent(teacher, {}, profile.cost)


def _precision_is_enough(teacher: Bundle, profile: LatencyProfile, target: Target, probes: ProbeConfig) -> bool:
    """A close case is measured."""
    budget, predicted = profile.budget(target), profile.cost(teacher.structure.fractions({}))
    if predicted <= _CLEARLY_INSIDE * budget:
        return True
    is_close = probes.enabled and not profile.precision.is_exact and _CLEARLY_INSIDE * predicted <= budget
    return is_close and make_probe(teacher, profile, target)({}, probes.pairs) <= Landing(budget, probes).slowest


@on_ranks
def lagrangian_train(
    gated: GatedStudent,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    config: SearchConfig,
    probes: ProbeConfig,
    teacher: Bundle,
    checkpoint: Path | None = None,
) -> tuple[GatedStudent, Journal]:
    budget = Landing(profile.budget(target), probes).aim
    probe = make_probe(teacher, profile, target, gated.bundle) if probes.enabled and gated.logits else None
    feed, limits = Feed(data, teacher), gated.limits(profile.pruning)
    return search.lagrangian_train(gated, feed, budget, limits, config, probe, probes.every, checkpoint)


def export_pruned(
    teacher: Bundle,
    gated: GatedStudent,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    probes: ProbeConfig,
    config: RefitConfig,
) -> tuple[Bundle, Journal]:
    base, plan, journal = gated.bundle, gated.bundle.structure.keep_all(), Journal()
    if gated.as_cut:
        return base, gated.as_cut
    if gated.logits:
        probe = make_probe(teacher, profile, target, base) if probes.enabled else None
        limits = gated.limits(profile.pruning)
        plan, journal = tighten(gated.logits, gated.cost, profile.budget(target), limits, probe, probes)
    if base.structure.removes_nothing(plan) and not base.spec.form:
        return teacher.pruned(plan), journal
    return refit_if_better(teacher, base.pruned(plan), data, config, journal, base)
