"""Estimate, for each unit, how much its removal would change the teacher's predictions.

The estimate is second order and assumes the refit: a unit that the others predict is cheap to lose,
however large it is. docs/method.md gives the reasoning.
"""

from collections.abc import Iterator

import torch
from scipy.optimize import isotonic_regression
from torch import nn

from slimgate.core.base.progress import track
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.data.batch import Inputs
from slimgate.core.measure.innovations import Innovations, Moments
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.models.inference import autocast, folded_copy, predict
from slimgate.core.structure.layers import channel_range, on_inputs
from slimgate.core.structure.sites import Site, Span

_ELIMINATION_ROUNDS = 24

# For each consumer: its input, and the gradient of the loss there.
Signals = dict[str, tuple[torch.Tensor, torch.Tensor]]


def score_units(teacher: Bundle, feed: Feed, config: ImportanceConfig) -> dict[str, torch.Tensor]:
    """The damage of each unit of each site but blocks, if all less important units are gone already."""
    sites = [site for site in teacher.structure.sites if site.consumers]
    if config.method == "magnitude":
        return {site.name: _magnitude(teacher.model, site) for site in sites}

    model, temperature = folded_copy(teacher, feed.device), feed.task.temperature
    samples = feed.effort.count(config.samples, usual=512, least=96)
    consumers = teacher.structure.by_layer("consumers")
    seen = {name: (Moments(), Moments()) for name in consumers}
    for batch, signals in _signals(model, list(consumers), feed, "ranking units", samples, temperature):
        for name, signal in signals.items():
            for moments, tensor in zip(seen[name], signal, strict=True):
                moments.add(batch.real(tensor))

    orders = {}
    bases: dict[Span, Innovations] = {}
    for site in sites:
        parts = {
            span: (seen[span.layer][0].part(site.extent(span)), seen[span.layer][1].part(site.extent(span)))
            for span in site.consumers
        }
        orders[site.name] = _order_units(site, list(parts.values()))
        channels = site.channels(orders[site.name])
        bases |= {span: Innovations.of(inputs, channels) for span, (inputs, _) in parts.items()}
    del seen

    # New samples, so that directions which only fit the first ones get no credit. Padding has no gradient.
    squares = {site.name: torch.zeros(site.size, device=feed.device) for site in sites}
    for batch, signals in _signals(model, list(consumers), feed, "weighing units", samples, temperature):
        for site in sites:
            effects = torch.zeros(batch.samples, site.size, device=feed.device)
            for span in site.consumers:
                with autocast(feed.mixed_precision, feed.device):
                    by_channel = bases[span].effects(
                        *(channel_range(x, site.extent(span)) for x in signals[span.layer])
                    )
                effects += by_channel.reshape(batch.samples, -1, site.size, site.unit).sum((1, 3))
            squares[site.name] += effects.square().sum(0)
    return {name: _descending(squares[name].cpu() / (2 * samples), orders[name]) for name in squares}


def _signals(
    model: nn.Module, consumers: list[str], feed: Feed, label: str, samples: int, temperature: float
) -> Iterator[tuple[Inputs, Signals]]:
    generator, size = torch.Generator(feed.device).manual_seed(feed.seed), feed.effort.batch_size
    seen: dict[str, torch.Tensor] = {}

    def keep(name: str, x: torch.Tensor) -> torch.Tensor:
        # A view of its own, so that a stream's gradient here leaves out the shortcut's share.
        seen[name] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        return seen[name]

    def projection(logits: torch.Tensor, _: slice) -> dict[str, torch.Tensor]:
        return {label: (logits * feed.task.direction(logits, temperature, generator)).sum(1).mean()}

    for number in track(range(-(-samples // size)), label):
        inputs = feed.batch(label, number, size).inputs
        with on_inputs(model, consumers, keep), autocast(feed.mixed_precision, feed.device):
            logits = predict(model, inputs)
            total = logits.mean(projection)[label] * len(logits.rows)
        gradients = torch.autograd.grad(total, list(seen.values()), materialize_grads=True)
        yield (
            inputs,
            {name: (x.detach(), gradient) for (name, x), gradient in zip(seen.items(), gradients, strict=True)},
        )


def _order_units(site: Site, consumers: list[tuple[Moments, Moments]]) -> list[int]:
    """Units from most to least important, by backward elimination (Optimal Brain Surgeon)."""
    inverses = [torch.linalg.inv(inputs.covariance()) for inputs, _ in consumers]
    sensitivities = [gradients.total() for _, gradients in consumers]
    alive = torch.arange(site.size)
    removed: list[int] = []
    while len(alive):
        damage = torch.stack(
            [
                torch.linalg.solve(_blocks(inverse, site.unit), _blocks(sensitivity, site.unit))
                for inverse, sensitivity in zip(inverses, sensitivities, strict=True)
            ]
        )
        ranked = damage.diagonal(dim1=2, dim2=3).sum((0, 2)).argsort(stable=True).tolist()
        count = -(-site.size // _ELIMINATION_ROUNDS)
        going, staying = ranked[:count], ranked[count:]
        removed += alive[going].tolist()
        alive = alive[staying]
        gone, kept = site.channels(going), site.channels(staying)
        for index, (inverse, sensitivity) in enumerate(zip(inverses, sensitivities, strict=True)):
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
    """For each unit, of all weights that read it."""
    weights = [model.get_parameter(f"{span.layer}.weight").detach()[:, site.extent(span)] for span in site.consumers]
    return torch.cat([weight.transpose(0, 1).reshape(site.size, -1) for weight in weights], 1).norm(order, dim=1)


def _magnitude(model: nn.Module, site: Site) -> torch.Tensor:
    """Each unit's share of the squared weights that read it."""
    energy = weight_norms(model, site, 2).square()
    return (energy / energy.sum().clamp_min(1e-20)).clamp_min(1e-20)
