"""Stop a run whose teacher is not the model that the user has.

Every score compares the student with slimgate's own rebuild of the teacher, so an error in that rebuild would
cancel out. Here a few raw samples go through the whole served path and through the teacher's own library.
"""

import gc
import warnings
from pkgutil import resolve_name

import torch

from slimgate.core.base.errors import Fault, InputError, first_line
from slimgate.core.base.process_memory import release_freed
from slimgate.core.base.progress import log
from slimgate.core.data.dataset import Split
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.memory_needs import count_weights
from slimgate.core.models.source import TeacherSource
from slimgate.core.reference import graphs
from slimgate.core.reference.comparison import LibraryCheck, Subject
from slimgate.core.reference.differences import Difference
from slimgate.core.serving.tasks import BUILT_IN

_WORTH_FREEING = 50_000_000  # This counts weights.


def compare_with_library(
    source: TeacherSource,
    teacher: Bundle,
    split: Split,
    *,
    untaught: bool = False,
    resized: bool = False,
    runtime: str = "onnxruntime",
) -> int:
    """Gives the number of samples that were compared. `Subject` says what `untaught` and `resized` mean."""
    task = source.architecture.task
    if source.architecture.is_graph:
        return graphs.compare_with_file(source, teacher)
    # Random weights stand for no saved model, and the task of another package has no served path.
    if not source.is_trained or task not in BUILT_IN:
        return 0
    check = resolve_name(f"{__package__}.{BUILT_IN[task].reference}")
    count = _run(check(Subject(source, teacher, untaught, resized, runtime)), split)
    if count_weights(teacher.model) > _WORTH_FREEING:
        # The library's model has cycles, and would hold its memory into the next stage.
        gc.collect()
        release_freed()
    return count


def _run(check: LibraryCheck, split: Split) -> int:
    model_id = check.source.origin.id
    traces = check.trace(split)
    if not traces:
        log.warning("No sample of the data suits a comparison of %s with its own library.", model_id)
        return 0

    differences = []
    # A library draws random weights for the layers that a checkpoint lacks, which must not change the run's own draws.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            call = check.load_library()
            for name, trace in traces.items():
                try:
                    check.compare(trace)
                except Difference as difference:
                    differences.append((name, difference))
        except (Fault, InputError, MemoryError):
            raise
        except Exception as error:  # A library may raise anything.
            raise InputError(
                f"{model_id} does not run in its own library, so slimgate cannot check its rebuild: {first_line(error)}"
            ) from error

    if len(differences) >= min(check.fewest_differences, len(traces)):
        name, first = differences[0]
        raise InputError(
            f"slimgate's rebuild of {model_id} differs from {call} in its {first.place}. For {name}, {first}. "
            "The student would copy a model that is not yours, so nothing is compressed."
        )
    log.info("On %d samples, the served teacher gives what %s does.", len(traces), call)
    return len(traces)
