"""A transposed convolution as a plain one that writes each phase of its stride, and an interleaving of those.

Both compute the same. The plain one has all the rules for pruning and rounding, and a kernel in int8.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.structure.layers import replace_module

_PLAIN: dict[type, Any] = {nn.ConvTranspose1d: nn.Conv1d, nn.ConvTranspose2d: nn.Conv2d, nn.ConvTranspose3d: nn.Conv3d}


class Interleave(nn.Module):
    """A pixel shuffle along any number of axes, which then crops each axis at its start and its end."""

    def __init__(self, strides: tuple[int, ...], crops: list[tuple[int, int]]) -> None:
        super().__init__()
        self.strides, self.crops = strides, crops

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        axes = len(self.strides)
        if axes == 2 and self.strides[0] == self.strides[1]:
            x = functional.pixel_shuffle(x, self.strides[0])
        else:
            batch, _, *sides = x.shape
            order = [place for axis in range(axes) for place in (2 + axes + axis, 2 + axis)]
            x = x.reshape(batch, -1, *self.strides, *sides).permute(0, 1, *order)
            x = x.reshape(batch, -1, *(side * stride for side, stride in zip(sides, self.strides, strict=True)))
        if not any(start or end for start, end in self.crops):
            return x
        return x[(..., *(slice(start, -end or None) for start, end in self.crops))]


class SubPixelConv(nn.Sequential):
    make_transposed: Callable[[], Any]  # A layer of the original's shapes.

    @classmethod
    def of(cls, layer: Any) -> "SubPixelConv | None":
        """None for any other layer, and for one that is dilated or whose output reaches beyond its kernel."""
        if type(layer) not in _PLAIN or set(layer.dilation) != {1}:
            return None
        taps, spare = _taps(layer)
        crops = [
            (pad, more + pad - out) for pad, more, out in zip(layer.padding, spare, layer.output_padding, strict=True)
        ]
        if any(end < 0 for _, end in crops):
            return None
        phases, padding = math.prod(layer.stride), [count - 1 for count in taps]
        conv = _PLAIN[type(layer)](
            layer.in_channels, layer.out_channels * phases, taps, 1, padding, 1, layer.groups, False, device="meta"
        )
        conv.weight = nn.Parameter(_by_phase(layer, taps, spare))
        if layer.bias is not None:
            conv.bias = nn.Parameter(layer.bias.detach().repeat_interleave(phases))
        rewritten = cls(conv, Interleave(layer.stride, crops))
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.output_padding, layer.groups
        shapes = layer.in_channels, layer.out_channels, *geometry, layer.bias is not None
        rewritten.make_transposed = partial(layer.__class__, *shapes, device="meta")
        return rewritten

    @torch.no_grad()
    def restored(self) -> nn.Module:
        """The transposed layer of an unpruned model, unless training has given it weights that one cannot hold."""
        layer = self.make_transposed()
        conv: Any = self[0]
        # Rewriting the numbers of the weights, from 1, shows where each went. The padding has 0.
        shape, has_bias = layer.weight.shape, layer.bias is not None
        layer.weight = nn.Parameter(torch.arange(1, shape.numel() + 1).view(shape), requires_grad=False)
        places = _by_phase(layer, *_taps(layer)).flatten()
        weights = conv.weight.flatten()
        biases = conv.bias.view(layer.out_channels, -1) if has_bias else torch.zeros(1, 1)
        if weights[places == 0].any() or (biases != biases[:, :1]).any():
            return self
        layer.weight = nn.Parameter(weights.new_zeros(shape.numel() + 1).index_copy(0, places, weights)[1:].view(shape))
        if has_bias:
            layer.bias = nn.Parameter(biases[:, 0].clone())
        return layer


def with_transposed_layers(model: nn.Module) -> nn.Module:
    """A copy with the teacher's own layers, which are faster in fp32. So a speed-up never owes to the rewriting."""
    model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for name, layer in list(model.named_modules()):
        if isinstance(layer, SubPixelConv):
            replace_module(model, name, layer.restored())
    return model


def _taps(layer: Any) -> tuple[list[int], list[int]]:
    """Along each axis: the size of the plain kernel, and the zeros that fill the transposed one up to it."""
    sizes = list(zip(layer.kernel_size, layer.stride, strict=True))
    return [math.ceil(size / stride) for size, stride in sizes], [-size % stride for size, stride in sizes]


def _by_phase(layer: Any, taps: list[int], spare: list[int]) -> torch.Tensor:
    """Output `stride × n + phase` is the sum over j of input `n - j` times the kernel at `stride × j + phase`."""
    axes = range(len(taps))
    kernel = functional.pad(layer.weight.detach(), [amount for more in reversed(spare) for amount in (0, more)])
    split = [size for axis in axes for size in (taps[axis], layer.stride[axis])]
    kernel = kernel.reshape(layer.groups, layer.in_channels // layer.groups, -1, *split)
    of_taps, of_phases = [3 + 2 * axis for axis in axes], [4 + 2 * axis for axis in axes]
    kernel = kernel.flip(of_taps).permute(0, 2, *of_phases, 1, *of_taps)
    return kernel.reshape(-1, layer.in_channels // layer.groups, *taps).contiguous()
