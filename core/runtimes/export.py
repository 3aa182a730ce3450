"""Export to ONNX with a dynamic batch and length, and check the result against PyTorch."""

import copy
import io
import warnings

import numpy as np
import onnxruntime
import torch
from cachetools import LRUCache, cached
from torch import nn

from slimgate.core.data.batch import IDS, IMAGES, MASK, Inputs
from slimgate.core.base.errors import Fault
from slimgate.core.models.attention import BiasedClassifier, fuse_timm_attention, fused_attention, use_attention
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.kv_cache import CachedStep
from slimgate.core.runtimes.onnx_runtime import OUTPUT, PAST, PRESENT, open_session, with_blank_cache
from slimgate.core.structure.wrapper import LanguageModel, TextClassifier, Wrapper

_OPSET = 20
_TOLERANCE = 1e-3


def export_onnx(bundle: Bundle) -> Bundle:
    """The bundle with its fp32 ONNX file, with BatchNorm folded into the convolutions and attention fused."""
    model, inputs = _served(bundle)
    outputs = [OUTPUT, *(name.replace(PAST, PRESENT) for name in inputs.tensors if name.startswith(PAST))]
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # Probes must time the very graph that ships, and a run makes dozens of them. The tracing
        # exporter takes a fraction of a second where the dynamo one takes five to ten.
        torch.onnx.export(
            model.eval(),
            tuple(inputs),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=list(inputs.tensors),
            output_names=outputs,
            dynamic_axes={name: _axes(name, bundle.spec.generates) for name in (*inputs.tensors, *outputs)},
        )
    return Bundle(bundle.model, bundle.spec, buffer.getvalue())


def export_baseline(teacher: Bundle) -> Bundle:
    """As `export_onnx`. Most stages need the teacher's file, and in one process they share it."""
    return Bundle(teacher.model, teacher.spec, _baseline_file(teacher))


@cached(LRUCache(1), key=lambda teacher: teacher.digest)
def _baseline_file(teacher: Bundle) -> bytes | None:
    return export_onnx(teacher).onnx


def check_parity(exported: Bundle, inputs: Inputs) -> None:
    assert exported.onnx is not None
    inputs, session = inputs.to("cpu"), open_session(exported.onnx, "cpu", 1)
    with torch.no_grad():
        expected = inputs.real(exported.model(*inputs))
    logits = _in_two_calls(session, inputs) if exported.spec.generates else session.run(None, inputs.arrays())[0]
    error = (inputs.real(torch.from_numpy(logits)) - expected).abs().max() / expected.abs().max().clamp_min(1)
    if not error <= _TOLERANCE:
        raise Fault(f"The ONNX file differs from PyTorch by {error:.2g} of the largest logit.")


def _served(bundle: Bundle) -> tuple[nn.Module, Inputs]:
    """The module to trace, which shares the bundle's weights, and inputs for it."""
    model = copy.deepcopy(bundle.model, {id(parameter): parameter for parameter in bundle.model.parameters()})
    inputs = bundle.example(2, ragged=True)
    fuse_timm_attention(model)
    if isinstance(model, LanguageModel):
        step = CachedStep(model.model)
        return step, step.with_blank_cache(Inputs(inputs.tensors | {IDS: inputs.tensors[IDS][:, 1:]}))
    if isinstance(model, Wrapper) and bundle.structure.has_heads:
        use_attention(model.model, fused_attention)
        return BiasedClassifier(model.model) if isinstance(model, TextClassifier) else model, inputs
    return model, inputs


def _axes(name: str, generates: bool) -> dict[int, str]:
    if name.startswith((PAST, PRESENT)):
        return {0: "batch", 2: "past_length" if name.startswith(PAST) else "total_length"}
    if name == IMAGES or (name == OUTPUT and not generates):
        return {0: "batch"}
    return {0: "batch", 1: "total_length" if name == MASK and generates else "length"}


def _in_two_calls(session: onnxruntime.InferenceSession, inputs: Inputs) -> np.ndarray:
    """The second call reads the cache of the first."""
    ids, mask = inputs.arrays().values()
    half = ids.shape[1] // 2
    first, *cache = session.run(None, with_blank_cache(session, {IDS: ids[:, :half], MASK: mask[:, :half]}))
    names = [tensor.name for tensor in session.get_inputs()]
    (second,) = session.run([OUTPUT], dict(zip(names, [ids[:, half:], mask, *cache], strict=True)))
    return np.concatenate([first, second], 1)
