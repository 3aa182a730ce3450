"""A layer as two thinner ones. A k×k convolution becomes a k×1 and a 1×k, which keeps far more than k×k and 1×1."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.structure.layers import Weighted, as_rows


class Basis(NamedTuple):
    """A layer's matrix M is close to (M @ synthesise[:, :r]) @ analyse[:r]."""

    analyse: torch.Tensor
    synthesise: torch.Tensor


def can_factor(layer: nn.Module) -> bool:
    """Whether the layer is a plain one. A subclass may compute anything."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return type(layer) is nn.Linear


def as_matrix(layer: Weighted) -> torch.Tensor:
    """Gives the weight as (output channel × kernel column, input channel × kernel row)."""
    weight = layer.weight.detach()
    return weight if weight.ndim == 2 else weight.permute(0, 3, 1, 2).flatten(2).flatten(0, 1)


def factor(layer: nn.Conv2d | nn.Linear, rank: int, basis: Basis | None) -> nn.Sequential:
    """Splits a layer into two thinner ones. Without a basis their weights are zero, and wait to be loaded."""
    matrix = as_matrix(layer)
    first = basis.analyse[:rank].to(matrix) if basis else matrix.new_zeros(rank, matrix.shape[1])
    second = matrix @ basis.synthesise[:, :rank].to(matrix) if basis else matrix.new_zeros(len(matrix), rank)
    # Each half takes the root of a component's size, so that int8 can hold both.
    size = second.norm(dim=0).clamp_min(1e-12).sqrt()
    first, second = first * size[:, None], second / size
    halves: list[Any]
    if isinstance(layer, nn.Linear):
        halves = [nn.Linear(layer.in_features, rank, False, "meta"), nn.Linear(rank, layer.out_features, False, "meta")]
    else:
        halves = [_along(layer, 0, layer.in_channels, rank), _along(layer, 1, rank, layer.out_channels)]
        second = second.unflatten(0, (layer.out_channels, -1)).transpose(1, 2)
    for half, weight in zip(halves, (first, second), strict=True):
        half.weight = nn.Parameter(weight.reshape(half.weight.shape).contiguous())
    halves[1].bias = layer.bias
    return nn.Sequential(*halves).train(layer.training)


def _along(layer: Any, axis: int, inputs: int, outputs: int) -> nn.Conv2d:
    def only(pair: tuple[int, int], neutral: int) -> tuple[int, int]:
        return (pair[0], neutral) if axis == 0 else (neutral, pair[1])

    geometry = only(layer.kernel_size, 1), only(layer.stride, 1), only(layer.padding, 0), only(layer.dilation, 1)
    return nn.Conv2d(inputs, outputs, *geometry, bias=False, device="meta")


def matrix_rows(layer: Any, x: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's input and its output's gradient as its matrix sees them, at each position between the halves."""
    if isinstance(layer, nn.Linear):
        return as_rows(x), as_rows(gradient)
    (height, width), (down, across), (above, left) = layer.kernel_size, layer.stride, layer.padding
    columns = x.shape[3]
    padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 0, above, above))
    windows = padded.unfold(1, (height - 1) * layer.dilation[0] + 1, down)[..., :: layer.dilation[0]]
    gradient = gradient.permute(0, 2, 3, 1)
    spread = gradient.new_zeros(*gradient.shape[:2], columns + 2 * left, gradient.shape[3], width)
    for tap in range(width):
        spread[:, :, tap * layer.dilation[1] :: across, :, tap][:, :, : gradient.shape[2]] = gradient
    return windows.flatten(3).flatten(1, 2), spread[:, :, left : left + columns].flatten(3).flatten(1, 2)
