"""What both exporters need a model to do differently, so that sizes are constants and the batch is not one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# A file's inputs and then its outputs, each with the names of its dynamic axes.
Axes = dict[str, dict[int, str]]

_ADAPTIVE = [getattr(functional, f"adaptive_{kind}_pool{axes}d") for kind in ("avg", "max") for axes in (1, 2)]


@contextmanager
def fixed_sizes(axes: Axes) -> Iterator[None]:
    with _FixedSizes(all(list(varying) == [0] for varying in axes.values())), patch("builtins.len", _traced_len):
        yield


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
    if torch.compiler.is_exporting() and "avg" in function.__name__ and set(wanted) == {1} and x.ndim > len(given) + 1:
        # It would become a mean, which has neither the runtime's blocked layout nor an int8 kernel.
        return torch.onnx.ops.symbolic("GlobalAveragePool", [x], dtype=x.dtype, shape=[*x.shape[:2], *wanted])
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
