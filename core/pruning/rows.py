"""The positions of a batch that stand for it in a regression: the same ones in teacher and student."""

import torch
from timm.layers import Conv2dSame, pad_same
from torch import nn
from torch.nn import functional

from slimgate.core.data.batch import Inputs
from slimgate.core.structure.layers import as_rows

_ROWS = 8192


class RowSampler:
    def __init__(self, inputs: Inputs, generator: torch.Generator) -> None:
        self._samples, self._generator = inputs.samples, generator
        # For images, the chosen positions of each, by the number of positions in a layer.
        self._positions: dict[int, torch.Tensor] = {}
        self._tokens = mask = inputs.mask
        if mask is not None:
            self._tokens = mask & (torch.rand(mask.shape, generator=generator, device=mask.device) < _ROWS / mask.sum())

    def rows(self, activation: torch.Tensor, part: slice = slice(None)) -> torch.Tensor:
        """As (row, channel). `part` says which samples of the batch the activation holds."""
        if self._tokens is not None:
            return activation[self._tokens[part, : activation.shape[1]]]
        rows = as_rows(activation)
        rows = rows.reshape(len(range(self._samples)[part]), -1, rows.shape[2])  # Joins the windows of each image.
        chosen = self._chosen(rows.shape[1])[part]
        return rows[torch.arange(len(rows), device=rows.device)[:, None], chosen].flatten(0, 1)

    def input_rows(self, layer: nn.Conv2d | nn.Linear, x: torch.Tensor) -> torch.Tensor:
        """What the layer multiplies with its weights at those positions, and a 1 for its bias."""
        if isinstance(layer, nn.Linear):
            rows = self.rows(x)
        else:
            windows = _windows(layer, x)
            chosen = self._chosen(windows.shape[2] * windows.shape[3])
            image = torch.arange(self._samples, device=x.device)[:, None]
            rows = windows[image, :, chosen // windows.shape[3], chosen % windows.shape[3]].flatten(0, 1).flatten(1)
        return rows if layer.bias is None else functional.pad(rows, (0, 1), value=1.0)

    def _chosen(self, positions: int) -> torch.Tensor:
        if positions not in self._positions:
            draws = torch.rand(self._samples, positions, generator=self._generator, device=self._generator.device)
            self._positions[positions] = draws.argsort()[:, : max(1, _ROWS // self._samples)]
        return self._positions[positions]


def _windows(layer: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
    """A view of the input as (image, channel, row, column, kernel row, kernel column)."""
    windows, padding = x, layer._reversed_padding_repeated_twice
    if isinstance(layer, Conv2dSame):
        windows = pad_same(x, list(layer.kernel_size), list(layer.stride), list(layer.dilation))
    elif any(padding):
        windows = functional.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        windows = windows.unfold(2 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
    return windows
