"""What can be pruned. A model family fills in these types; everything else derives from them."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from slimgate.core.recipe import SiteKind

# The kept units of each site, ascending. A site that is not listed keeps all of its units.
Plan = dict[str, list[int]]


@dataclass(frozen=True)
class Branch:
    """The residual branch of a block that computes `x + branch(x)`. All fields name modules."""

    entry: str  # Its input is `x`.
    last: str  # The last convolution or linear layer.
    exit: str  # Its output is added to `x`: `last` itself, or a per-channel affine map of it.
    bypassed: tuple[str, ...]  # When the block is dropped, these pass their input on,
    zeroed: tuple[str, ...] = ()  # and these give zero.


@dataclass(frozen=True)
class Site:
    """Units that are kept or removed together with every tensor slice that belongs to them."""

    name: str
    kind: SiteKind
    size: int
    unit: int = 1  # Channels in a unit: more than one for attention heads.
    producers: tuple[str, ...] = ()  # Modules and bare parameters whose output channels these are.
    consumers: tuple[str, ...] = ()  # Convolutions and linear layers that read the channels.
    norms: tuple[str, ...] = ()  # Layer norms across the channels.
    block: str | None = None  # The block site that takes this site with it.
    branch: Branch | None = None  # For a block site, whose one unit is the branch.

    @property
    def width(self) -> int:
        return self.size * self.unit

    def channels(self, units: list[int]) -> torch.Tensor:
        return (torch.tensor(units, dtype=torch.long)[:, None] * self.unit + torch.arange(self.unit)).flatten()

    def kept(self, plan: Plan) -> list[int]:
        return plan.get(self.name, list(range(self.size)))


@dataclass(frozen=True)
class Tap:
    """A module whose output the student learns to match. Its channels are those of `site`."""

    module: str
    site: str


@dataclass(frozen=True)
class Structure:
    sites: tuple[Site, ...]
    taps: tuple[Tap, ...]
    int8: Literal["static", "dynamic"]
    folds: tuple[tuple[str, str], ...] = ()  # A convolution, and the BatchNorm that alone reads it.
    left_whole: dict[str, str] = field(default_factory=dict)  # What cannot be pruned, and why.

    def __getitem__(self, name: str) -> Site:
        return next(site for site in self.sites if site.name == name)

    def keep_all(self) -> Plan:
        return {site.name: list(range(site.size)) for site in self.sites}

    def fractions(self, plan: Plan) -> dict[str, float]:
        return {site.name: len(site.kept(plan)) / site.size for site in self.sites}

    def removes_nothing(self, plan: Plan) -> bool:
        return all(fraction == 1 for fraction in self.fractions(plan).values())


def channel_axis(activation: torch.Tensor) -> int:
    """Feature maps are (batch, channel, row, column); tokens and vectors have channels last."""
    return 1 if activation.ndim == 4 else -1


def as_rows(activation: torch.Tensor) -> torch.Tensor:
    """An activation as (batch, position, channel)."""
    axis = channel_axis(activation)
    return activation.movedim(axis, -1).reshape(len(activation), -1, activation.shape[axis])


def weighted_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
