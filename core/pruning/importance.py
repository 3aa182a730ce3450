"""Estimate, for each unit, how much its removal would change the teacher's predictions.

The estimate is second order and assumes the refit: a unit that the others predict is cheap to lose,
however large it is. docs/method.md gives the reasoning.
"""

from dataclasses import dataclass, field

import torch
from scipy.optimize import isotonic_regression
from torch import nn

from slimgate.core.base.linear_algebra import solve_each
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.feeding.effort import Effort
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import autocast, folded_copy
from slimgate.core.measure.innovations import Innovations, Moments
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.low_rank import Components
from slimgate.core.pruning.signals import Signals, signals
from slimgate.core.structure.factors import Basis
from slimgate.core.structure.layers import channel_range
from slimgate.core.structure.sites import Site, Span

_ELIMINATION_ROUNDS = 24


@dataclass(frozen=True)
class Importance:
    """The damage of each unit or component, if all less important ones are gone already."""

    units: dict[str, torch.Tensor]  # Each site has these, unless it is a block.
    components: dict[str, torch.Tensor] = field(default_factory=dict)  # Each layer's are in falling order.
    bases: dict[str, Basis] = field(default_factory=dict)


@dataclass(frozen=True)
class Ranking:
    """What is most important, without how much. That is enough where the widths and ranks are settled."""

    orders: dict[str, list[int]]  # Each site's units, the most important first.
    bases: dict[str, Basis]


def score_units(teacher: Bundle, feed: Feed, config: ImportanceConfig) -> dict[str, torch.Tensor]:
    return measure_importance(teacher, feed, config, []).units


def count_samples(effort: Effort, config: ImportanceConfig) -> int:
    return effort.count(config.samples, usual=512, least=96)


def measure_importance(teacher: Bundle, feed: Feed, config: ImportanceConfig, layers: list[str]) -> Importance:
    """Measures the teacher's units and the components of `layers`, in the same two passes."""
    sites = [site for site in teacher.structure.sites if site.consumers]
    if config.method == "magnitude":
        return Importance({site.name: _magnitude(teacher.model, site) for site in sites})

    model, samples = folded_copy(teacher, feed.device), count_samples(feed.effort, config)
    units, components = _rank(model, feed, sites, layers, samples)
    # New samples, so that directions which only fit the first ones get no credit. Padding has no gradient.
    for found in signals(model, _watched(sites, layers), layers, feed, "weighing units", samples):
        with autocast(feed.mixed_precision, feed.device):
            units.weigh(found)
            components.weigh(found)
        del found
    return Importance(
        {name: _descending(x.cpu() / (2 * samples), units.orders[name]) for name, x in units.squares.items()},
        {name: _descending(x.cpu() / (2 * samples), list(range(len(x)))) for name, x in components.squares.items()},
        _bases_on_cpu(components),
    )


def measure_ranking(
    teacher: Bundle, feed: Feed, config: ImportanceConfig, sites: list[Site], layers: list[str]
) -> Ranking:
    """Runs only the first pass of `measure_importance`, and only for these sites and layers."""
    if config.method == "magnitude" or not (sites or layers):
        return Ranking({x.name: _magnitude(teacher.model, x).argsort(descending=True).tolist() for x in sites}, {})
    model, samples = folded_copy(teacher, feed.device), count_samples(feed.effort, config)
    units, components = _rank(model, feed, sites, layers, samples)
    return Ranking(units.orders, _bases_on_cpu(components))


def _rank(
    model: nn.Module, feed: Feed, sites: list[Site], layers: list[str], samples: int
) -> tuple["_Units", Components]:
    units, components = _Units(sites), Components(model, layers)
    for found in signals(model, _watched(sites, layers), layers, feed, "ranking units", samples):
        units.observe(found)
        components.observe(found)
        del found
    units.decompose()
    components.decompose()
    return units, components


def _watched(sites: list[Site], layers: list[str]) -> list[str]:
    """The layers whose inputs are needed, each once."""
    consumers = [span.layer for site in sites for span in site.consumers]
    return list(dict.fromkeys([*consumers, *layers]))


def _bases_on_cpu(components: Components) -> dict[str, Basis]:
    return {name: Basis(basis.analyse.cpu(), basis.synthesise.cpu()) for name, basis in components.bases.items()}


