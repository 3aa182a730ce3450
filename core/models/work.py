"""How much work a model does, as products of the kept fractions of its sites."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import product

import torch

from slimgate.core.models.bundle import Bundle
from slimgate.core.structure.hooks import on_outputs
from slimgate.core.structure.layers import as_rows, is_grouped, weighted_layers
from slimgate.core.structure.sites import Site, Span

# The amount of work at full width, by the sites whose kept fractions scale it.
Amounts = dict[tuple[str, ...], float]


def count_work(teacher: Bundle) -> dict[str, Amounts]:
    """Multiply-accumulates, weights, values read and written, and kernel launches, for one sample."""
    layers, structure = weighted_layers(teacher.model), teacher.structure
    calls: list[tuple[str, torch.Size]] = []
    with torch.no_grad(), on_outputs(teacher.model, layers, lambda name, y: calls.append((name, as_rows(y).shape))):
        teacher.model(*teacher.example(1))

    consumers, producers = structure.by_layer("consumers"), structure.by_layer("producers")
    work: dict[str, Amounts] = defaultdict(lambda: defaultdict(float))
    for name, (windows, positions, _) in calls:
        weight, count = layers[name].weight, windows * positions
        inputs = _shares(consumers.get(name, []), weight.shape[1])
        outputs = _shares(producers.get(name, []), len(weight))
        block = [site.name for site in structure.sites if site.branch and site.branch.holds(name)]
        arithmetic = "grouped_macs" if is_grouped(layers[name]) else "macs"
        for (read, read_share), (written, written_share) in product(inputs.items(), outputs.items()):
            work[arithmetic][*read, *written, *block] += count * weight.numel() * read_share * written_share
            work["weights"][*read, *written, *block] += weight.numel() * read_share * written_share
        if not is_grouped(layers[name]):
            for read, share in inputs.items():
                work["read"][*read, *block] += count * weight[0].numel() * share
        for written, share in outputs.items():
            work["written"][*written, *block] += count * len(weight) * share
        work["launches"][*block,] += 1
    for site in structure.sites:
        if site.kind == "heads":
            windows, positions, _ = dict(calls)[site.consumers[0].layer]
            scaled_by = (site.name, site.block) if site.block else (site.name,)
            work["macs"][scaled_by] += 2 * windows * positions**2 * site.width
            work["scores"][scaled_by] += windows * positions**2 * site.size
    return work


def count_macs(work: dict[str, Amounts], fractions: Mapping[str, float]) -> int:
    return round(sum(total(work.get(kind, {}), fractions) for kind in ("macs", "grouped_macs")))


def _shares(spans: list[tuple[Site, Span]], channels: int) -> Amounts:
    """How a layer's channels divide among sites. Those of no site are listed under none."""
    counts: dict[tuple[str, ...], int] = defaultdict(int)
    for site, span in spans:
        counts[site.name,] += site.size * (span.unit or site.unit)
    counts[()] = channels - sum(counts.values())
    return {sites: count / channels for sites, count in counts.items() if count}


def total(amounts: Amounts, fractions: Mapping[str, float]) -> float:
    return sum(amount * math.prod(fractions[site] for site in sites) for sites, amount in amounts.items())
