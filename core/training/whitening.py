"""Parametrizations of the weights while they train: whitened steps, and zeros that stay.

Whitened weights train in coordinates in which their layer's input channels are uncorrelated. A pruned network's inputs
share a large mean and a few strong directions, and AdamW's noise along those undoes the refit at any useful rate.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.utils import parametrize

from slimgate.core.data.batch import Inputs
from slimgate.core.measure.innovations import measure_inputs
from slimgate.core.structure.layers import is_grouped, tied_layers, weighted_layers

_DAMPING = 0.03


class _Whitened(nn.Module):
    """Maps the change of the trained tensor through `basis`, so that training starts at the same function."""

    start: torch.Tensor
    basis: torch.Tensor

    def __init__(self, weight: torch.Tensor, second_moment: torch.Tensor) -> None:
        super().__init__()
        power, directions = torch.linalg.eigh(second_moment)
        root = (power.clamp_min(0) + _DAMPING * power.mean() + 1e-12).sqrt()
        rows = weight.detach().movedim(1, -1).double()
        # Keeps a relative step of the trained tensor the same relative change of the layer's output.
        scale = (rows @ directions * root).norm() / rows.norm().clamp_min(1e-12)
        self.register_buffer("start", weight.detach().clone(), persistent=False)
        self.register_buffer("basis", (scale * directions / root @ directions.T).float(), persistent=False)

    def forward(self, trained: torch.Tensor) -> torch.Tensor:
        return self.start + ((trained - self.start).movedim(1, -1) @ self.basis).movedim(-1, 1)


@torch.no_grad()
def whiten(model: nn.Module, batches: Iterable[Inputs], mixed_precision: str) -> None:
    tied = tied_layers(model)
    trained = {name: layer for name, layer in weighted_layers(model).items() if layer.weight.requires_grad}
    layers = {name: layer for name, layer in trained.items() if not (is_grouped(layer) or name in tied)}
    for name, moments in measure_inputs(model, layers, batches, mixed_precision).items():
        if not moments.independent:
            whitened = _Whitened(layers[name].weight, moments.second())
            parametrize.register_parametrization(layers[name], "weight", whitened)


def plain_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """A copy of the model's state as it would be without whitening."""
    suffix = ".parametrizations.weight.original"
    state = {}
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(suffix):
                layer = name.removesuffix(suffix)
                name, tensor = f"{layer}.weight", model.get_submodule(layer).weight
            state[name] = tensor.clone()
    return state


def hold_zeros(model: nn.Module, layers: Iterable[str]) -> None:
    """Keeps the layers' zeros. Call it after any other parametrization that would move them."""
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
