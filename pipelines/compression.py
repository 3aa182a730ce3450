"""The stages of `core/run/table.py` as ZenML steps, between the fingerprint and the registry."""

import inspect
from collections.abc import Callable
from typing import Any

from zenml import pipeline
from zenml.enums import ExecutionMode

from slimgate import steps
from slimgate.core.toolbox.checks import OPTIONS_WITH_FILES, names_files
from slimgate.core.config.recipe import Recipe
from slimgate.core.run.table import run_stages

_OPTION_OF_STEP = {"prune_plain": "plain", "sparsify": "sparsity", "recover_masked": "masked", "kd_finetune": "masked"}


@pipeline(name="slimgate", execution_mode=ExecutionMode.FAIL_FAST)
def compression_pipeline(recipe: Recipe, mlflow_run_id: str | None = None) -> None:
    source, data, reporting, code, hardware = steps.fingerprint(recipe)
    made = run_stages(_StepAdder(recipe, code=code, hardware=hardware), recipe, source, data, reporting)
    histories: dict[str, Any] = {f"{stage.replace('-', '')}_history": x for stage, x in made.histories.items()}
    report = steps.publish(
        recipe,
        made.shipped,
        made.precision,
        made.pruned_timing,
        made.timing,
        made.evaluation,
        source,
        data,
        reporting,
        code,
        mlflow_run_id=mlflow_run_id,
        profile=made.profile,
        throughput=made.throughput,
        **histories,
    )
    steps.promote(recipe, report, made.teacher, reporting, code)


class _StepAdder:
    """Adds the step that has a stage's name, with the inputs that it takes for its cache key alone."""

    def __init__(self, recipe: Recipe, **keys: Any) -> None:
        self._recipe, self._keys = recipe, keys
        self._files: dict[str, Any] = {}
        self._previous = "fingerprint"

    def __call__(self, stage: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = stage.__name__
        step = getattr(steps, name)
        keys = self._keys | {"files": self._files.get(_OPTION_OF_STEP.get(name, ""))}
        taken = {key: keys[key] for key in inspect.signature(step.entrypoint).parameters if key in keys}
        # One step at a time, which keeps other work off the machine while a model is timed.
        outputs = step(*args, **kwargs, **taken, after=self._previous)
        self._previous = name
        if name == "check_options":
            digests = zip(OPTIONS_WITH_FILES, outputs, strict=True)
            self._files = {option: digest for option, digest in digests if names_files(self._recipe, option)}
        return outputs
