"""Split layers into components, the most needed first, and estimate the damage of losing each."""

from collections import defaultdict

import torch
from torch import nn

from slimgate.core.measure.innovations import Moments, is_wide
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.signals import Signals
from slimgate.core.structure.factors import Basis, as_matrix, can_factor, matrix_rows
from slimgate.core.structure.layers import on_inputs, tied_layers, weighted_layers

_DAMPING = 1e-3
_WIDEST = 8192  # A matrix with a longer side is not factored. Its moments grow with the square.


@torch.no_grad()
def factorable_layers(teacher: Bundle, multiple: int) -> list[str]:
    """Plain layers that read or write a site, run once on the samples, and have room for a lower rank."""
    layers, structure, calls = weighted_layers(teacher.model), teacher.structure, defaultdict(list)
    with on_inputs(teacher.model, layers, lambda name, x: calls[name].append(len(x) % 2 == 0 and not is_wide(x))):
        teacher.model(*teacher.example(2))
    known = {*structure.by_layer("consumers"), *structure.by_layer("producers")}
    known -= {*teacher.spec.architecture.heads, *tied_layers(teacher.model)}
    if decoder := structure.query_decoder:
        known = {name for name in known if not decoder.is_detached(name)}
    shapes = {name: as_matrix(layer).shape for name, layer in layers.items() if name in known and can_factor(layer)}
    return [
        name
        for name, shape in shapes.items()
        if calls[name] == [True] and 3 * multiple <= min(shape) <= max(shape) <= _WIDEST
    ]


class Components:
    """A singular value decomposition in the coordinates in which a layer's inputs and gradients are both white.

    Its error is then measured by what the model's output feels, and not by the size of the weights.
    """

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self._layers = {name: layer for name, layer in weighted_layers(model).items() if name in names}
        self._moments = {name: (Moments(), Moments()) for name in names}
        self._outputs: dict[str, torch.Tensor] = {}
        self.bases: dict[str, Basis] = {}
        self.squares: dict[str, torch.Tensor] = {}  # This sums the squares of each sample's effects.

    def observe(self, signals: Signals) -> None:
        for name, pair in self._moments.items():
            for moments, rows in zip(pair, self._rows(name, signals), strict=True):
                moments.add(signals.batch.real(rows) if signals.inputs[name].ndim == 3 else rows)

    def decompose(self) -> None:
        for name, layer in self._layers.items():
            inputs, gradients = (_root(moments.second()) for moments in self._moments.pop(name))
            matrix = as_matrix(layer)
            directions = _right_singular_vectors(gradients.T @ matrix @ inputs)
            analyse = torch.linalg.solve_triangular(inputs, directions.T, upper=False, left=False)
            self.bases[name] = basis = Basis(analyse, inputs @ directions)
            self._outputs[name] = matrix @ basis.synthesise
            self.squares[name] = matrix.new_zeros(len(analyse))

    def weigh(self, signals: Signals) -> None:
        for name, basis in self.bases.items():
            inputs, gradients = self._rows(name, signals)
            effects = ((inputs @ basis.analyse.T) * (gradients @ self._outputs[name])).float()
            self.squares[name] += effects.reshape(signals.batch.samples, -1, effects.shape[2]).sum(1).square().sum(0)

    def _rows(self, name: str, signals: Signals) -> tuple[torch.Tensor, torch.Tensor]:
        return matrix_rows(self._layers[name], signals.inputs[name], signals.output_gradients[name])


def _root(moment: torch.Tensor) -> torch.Tensor:
    """Gives the matrix's Cholesky root up to a factor, which changes no direction."""
    moment = moment / moment.diag().mean().clamp_min(1e-30)
    moment.diagonal().add_(_DAMPING)
    return torch.linalg.cholesky(moment).float()


def _right_singular_vectors(matrix: torch.Tensor) -> torch.Tensor:
    """From the smaller of the two Gram matrices, which is several times faster than `svd`."""
    matrix = matrix.double()
    if len(matrix) >= matrix.shape[1]:
        return torch.linalg.eigh(matrix.T @ matrix).eigenvectors.flip(1).float()
    return torch.linalg.qr(matrix.T @ torch.linalg.eigh(matrix @ matrix.T).eigenvectors.flip(1)).Q.float()
