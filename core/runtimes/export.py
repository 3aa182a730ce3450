"""Export to ONNX with a dynamic batch and length, and check the result against PyTorch."""

import copy
import functools
import warnings

import torch
from cachetools import LRUCache, cached

from slimgate.core.base.errors import Fault
from slimgate.core.data.batch import Inputs
from slimgate.core.models.attention import fuse_vision_attention
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.onnx_runtime import open_session, run_session
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime

_OPSET = 20
_TOLERANCE = 1e-3


def export_onnx(bundle: Bundle) -> Bundle:
    """The bundle with its fp32 ONNX file, with BatchNorm folded into the convolutions and attention fused."""
    # A copy that shares the weights.
    model = copy.deepcopy(bundle.model, {id(parameter): parameter for parameter in bundle.model.parameters()})
    fuse_vision_attention(model)
    model, inputs = bundle.spec.task.traced(model, bundle.example(2, ragged=True), bundle.structure.has_heads)
    axes, file = bundle.spec.task.axes(inputs), OnnxFile()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # Probes must time the very graph that ships, and a run makes dozens of them. The tracing
        # exporter takes a fraction of a second where the dynamo one takes five to ten.
        torch.onnx.export(
            model.eval(),
            tuple(inputs),
            str(file.path),
            dynamo=False,
            opset_version=_OPSET,
            input_names=list(inputs.tensors),
            output_names=list(axes)[len(inputs.tensors) :],
            dynamic_axes=axes,
        )
    return Bundle(bundle.model, bundle.spec, file.tidied())


def export_baseline(teacher: Bundle, runtime: str = "onnxruntime") -> Bundle:
    """In fp32, as the runtime would ship it. Most stages need the teacher's file, and in one process they share it."""
    return Bundle(teacher.model, teacher.spec, _baseline_file(teacher, runtime))


@cached(LRUCache(1), key=lambda teacher, runtime: (teacher.digest, runtime))
def _baseline_file(teacher: Bundle, runtime: str) -> OnnxFile | None:
    return find_runtime(runtime).export(export_onnx(teacher), PrecisionPlan(name="fp32"), []).onnx


def check_parity(exported: Bundle, inputs: Inputs) -> None:
    assert exported.onnx is not None
    inputs, session = inputs.to("cpu"), open_session(exported.onnx, "cpu", 1)
    with torch.no_grad():
        expected = inputs.real(exported.model(*inputs))
    logits = exported.spec.task.replay(functools.partial(run_session, session), inputs)
    errors = (inputs.real(torch.from_numpy(logits)) - expected).abs().amax(1) / expected.abs().max().clamp_min(1)
    # Where two tokens tie, rounding decides which of them merges, and one sample may differ.
    error = errors.median() if exported.spec.form.tokens else errors.max()
    if not error <= _TOLERANCE:
        raise Fault(f"The ONNX file differs from PyTorch by {error:.2g} of the largest logit.")
