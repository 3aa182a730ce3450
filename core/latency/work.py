"""How much work a model does, as products of the kept fractions of its sites."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch

from slimgate.core.export.bundle import Bundle
from slimgate.core.hooks import on_outputs
from slimgate.core.pruning.sites import as_rows, weighted_layers

# The amount of work at full width, by the sites whose kept fractions scale it.
Amounts = dict[tuple[str, ...], float]


def count_work(teacher: Bundle) -> dict[str, Amounts]:
    """Multiply-accumulates, weights, values read and written, and kernel launches, for one sample."""
    layers, sites = weighted_layers(teacher.model), teacher.structure.sites
    positions: dict[str, int] = {}
    with torch.no_grad(), on_outputs(teacher.model, layers, lambda n, y: positions.update({n: as_rows(y).shape[1]})):
        teacher.model(teacher.example(1))

    work: dict[str, Amounts] = defaultdict(lambda: defaultdict(float))
    for name, count in positions.items():
        weight = layers[name].weight
        read = [site.name for site in sites if name in site.consumers]
        written = [site.name for site in sites if name in site.producers]
        block = [site.name for site in sites if site.kind == "block" and name.startswith(f"{site.name}.")]
        work["macs"][*read, *written, *block] += count * weight.numel()
        work["weights"][*read, *written, *block] += weight.numel()
        work["read"][*read, *block] += count * weight[0].numel()
        work["written"][*written, *block] += count * len(weight)
        work["launches"][*block,] += 1
    for site in sites:
        if site.kind == "heads":
            scores = positions[site.consumers[0]] ** 2
            scaled_by = (site.name, site.block) if site.block else (site.name,)
            work["macs"][scaled_by] += 2 * scores * site.width
            work["scores"][scaled_by] += scores * site.size
    return work


def total(amounts: Amounts, fractions: Mapping[str, float]) -> float:
    return sum(amount * math.prod(fractions[site] for site in sites) for sites, amount in amounts.items())
