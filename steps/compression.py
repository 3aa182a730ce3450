"""One ZenML step for each stage of `core/run/table.py`, with its function's name, parameters and types.

ZenML's cache key covers a step's inputs and its own source, but not the code that it calls, the machine or the user's
files. So steps also take `code`, `hardware`, `files` and `time_budget`, without reading them.
"""

import inspect
from contextlib import ExitStack
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args

from zenml import step
from zenml.config.source import Source, SourceType
from zenml.steps import BaseStep

from slimgate.core.base.hardware import Hardware, identify_hardware
from slimgate.core.base.progress import heading
from slimgate.core.config.recipe import Recipe
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.models.source import TeacherSource
from slimgate.core.run import stages
from slimgate.core.run.stage import Stage
from slimgate.core.run.table import PREPARATIONS, STAGES
from slimgate.core.toolbox.checks import Digest
from slimgate.steps import materializers  # The import registers them.
from slimgate.steps.boundary import step_boundary
from slimgate.steps.cache_volume import check_cache_volume
from slimgate.steps.checkpoints import TIME_BUDGET, checkpoint, importance_file
from slimgate.steps.code import Code
from slimgate.steps.skipping import SKIPPED, Skipped
from slimgate.steps.teachers import find_again

# Given the class, ZenML would look for a source root on import, which fails in an interactive Python.
_FLAG = Source(module=materializers.__name__, attribute="FlagMaterializer", type=SourceType.INTERNAL)
_FILES = {"checkpoint": checkpoint, "importance_file": importance_file}


@step(enable_cache=False)
def fingerprint(
    recipe: Recipe,
) -> tuple[
    Annotated[TeacherSource, "teacher_source"],
    Annotated[TrainingData, "training_data"],
    Annotated[Split, "reporting_data"],
    Annotated[Code, "code"],
    Annotated[Hardware, "hardware"],
]:
    heading("Fingerprinting the data, the teacher and this machine")
    with step_boundary():
        check_cache_volume()
        source, data, reporting = stages.fingerprint(recipe)
        return source, data, reporting, Code.here(source.code_sha256), identify_hardware()


def _declare(function: Any, signature: Signature) -> Any:
    """ZenML reads a signature, and pydantic the annotations."""
    function.__signature__ = signature
    function.__annotations__ = {name: x.annotation for name, x in signature.parameters.items()}
    return function


def _signature_of(stage: Stage) -> Signature:
    own = inspect.signature(stage.function)
    keys = [Parameter("code", Parameter.POSITIONAL_OR_KEYWORD, annotation=Code)]
    keys += [keys[0].replace(name="hardware", annotation=Hardware)] if stage.nodes == "serving" else []
    keys += [keys[0].replace(name="files", annotation=Digest | None, default=None)] if stage.files_of else []
    if stage.ends_at_deadline:
        keys.append(keys[0].replace(name=TIME_BUDGET, annotation=float | None, default=None))
    parameters = [x for x in (*own.parameters.values(), *keys) if x.name not in _FILES]
    parameters.sort(key=lambda parameter: parameter.default is not Parameter.empty)
    kinds = get_args(own.return_annotation) or [own.return_annotation]
    if stage.name not in PREPARATIONS:
        parameters = [x.replace(annotation=x.annotation | Skipped) for x in parameters]
        kinds = [kind | Skipped for kind in kinds]
    named = tuple(Annotated[kind, name] for kind, name in zip(kinds, stage.artifacts, strict=True))
    return Signature(parameters, return_annotation=tuple[named] if len(named) > 1 else named[0])  # type: ignore[valid-type]


def _skipped(stage: Stage) -> Any:
    return (SKIPPED,) * len(stage.artifacts) if len(stage.artifacts) > 1 else SKIPPED


def _step_of(stage: Stage) -> BaseStep:
    own = inspect.signature(stage.function)

    def entrypoint(**inputs: Any) -> Any:
        if any(isinstance(value, Skipped) for value in inputs.values()):
            return _skipped(stage)
        clock = inputs["data"].clock if "data" in inputs else None
        if not stage.is_idle(inputs):
            heading(stage.title.format(**inputs) + (f" ({clock})" if clock else ""))
        with step_boundary():
            inputs |= {name: find_again(value) for name, value in inputs.items() if isinstance(value, TeacherSource)}
            with ExitStack() as files:
                given = inputs | {
                    name: files.enter_context(_FILES[name]()) for name in _FILES if name in own.parameters
                }
                outputs = stage.function(**{name: given[name] for name in own.parameters if name in given})
        if len(stage.artifacts) > 1:
            return outputs[0], *outputs[1:]  # ZenML reads the source, and looks for a tuple.
        return outputs

    entrypoint.__name__, entrypoint.__doc__ = stage.name, stage.function.__doc__
    flags = {
        x: _FLAG for kind, x in zip(get_args(own.return_annotation), stage.artifacts, strict=False) if kind is bool
    }
    cache = None if stage.cached else False
    return step(enable_cache=cache, output_materializers=flags or None)(_declare(entrypoint, _signature_of(stage)))


STEPS = {stage.name: _step_of(stage) for stage in STAGES}


def __getattr__(name: str) -> BaseStep:
    """ZenML finds a step again as an attribute of its module."""
    if name not in STEPS:
        raise AttributeError(name)
    return STEPS[name]