class _Units:
    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites
        self._moments = {span.layer: (Moments(), Moments()) for site in sites for span in site.consumers}
        self._bases: dict[Span, Innovations] = {}
        self.orders: dict[str, list[int]] = {}
        self.squares: dict[str, torch.Tensor] = {}

    def observe(self, found: Signals) -> None:
        for name, (inputs, gradients) in self._moments.items():
            inputs.watch(found.inputs[name], found.batch)
            gradients.watch(found.input_gradients[name], found.batch)

    def decompose(self) -> None:
        for site in self._sites:
            extents = {span: site.extent(span) for span in site.consumers}
            parts = {span: [x.part(extents[span]) for x in self._moments[span.layer]] for span in site.consumers}
            order = self.orders[site.name] = _order_units(site, [(inputs, slopes) for inputs, slopes in parts.values()])
            self._bases |= {span: Innovations.of(x, site.channels(order, span.unit)) for span, (x, _) in parts.items()}
        self._moments.clear()

    def weigh(self, found: Signals) -> None:
        for site in self._sites:
            effects = torch.zeros(found.batch.samples, site.size, device=found.batch.device)
            for span in site.consumers:
                pair = (found.inputs[span.layer], found.input_gradients[span.layer])
                by_channel = self._bases[span].effects(*(channel_range(x, site.extent(span)) for x in pair))
                effects += by_channel.reshape(len(effects), -1, site.size, site.unit_in(span)).sum((1, 3))
            self.squares[site.name] = effects.square().sum(0) + self.squares.get(site.name, 0)


def _order_units(site: Site, consumers: list[tuple[Moments, Moments]]) -> list[int]:
    """Units from most to least important, by backward elimination (Optimal Brain Surgeon)."""
    alone = consumers[0][0].mean().new_zeros(site.size, dtype=torch.float64)
    for inputs, gradients in (pair for pair in consumers if pair[0].independent):
        alone += (inputs.covariance() * gradients.total()).reshape(site.size, -1).sum(1)
    consumers = [pair for pair in consumers if not pair[0].independent]
    inverses = [torch.linalg.inv(inputs.covariance()) for inputs, _ in consumers]
    sensitivities = [gradients.total() for _, gradients in consumers]
    units = [len(inverse) // site.size for inverse in inverses]
    alive = torch.arange(site.size)
    removed: list[int] = []
    while len(alive):
        damage = alone[alive]
        for inverse, sensitivity, unit in zip(inverses, sensitivities, units, strict=True):
            blocks = solve_each(_blocks(inverse, unit), _blocks(sensitivity, unit))
            damage = damage + blocks.diagonal(dim1=1, dim2=2).sum(1)
        ranked = damage.argsort(stable=True).tolist()
        count = -(-site.size // _ELIMINATION_ROUNDS)
        going, staying = ranked[:count], ranked[count:]
        removed += alive[going].tolist()
        alive = alive[staying]
        for index, (inverse, sensitivity, unit) in enumerate(zip(inverses, sensitivities, units, strict=True)):
            gone, kept = site.channels(going, unit), site.channels(staying, unit)
            # The removed channels' work passes to the kept ones that predict them.
            transfer = torch.linalg.solve(inverse[gone][:, gone], inverse[gone][:, kept]).T
            inverses[index] = inverse[kept][:, kept] - transfer @ inverse[gone][:, kept]
            passed = sensitivity[kept] - transfer @ sensitivity[gone]
            sensitivities[index] = passed[:, kept] - passed[:, gone] @ transfer.T
    return removed[::-1]


def _blocks(matrix: torch.Tensor, unit: int) -> torch.Tensor:
    units = len(matrix) // unit
    return matrix.reshape(units, unit, units, unit).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _descending(estimates: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Smooth the estimates so that they fall strictly along `order`."""
    smooth = torch.tensor(isotonic_regression(estimates[order].double().numpy(), increasing=False).x.copy())
    damage = torch.empty(len(order))
    damage[order] = (smooth.clamp_min(1e-20) * torch.linspace(1.05, 0.95, len(order))).float()
    return damage


def weight_norms(model: nn.Module, site: Site, order: int) -> torch.Tensor:
    """Gives, for each unit, the norm of all weights that read it."""
    weights = [
        model.get_parameter(f"{span.layer}.weight").detach().float()[:, site.extent(span)] for span in site.consumers
    ]
    return torch.cat([weight.transpose(0, 1).reshape(site.size, -1) for weight in weights], 1).norm(order, dim=1)


def _magnitude(model: nn.Module, site: Site) -> torch.Tensor:
    """Each unit's share of the squared weights that read it."""
    energy = weight_norms(model, site, 2).square()
    return (energy / energy.sum().clamp_min(1e-20)).clamp_min(1e-20)
