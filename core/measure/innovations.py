"""Split a consumer's input into what each channel adds to the more important ones before it.

Removing the last channels and refitting the consumer loses only their innovations: the rest of
their content is predicted from the kept channels.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from slimgate.core.data.batch import Inputs
from slimgate.core.feeding.inference import autocast, predict
from slimgate.core.structure.layers import as_rows, channel_axis, on_inputs

_POSITIONS = 64  # So many are drawn from each image. Neighbouring positions say nearly the same about covariance.
_DAMPING = 1e-2
_WIDEST_VECTOR = 2048


def is_wide(activation: torch.Tensor) -> bool:
    """Such as a flattened map. A sample gives it one row, so its covariance is both costly and poorly known."""
    return activation.ndim == 2 and activation.shape[1] > _WIDEST_VECTOR


class Moments:
    """The running mean, second moment and largest size of the channels of an activation."""

    def __init__(self) -> None:
        self.independent = False  # Whether the channels count as uncorrelated, and each matrix is only its diagonal.
        self._rows = self._seen = 0
        self._origin = self._sum = self._products = self.peaks = torch.zeros(())

    def watch(self, activation: torch.Tensor, inputs: Inputs) -> None:
        self.independent = is_wide(activation)
        self.add(inputs.real(activation))

    def add(self, activation: torch.Tensor) -> None:
        rows = as_rows(activation.detach())
        self._seen += rows.shape[0] * rows.shape[1]
        stride = (rows.shape[1] // _POSITIONS) | 1  # Odd, or it would stay in a few columns of the image.
        rows = rows[:, ::stride].flatten(0, 1).float()
        self.peaks = torch.maximum(self.peaks, rows.abs().amax(0))
        if not self._rows:  # Sums around zero would lose the variance of a nearly constant channel to rounding.
            self._origin = rows.mean(0)
        rows = rows - self._origin
        self._rows += len(rows)
        self._sum = self._sum + rows.sum(0)
        with torch.autocast(rows.device.type, enabled=False):
            self._products = self._products + (rows.square().sum(0) if self.independent else rows.T @ rows)

    def part(self, channels: slice) -> "Moments":
        part = copy.copy(self)
        part._sum, part._products = self._sum[channels], self._products[(channels,) * self._products.ndim]
        part._origin, part.peaks = self._origin[channels], self.peaks[channels]
        return part

    def divided(self, scales: torch.Tensor) -> "Moments":
        new = copy.copy(self)
        new._origin, new._sum, new.peaks = self._origin / scales, self._sum / scales, self.peaks / scales
        new._products = self._products / self._squared(scales).float()
        return new

    def mean(self) -> torch.Tensor:
        return self._origin + self._sum / self._rows

    def second(self) -> torch.Tensor:
        return self._centred() + self._squared(self.mean())

    def total(self) -> torch.Tensor:
        """The second moment, summed over all positions."""
        return self.second() * self._seen

    def covariance(self) -> torch.Tensor:
        covariance = self._centred()
        if self.independent:
            return covariance.clamp_min(0)
        # The second term is for constant channels.
        variance = covariance.diag().clamp_min(0)
        return covariance + (_DAMPING * variance + 1e-4 * (variance + self.mean().square()).mean() + 1e-12).diag()

    def _centred(self) -> torch.Tensor:
        return self._products.double() / self._rows - self._squared(self._sum / self._rows)

    def _squared(self, mean: torch.Tensor) -> torch.Tensor:
        mean = mean.double()
        return mean.square() if self.independent else torch.outer(mean, mean)


@torch.no_grad()
def measure_inputs(
    model: nn.Module, layers: Iterable[str], batches: Iterable[Inputs], mixed_precision: str
) -> dict[str, Moments]:
    """Layers that never run, such as auxiliary heads, are left out, and so is a language model's head."""
    moments: dict[str, Moments] = defaultdict(Moments)
    with on_inputs(model, layers, lambda name, x: moments[name].watch(x, inputs)):
        for inputs in batches:
            with autocast(mixed_precision, inputs.device):
                predict(model, inputs)
    return dict(moments)


@dataclass(frozen=True)
class Innovations:
    """Innovation `i` belongs to channel `i`. Independent channels need no matrices."""

    mean: torch.Tensor
    analyse: torch.Tensor | None = None
    synthesise: torch.Tensor | None = None

    @classmethod
    def of(cls, moments: Moments, order: torch.Tensor) -> "Innovations":
        if moments.independent:
            return cls(moments.mean())
        factor = torch.linalg.cholesky(moments.covariance()[order][:, order])
        inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False)
        rank = order.argsort()
        return cls(moments.mean(), inverse.T[rank][:, rank].float(), factor.T[rank][:, rank].float())

    def effects(self, inputs: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
        """The first-order change of the loss without each innovation, as (sample, channel)."""
        slopes = as_rows(gradients) if self.synthesise is None else as_rows(gradients) @ self.synthesise.T
        return (self._split(as_rows(inputs)) * slopes).float().sum(1)

    def gate(self, inputs: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """`inputs` without the innovations of closed (sample, channel) gates."""
        axis = channel_axis(inputs)
        rows = as_rows(inputs)
        # A fully open gate loses nothing and has no gradient. Finding those would stall a GPU.
        closing = (gates < 1).any(0) if gates.is_cpu and self.synthesise is not None else slice(None)
        lost = self._split(rows, closing) * (1 - gates[:, None, closing]).to(rows)
        lost = lost if self.synthesise is None else lost @ self.synthesise[closing]
        return inputs - lost.reshape(inputs.movedim(axis, -1).shape).movedim(-1, axis)

    def _split(self, rows: torch.Tensor, channels: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        centred = rows - self.mean.to(rows)
        return centred if self.analyse is None else centred @ self.analyse[:, channels]
