"""What pruning can do for a model on a workload. It trains nothing, and needs no data."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.plugins import LLAMA_CPP, RUNTIMES, TASKS
from slimgate.core.base.progress import log, quiet
from slimgate.core.base.record import Record
from slimgate.core.base.threads import following_free_cores
from slimgate.core.config.recipe import Recipe, Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.feeding.effort import Effort
from slimgate.core.measure.latency_profile import profile_latency
from slimgate.core.measure.timer import check_workload, export_for_timing, time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.source import locate_teacher
from slimgate.core.precision.survey import draft_plans
from slimgate.core.pruning.checks import check_supported
from slimgate.core.run import stages
from slimgate.core.run.reading import describe_reading
from slimgate.core.runtimes.export import checked_in, export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.structure.layers import is_language_model
from slimgate.core.structure.limits import Limits
from slimgate.core.tasks.plugin import TeacherOptions, check_task

_SECTIONS = ("model", "workload", "pruning", "profile", "data")
_PAIRS = 30


class SiteSummary(Record):
    name: str
    kind: str
    units: int
    fewest: int
    time_share: float  # Of the teacher's latency, by the cost model: what would go with all of the site's units.


class Alternative(Record):
    """The unpruned model in another runtime or precision. Only a run can say what that does to its answers."""

    runtime: str
    precision: str
    speedup: float  # It is measured against fp32 in the workload's own runtime.


class Inspection(Record):
    sites: list[SiteSummary]
    left_whole: dict[str, str]
    workload: Workload
    teacher_ms: float
    best_speedup: float
    alternatives: list[Alternative]
    reading: list[str] = []  # How a run would read the data, if any was given.


@following_free_cores()
def inspect_model(model: str, settings: Mapping[str, Any]) -> Inspection:
    recipe = make_recipe({"model": {"id": model}, "data": {"path": "."}, "target": {"speedup": 1}}, settings)
    if unused := [key for key in settings if key.partition(".")[0] not in _SECTIONS]:
        raise InputError(f"{unused[0]} has no bearing on an inspection.")
    check_workload(recipe.workload)
    has_data = "data.path" in settings
    if not has_data and (unused := [key for key in settings if key.startswith("data.")]):
        raise InputError(f"{unused[0]} has no bearing on an inspection without --data.")
    teacher, reading = _teacher_for_data(recipe) if has_data else (_teacher_alone(recipe), [])
    profile = profile_latency(
        teacher, recipe.workload, PrecisionPlan.full(recipe.workload, teacher), recipe.profile, recipe.resolved_pruning
    )

    structure, cost = teacher.structure, profile.cost
    whole, sizes = structure.fractions({}), Limits(structure, recipe.resolved_pruning).sizes
    sites = [
        SiteSummary(
            name=site.name,
            kind=site.kind,
            units=site.size,
            fewest=sizes[site.name][0],
            time_share=1 - cost(whole | {site.name: 0.0}) / cost(whole),
        )
        for site in structure.sites
    ]
    return Inspection(
        sites=sorted(sites, key=lambda site: -site.time_share),
        left_whole=structure.left_whole,
        workload=teacher.spec.sized(recipe.workload),
        teacher_ms=profile.teacher_ms,
        best_speedup=1 / profile.floor,
        alternatives=list(_alternatives(teacher, recipe.workload)),
        reading=reading,
    )


def _teacher_alone(recipe: Recipe) -> Bundle:
    source = locate_teacher(recipe.model)
    check_task(recipe, source.architecture.task)
    teacher, _ = TASKS[source.architecture.task].load_teacher(source, TeacherOptions(size=recipe.workload.input_size))
    return check_supported(teacher, checked_in(recipe.workload))


def _teacher_for_data(recipe: Recipe) -> tuple[Bundle, list[str]]:
    """By the first stages of a run, since the data has a say in the task and in the head."""
    with quiet(logging.INFO):  # The result holds the lines that a run logs.
        source, data, reporting = stages.fingerprint(recipe)
    size, keep_all_classes = recipe.workload.input_size, recipe.model.keep_all_classes
    lengths, runtime = recipe.workload.lengths, checked_in(recipe.workload)
    teacher, _ = stages.load_teacher(source, data, reporting, size, keep_all_classes, "auto", lengths, runtime)
    return teacher, describe_reading(source.architecture.task, data, reporting)


def _alternatives(teacher: Bundle, own: Workload) -> Iterator[Alternative]:
    baseline = export_baseline(teacher, own.runtime, PrecisionPlan.full(own, teacher).baseline)
    pairs = Effort.of_timing(teacher, own).count("auto", _PAIRS, least=6)
    for name in (name for name in RUNTIMES.names() if find_runtime(name).is_installed()):
        try:
            workload = own if name == own.runtime else Workload.model_validate(dict(own) | {"runtime": name})
        except ValueError:  # It lacks this device, or one of these options.
            continue
        if teacher.spec.task.writes_text and name != own.runtime:
            continue
        if name == LLAMA_CPP and not is_language_model(teacher.model):
            continue
        for plan in draft_plans(teacher, workload):
            if (name, plan.name) != (own.runtime, "fp32"):
                try:
                    timing = time_against(baseline, export_for_timing(teacher, plan, name), own, pairs, workload)
                except Exception as error:  # The runtimes' errors have no common base, and the profile is done.
                    log.warning("%s in %s could not be timed: %s", name, plan.name, first_line(error))
                    continue
                yield Alternative(runtime=name, precision=plan.name, speedup=timing.speedup)
