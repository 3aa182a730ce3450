"""The stages from a latency profile to a student that meets the target."""

import math
from pathlib import Path
from typing import get_args

from slimgate.core.base.errors import InputError
from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.loops import FinetuneConfig, RefitConfig, SearchConfig
from slimgate.core.config.recipe import FormConfig, FormKind, ImportanceConfig, ProbeConfig, QuantizeConfig, Target
from slimgate.core.data.dataset import TrainingData
from slimgate.core.distributed.launch import on_ranks
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.latency_profile import LatencyProfile, make_probe
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.models.memory_needs import check_training_memory, why_untrainable
from slimgate.core.precision.shipping import ship
from slimgate.core.pruning import search
from slimgate.core.pruning.planner import Planner
from slimgate.core.pruning.refit import refit_if_better
from slimgate.core.pruning.solver import Landing, estimate_drop, lowest_budget, tighten
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.training import distill
from slimgate.core.training.loop import count_steps

_TRIAL_STEPS_SHARE = 0.1
_CLEARLY_INSIDE = 0.85
_UNTIMED = ProbeConfig(enabled=False)


def choose_target(
    teacher: Bundle,
    data: TrainingData,
    profile: LatencyProfile,
    max_drop: float | None,
    importance: ImportanceConfig,
    refit: RefitConfig,
    finetune: FinetuneConfig,
    quantize: QuantizeConfig,
    form: FormConfig | None = None,
    max_perplexity_rise: float | None = None,
) -> Target:
    """The highest speed-up at which a trial cut keeps the limit. The real run trains longer: that is the margin."""
    if why := why_untrainable(teacher.model, (feed := Feed(data, teacher)).device):
        log.warning("%s So nothing is pruned.", why)
        return Target(speedup=1)
    planner, judge = Planner(teacher, feed, profile, _kinds(form), importance, _UNTIMED, refit), Judge(teacher, feed)
    finetuning = finetune.model_copy(update={"steps": int(_TRIAL_STEPS_SHARE * count_steps(finetune, feed))})

    def drop_at(budget: float) -> float:
        trial, _ = distill.finetune(teacher, planner.choose(Target(speedup=1 / budget), 1).cut, feed, finetuning)
        shipped = ship(trial, profile.precision, feed, quantize)
        scores = judge.score_file(shipped, profile.workload.runtime, profile.workload.device)
        drop = max(estimate_drop(scores), scores.largest_drop)
        log.info("A trial at %.2f× loses %.1f points.", 1 / budget, drop)
        return drop if max_perplexity_rise is None or scores.perplexity_rise <= max_perplexity_rise else math.inf

    unpruned = min(1.0, profile.cost(teacher.structure.fractions({})))
    budget = lowest_budget(drop_at, min(profile.floor, unpruned), unpruned, 100 if max_drop is None else max_drop)
    if budget is None:
        log.info("No trial keeps the limit, so nothing is pruned.")
    return Target(speedup=1 / budget if budget else 1)


def build_gated_student(
    teacher: Bundle,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    config: ImportanceConfig,
    form: FormConfig | None = None,
    probes: ProbeConfig = _UNTIMED,
    refit: RefitConfig = RefitConfig(),  # noqa: B008  It is frozen.
) -> GatedStudent:
    """Without `form`, the student keeps the teacher's. With it, `lagrangian_train` needs its `teacher`."""
    budget = profile.budget(target)
    if budget == 1 or _precision_is_enough(teacher, profile, target, probes):
        log.info("The target is met in %s with nothing pruned.", profile.precision.name)
        return GatedStudent(teacher, {}, profile.cost)
    check_training_memory(teacher.model, (feed := Feed(data, teacher)).device)
    planner = Planner(teacher, feed, profile, _kinds(form), config, probes, refit)
    if budget < profile.floor:
        profile.check_reachable(target, planner.floor())
    return planner.choose(target).student


def _precision_is_enough(teacher: Bundle, profile: LatencyProfile, target: Target, probes: ProbeConfig) -> bool:
    """A close case is measured."""
    budget, predicted = profile.budget(target), profile.cost(teacher.structure.fractions({}))
    if predicted <= _CLEARLY_INSIDE * budget:
        return True
    is_close = probes.enabled and profile.precision.name != "fp32" and _CLEARLY_INSIDE * predicted <= budget
    return is_close and make_probe(teacher, profile, target)({}, probes.pairs) <= Landing(budget, probes).slowest


def _kinds(form: FormConfig | None) -> list[FormKind]:
    return [] if form is None else list(get_args(FormKind)) if form.kinds == "auto" else form.kinds


@on_ranks
def lagrangian_train(
    gated: GatedStudent,
    data: TrainingData,
    profile: LatencyProfile,
    target: Target,
    config: SearchConfig,
    probes: ProbeConfig,
    teacher: Bundle | None = None,
    checkpoint: Path | None = None,
) -> tuple[GatedStudent, Journal]:
    if teacher is None and gated.bundle.spec.form:
        raise InputError("This gated student has a form of its own, so lagrangian_train needs the teacher too.")
    teacher, budget = teacher or gated.bundle, Landing(profile.budget(target), probes).aim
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
    if gated.logits:
        probe = make_probe(teacher, profile, target, base) if probes.enabled else None
        limits = gated.limits(profile.pruning)
        plan, journal = tighten(gated.logits, gated.cost, profile.budget(target), limits, probe, probes)
    journal = journal.model_copy(update={"shortcuts": gated.shortcuts})
    if base.structure.removes_nothing(plan) and not base.spec.form:
        return teacher.pruned(plan), journal
    return refit_if_better(teacher, base.pruned(plan), data, config, journal, base)
