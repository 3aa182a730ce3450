"""What pruning can do for a model on a workload. It takes no data and trains nothing."""

from collections.abc import Mapping
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.measure.latency_profile import profile_latency
from slimgate.core.measure.timer import check_workload
from slimgate.core.models.source import locate_teacher
from slimgate.core.models.task import check_task
from slimgate.core.pruning.checks import check_supported
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.limits import Limits

_SECTIONS = ("model", "workload", "pruning", "profile")


class SiteSummary(Record):
    name: str
    kind: str
    units: int
    fewest: int
    time_share: float  # Of the teacher's latency, by the cost model: what would go with all of the site's units.


class Inspection(Record):
    sites: list[SiteSummary]
    left_whole: dict[str, str]
    workload: Workload
    teacher_ms: float
    best_speedup: float


def inspect_model(model: str, settings: Mapping[str, Any]) -> Inspection:
    recipe = make_recipe({"model": {"id": model}, "data": {"path": "."}, "target": {"speedup": 1}}, settings)
    if unused := [key for key in settings if key.partition(".")[0] not in _SECTIONS]:
        raise InputError(f"{unused[0]} has no bearing on an inspection.")
    check_workload(recipe.workload)
    source = locate_teacher(recipe.model)
    check_task(recipe, source.architecture.task)
    teacher, _ = TASKS[source.architecture.task].load_teacher(source, [], recipe.workload.input_size, True, False, 0)
    teacher = check_supported(teacher)
    profile = profile_latency(
        teacher, recipe.workload, PrecisionPlan.full(recipe.workload, teacher), recipe.profile, recipe.pruning
    )

    structure, cost = teacher.structure, profile.cost
    whole, sizes = structure.fractions({}), Limits(structure, recipe.pruning).sizes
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
    )
