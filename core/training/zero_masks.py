"""Weights that are zero stay so."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.utils import parametrize


def hold_zeros(model: nn.Module, layers: Iterable[str]) -> None:
    """After any other parametrization that would move them."""
    for layer in map(model.get_submodule, layers):
        assert isinstance(layer.weight, torch.Tensor)
        parametrize.register_parametrization(layer, "weight", _Masked(layer.weight.detach() != 0))


class _Masked(nn.Module):
    kept: torch.Tensor

    def __init__(self, kept: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("kept", kept, persistent=False)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return torch.where(self.kept, weight, 0)  # A product would give -0, which compresses worse.
