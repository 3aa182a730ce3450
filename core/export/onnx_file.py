"""Export to ONNX with a dynamic batch, and check the result against PyTorch."""

import io
import warnings

import numpy as np
import torch

from slimgate.core.export.attention import fuse_attention
from slimgate.core.export.bundle import Bundle
from slimgate.core.latency.onnx_runtime import INPUT, OUTPUT, open_session

_OPSET = 20
_TOLERANCE = 1e-3


def export_onnx(bundle: Bundle) -> Bundle:
    """The bundle with its fp32 ONNX file, with BatchNorm folded into the convolutions and attention fused."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # Probes must time the very graph that ships, and a run makes dozens of them. The tracing
        # exporter takes a fraction of a second where the dynamo one takes five to ten.
        torch.onnx.export(
            fuse_attention(bundle.model),
            (bundle.example(2),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
        )
    return Bundle(bundle.model, bundle.spec, buffer.getvalue())


def check_parity(exported: Bundle, inputs: torch.Tensor) -> None:
    assert exported.onnx is not None
    inputs = inputs.cpu().contiguous()
    with torch.no_grad():
        expected = exported.model(inputs).numpy()
    (actual,) = open_session(exported.onnx, "cpu", 1).run(None, {INPUT: inputs.numpy()})
    error = np.abs(actual - expected).max() / max(1, np.abs(expected).max())
    if not error <= _TOLERANCE:
        raise RuntimeError(f"The ONNX file differs from PyTorch by {error:.2g} of the largest logit.")
