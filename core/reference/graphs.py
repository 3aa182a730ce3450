"""A teacher that is an ONNX file, through slimgate's form of its graph and through the file as the user has it."""

from pathlib import Path

import numpy as np
import torch
from scipy.special import expit, softmax

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.graphs.layers import open_plain_session
from slimgate.core.models.graphs.module import graph_in
from slimgate.core.models.source import TeacherSource
from slimgate.core.reference.differences import USUAL_TOLERANCE

_SAMPLES = 3


def compare_with_file(source: TeacherSource, teacher: Bundle) -> int:
    """The file runs at the sizes that it has fixed, and slimgate's form takes several of its batches at once."""
    graph, original = graph_in(teacher.model), open_plain_session(str(Path(str(source.weights))), 1)
    assert graph is not None
    fixed = {x.name: [size if isinstance(size, int) else None for size in x.shape] for x in original.get_inputs()}
    batch = next(iter(fixed.values()))[0] or 1
    with graph.recording() as calls, torch.no_grad():
        teacher.model(*teacher.example(_SAMPLES * batch))
    arrays = {name: _at_sizes(array, fixed[name]) for name, array in calls[0].items()}

    roles = graph.facts.roles
    parts = (
        {name: x[start : start + batch] for name, x in arrays.items()} for start in range(0, _SAMPLES * batch, batch)
    )
    answers = [original.run(list(roles.outputs.values()), part) for part in parts]
    for actual, *pieces in zip(graph.run(arrays), *answers, strict=True):
        if roles.dropped_activation:
            actual = softmax(actual, -1) if roles.dropped_activation == "Softmax" else expit(actual)
        expected = np.concatenate(pieces).astype(np.float32)
        if (
            actual.shape != expected.shape
            or not np.abs(actual - expected).max() <= USUAL_TOLERANCE * np.abs(expected).max()
        ):
            raise InputError(
                f"{source.origin.id} gives other outputs in a batch than for each sample alone, so nothing is "
                "compressed. Export it in evaluation mode, with a dynamic batch axis."
            )
    log.info("On %d random inputs, the teacher gives what its file does.", _SAMPLES * batch)
    return _SAMPLES * batch


def _at_sizes(array: np.ndarray, sizes: list[int | None]) -> np.ndarray:
    """Cuts or repeats it along each axis after the batch."""
    for axis, size in enumerate(sizes[1:], start=1):
        array = array.take(np.arange(size or array.shape[axis]), axis, mode="wrap")
    return array
