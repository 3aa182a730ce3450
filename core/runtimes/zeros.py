"""How sparse an ONNX file really is."""

import gzip
from typing import Any

import numpy as np
import onnx

from slimgate.core.models.bundle import Bundle


def describe_zeros(exported: Bundle) -> dict[str, Any]:
    """The share counts every matrix and kernel in the file, those that were left dense too."""
    assert exported.onnx is not None
    tensors = (x for x in onnx.load(exported.onnx.path).graph.initializer if len(x.dims) > 1)
    zeros, total = np.sum([[(x == 0).sum(), x.size] for x in map(onnx.numpy_helper.to_array, tensors)], axis=0)
    return {
        "zeros": float(zeros / total),
        "compressed_bytes": sum(len(gzip.compress(x, 6)) for x in exported.onnx.contents()),
    }
