"""The stages of `core/run/table.py` as ZenML steps, between the fingerprint and the registry."""

from typing import Any

from zenml import pipeline
from zenml.enums import ExecutionMode

from slimgate.core.config.recipe import Recipe
from slimgate.core.run.stage import Made, Stage
from slimgate.core.run.table import PREPARATIONS, STAGES
from slimgate.core.toolbox.checks import names_files
from slimgate.steps.champion import check_champion
from slimgate.steps.checkpoints import TIME_BUDGET
from slimgate.steps.compression import STEPS, fingerprint
from slimgate.steps.publishing import promote, publish


@pipeline(name="slimgate", execution_mode=ExecutionMode.FAIL_FAST)
def compression_pipeline(recipe: Recipe, mlflow_run_id: str | None = None) -> None:
    made, code, last = _add_stages(recipe, STAGES, looks_at_champion=recipe.promotion.mode != "off")
    journals = {stage.artifacts[-1]: made.journals[stage.journal] for stage in STAGES if stage.journal in made.journals}
    measured = (made.shipped, made.precision, made.pruned_timing, made.timing, made.evaluation)
    rest = {"mlflow_run_id": mlflow_run_id, "profile": made.profile, "throughput": made.throughput, "pick": made.pick}
    report = publish(recipe, *measured, *made.as_found, code, **rest, **journals, outset=made.outset, after=last)
    promote(recipe, report, made.teacher, made.reporting, code)


@pipeline(name="slimgate-explore", execution_mode=ExecutionMode.FAIL_FAST)
def exploration_pipeline(recipe: Recipe) -> None:
    """The stages before any training. They have the same cache keys as in a whole run."""
    names = [stage.name for stage in STAGES]
    _add_stages(recipe, STAGES[: names.index("explore_cuts") + 1], looks_at_champion=False)


def _add_stages(recipe: Recipe, stages: list[Stage], looks_at_champion: bool) -> tuple[Made, Any, str]:
    """Gives their outputs, the code's fingerprint and the name of the last step."""
    source, data, reporting, code, hardware = fingerprint(recipe)
    made, previous = Made(recipe, source, data, reporting), "fingerprint"
    made.as_found = source, data, reporting
    for stage in (stage for stage in stages if stage.when(recipe)):
        keys = {"code": code} | ({"hardware": hardware} if stage.nodes == "serving" else {})
        if stage.files_of and names_files(recipe, stage.files_of):
            keys["files"] = getattr(made, f"{stage.files_of}_files")
        if stage.ends_at_deadline and recipe.time_budget:
            keys[TIME_BUDGET] = recipe.time_budget
        # One step at a time, which keeps other work off the machine while a model is timed.
        stage.keep(STEPS[stage.name](**stage.takes(recipe, made), **keys, after=previous), made)
        previous = stage.name
        if stage.name == PREPARATIONS[-1]:
            given = (recipe, source, made.teacher, made.untaught, data, reporting, code, hardware, looks_at_champion)
            outputs = check_champion(*given, made.sets, after=previous)
            (made.outset, made.known, made.data, made.reporting), previous = outputs, "check_champion"
    return made, code, previous
