"""The stages of `core/run/table.py` as ZenML steps, between the fingerprint and the registry."""

from zenml import pipeline
from zenml.enums import ExecutionMode

from slimgate.core.config.recipe import Recipe
from slimgate.core.run.stage import Made
from slimgate.core.run.table import STAGES
from slimgate.core.toolbox.checks import names_files
from slimgate.steps.compression import STEPS, fingerprint
from slimgate.steps.publishing import promote, publish


@pipeline(name="slimgate", execution_mode=ExecutionMode.FAIL_FAST)
def compression_pipeline(recipe: Recipe, mlflow_run_id: str | None = None) -> None:
    source, data, reporting, code, hardware = fingerprint(recipe)
    made, previous = Made(recipe, source, data, reporting), "fingerprint"
    for stage in (stage for stage in STAGES if stage.when(recipe)):
        keys = {"code": code} | ({"hardware": hardware} if stage.nodes == "serving" else {})
        if stage.files_of and names_files(recipe, stage.files_of):
            keys["files"] = getattr(made, f"{stage.files_of}_files")
        # One step at a time, which keeps other work off the machine while a model is timed.
        stage.keep(STEPS[stage.name](**stage.arguments(recipe, made), **keys, after=previous), made)
        previous = stage.name
    journals = {stage.artifacts[-1]: made.journals[stage.journal] for stage in STAGES if stage.journal in made.journals}
    measured = (made.shipped, made.precision, made.pruned_timing, made.timing, made.evaluation)
    rest = {"mlflow_run_id": mlflow_run_id, "profile": made.profile, "throughput": made.throughput}
    report = publish(recipe, *measured, source, data, reporting, code, **rest, **journals, after=previous)
    promote(recipe, report, made.teacher, reporting, code)
