"""Export to ONNX with a dynamic batch and length, and check the result against PyTorch."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from cachetools import LRUCache, cached
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from slimgate.core.base.errors import Fault
from slimgate.core.data.batch import Inputs
from slimgate.core.models.attention import fuse_vision_attention, spell_out_attention
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.fused_decoder import RMS_NORM, fuse_decoder
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.onnx_runtime import open_session, run_session
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.runtimes.skip_norms import fuse_skip_norms
from slimgate.core.runtimes.tuning import USUAL, Tuning

_OPSET = 20
_TOLERANCE = 1e-3
_ADAPTIVE = [getattr(functional, f"adaptive_{kind}_pool{axes}d") for kind in ("avg", "max") for axes in (1, 2)]


def export_onnx(bundle: Bundle, tuning: Tuning = USUAL) -> Bundle:
    """The bundle with its fp32 ONNX file, with BatchNorm folded into the convolutions."""
    # A copy that shares the weights.
    model = copy.deepcopy(bundle.model, {id(parameter): parameter for parameter in bundle.model.parameters()})
    fuses = bundle.structure.has_heads and bundle.structure.fuses
    model, inputs = bundle.spec.task.traced(model, bundle.example(2, ragged=True), fuses)
    (spell_out_attention if tuning.operators == "standard" else fuse_vision_attention)(model)
    if tuning.operators == "fused":
        fuse_decoder(model)
    axes, file = bundle.spec.task.axes(inputs), OnnxFile()
    fixed = _FixedSizes(only_batch_varies=all(list(varying) == [0] for varying in axes.values()))
    with warnings.catch_warnings(), torch.no_grad(), fixed, patch("builtins.len", _traced_len):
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
    return Bundle(bundle.model, bundle.spec, file.tidied() if tuning == USUAL else _tuned(file, tuning))


def _traced_len(sized: Any, usual: Callable[[Any], int] = len) -> int:
    """Python's own gives a plain number, by which `view(len(x), -1)` would fix the batch size."""
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else usual(sized)


class _FixedSizes(TorchFunctionMode):
    """Traces as constants what would be arithmetic on shapes.

    The CUDA provider leaves that to the CPU, and the copies between the two rule out a CUDA graph.
    """

    def __init__(self, only_batch_varies: bool) -> None:
        super().__init__()
        self._only_batch_varies = only_batch_varies

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ADAPTIVE and self._only_batch_varies and not kwargs.get("return_indices"):
            return _pool(function, *args, **kwargs)
        if function is functional.scaled_dot_product_attention and args and kwargs.get("scale") is None:
            kwargs = kwargs | {"scale": int(args[0].shape[-1]) ** -0.5}
        elif function is functional.pad and self._only_batch_varies:
            args = (args[0], [int(amount) for amount in args[1]], *args[2:])
        elif function is functional.interpolate and self._only_batch_varies and _is_plain_resize(kwargs):
            # Sizes would be joined with the batch's. A scale that is rounded down would lose a pixel.
            scales = [int(new) / int(old) for new, old in zip(kwargs["size"], args[0].shape[2:], strict=True)]
            kwargs = kwargs | {"size": None, "scale_factor": np.nextafter(np.array(scales, "f"), np.inf).tolist()}
        return function(*args, **kwargs)


def _pool(function: Any, x: torch.Tensor, output_size: Any, **_: Any) -> torch.Tensor:
    """ONNX has only windows of one size, which adaptive pooling has only where the sizes divide."""
    given = [int(size) for size in x.shape[-(1 if "1d" in function.__name__ else 2) :]]
    asked = output_size if isinstance(output_size, list | tuple) else [output_size] * len(given)
    wanted = [old if new is None else int(new) for new, old in zip(asked, given, strict=True)]
    if not any(old % new for old, new in zip(given, wanted, strict=True)):
        return function(x, wanted)
    reduce = torch.mean if "avg" in function.__name__ else torch.amax
    for axis, (old, new) in enumerate(zip(given, wanted, strict=True), x.ndim - len(given)):
        bounds = [(n * old // new, -(-(n + 1) * old // new)) for n in range(new)]
        x = torch.cat([reduce(x.narrow(axis, start, stop - start), axis, True) for start, stop in bounds], axis)
    return x


def _is_plain_resize(settings: dict[str, Any]) -> bool:
    has_sizes = isinstance(settings["size"], list | tuple)
    return has_sizes and settings["mode"] == "bilinear" and not (settings["align_corners"] or settings["antialias"])


def _tuned(file: OnnxFile, tuning: Tuning) -> OnnxFile:
    model = file.graph()
    if tuning.operators == "fused":
        fuse_skip_norms(model := onnx.shape_inference.infer_shapes(model))
        for node in model.graph.node:
            if node.op_type == RMS_NORM:  # The runtime has it in ONNX's own domain, in which the exporter refuses it.
                node.domain = ""
    tuning.write(model)
    onnx.load_external_data_for_model(model, str(file.path.parent))
    return OnnxFile.of(model)


def export_baseline(teacher: Bundle, runtime: str = "onnxruntime", tuning: Tuning = USUAL) -> Bundle:
    """In fp32, as the runtime would ship it. Most stages need the teacher's file, and in one process they share it."""
    return Bundle(teacher.model, teacher.spec, _baseline_file(teacher, runtime, tuning))


@cached(LRUCache(2), key=lambda teacher, runtime, tuning: (teacher.digest, runtime, tuning))
def _baseline_file(teacher: Bundle, runtime: str, tuning: Tuning) -> OnnxFile | None:
    plan = PrecisionPlan(name="fp32", tuning=tuning)
    return find_runtime(runtime).export(export_onnx(teacher, tuning), plan, []).onnx


def check_parity(exported: Bundle, inputs: Inputs) -> None:
    assert exported.onnx is not None
    inputs, session = inputs.to("cpu"), open_session(exported.onnx, "cpu", 1)
    with torch.no_grad():
        expected = inputs.real(exported.model(*inputs))
    logits = exported.spec.task.replay(functools.partial(run_session, session), inputs)
    errors = (inputs.real(torch.from_numpy(logits)).reshape(expected.shape) - expected).abs().amax(
        1
    ) / expected.abs().max().clamp_min(1)
    # Where two tokens tie, rounding decides which of them merges, and one sample may differ.
    error = errors.median() if exported.spec.form.tokens else errors.max()
    if not error <= _TOLERANCE:
        raise Fault(f"The ONNX file differs from PyTorch by {error:.2g} of the largest logit.")
