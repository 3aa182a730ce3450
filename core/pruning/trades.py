"""What each way of saving time costs, as a curve of offers, and the cheapest mix of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import torch

from slimgate.core.feeding.effort import count_work, work_by_layer
from slimgate.core.measure.latency_profile import CostModel
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.token_damage import schedule
from slimgate.core.structure.form import Form, rank_site
from slimgate.core.structure.limits import Limits

# A price is the damage that is accepted for all of the teacher's latency.
_PRICES = np.geomspace(1e-4, 1e2, 144)
_SPARE_RANK = 1.3  # A layer is factored with so much more than its estimate, and the gates decide what stays.


@dataclass(frozen=True)
class Offer:
    share: float  # Of the latency, that is left.
    damage: float
    ranks: dict[str, int] = field(default_factory=dict)
    tokens: list[float] = field(default_factory=list)  # The share that leaves each block.


NOTHING = Offer(1.0, 0.0)


def cheapest_mix(curves: list[list[Offer]], share: float) -> list[Offer]:
    """One offer of each curve. Shares multiply and damages add. Empty if no mix is fast enough."""
    shares = reduce(np.multiply.outer, (np.array([offer.share for offer in curve]) for curve in curves))
    damages = reduce(np.add.outer, (np.array([offer.damage for offer in curve]) for curve in curves))
    if shares.min() > share:
        return []
    best = np.where(shares <= share, damages, np.inf).argmin()
    return [curve[index] for curve, index in zip(curves, np.unravel_index(best, shares.shape), strict=True)]


def width_offers(damage: dict[str, torch.Tensor], cost: CostModel, limits: Limits) -> Iterator[Offer]:
    whole = limits.structure.fractions({})
    slopes, unpruned = cost.slopes(whole), cost(whole)
    sites = [site for site in limits.sites if site.name in damage]
    sizes = {site.name: np.array(limits.sizes[site.name]) for site in sites}
    lost = {name: _tails(damage[name].sort(descending=True).values)[counts] for name, counts in sizes.items()}
    for price in _PRICES / unpruned:
        chosen = {x.name: np.argmin(lost[x.name] + price * slopes[x.name] * sizes[x.name] / x.size) for x in sites}
        fractions = {site.name: sizes[site.name][chosen[site.name]] / site.size for site in sites}
        yield Offer(cost(whole | fractions) / unpruned, sum(lost[name][at] for name, at in chosen.items()))


def rank_offers(teacher: Bundle, damage: dict[str, torch.Tensor], cost: CostModel, multiple: int) -> Iterator[Offer]:
    """Two halves cost more than the whole until the rank is well down, so a layer may also stay as it is."""
    if not damage:
        return
    factored = teacher.formed(Form(ranks={name: len(values) for name, values in damage.items()}))
    whole, halves = (_layer_costs(model, cost) for model in (teacher, factored))
    unpruned = cost.of(count_work(teacher))(teacher.structure.fractions({}))
    slopes = cost.of(count_work(factored)).slopes(factored.structure.fractions({}))
    options = {}
    for name, values in damage.items():
        ranks = np.arange(multiple, len(values) + 1, multiple)
        added = halves[f"{name}.0"] + halves[f"{name}.1"] - whole[name]
        saved = (slopes[rank_site(name)] * (1 - ranks / len(values)) - added) / unpruned
        options[name] = ranks, saved, _tails(values)[ranks]
    for price in _PRICES:
        share, total, kept = 1.0, 0.0, {}
        for name, (ranks, saved, lost) in options.items():
            if (gains := price * saved - lost).max() > 0:
                best = gains.argmax()
                share, total = share - saved[best], total + lost[best]
                kept[name] = min(len(damage[name]), multiple * round(_SPARE_RANK * ranks[best] / multiple + 0.5))
        yield Offer(share, total, ranks=kept)


def token_offers(teacher: Bundle, damage: np.ndarray, cost: CostModel) -> Iterator[Offer]:
    structure, patches = teacher.structure, teacher.structure.patches
    assert patches is not None
    whole = structure.fractions({})
    slopes, unpruned = cost.slopes(whole), cost(whole)
    attention, mlp = (
        np.array([slopes[f"{block}.{part}"] for block in patches.blocks]) / unpruned
        for part in (patches.parts.attention, patches.parts.mlp[1])
    )
    # The last block passes on no patch at all, as only the prefix is read after it.
    between, free = mlp[:-1] + attention[1:], mlp[-1] * patches.side**2 / (patches.side**2 + patches.prefix)
    fee = 2 * cost.prices.get("macs", 0.0) * patches.side**4 * patches.width / unpruned
    for price in _PRICES:
        shares, total = schedule(damage[:-1], price * between, price * fee)
        before = np.array([1.0, *shares])[:-1]
        fees = fee * (before**2 * (before > shares)).sum()
        yield Offer(1 - free - between @ (1 - np.array(shares)) + fees, total, tokens=[*shares, 0.0])


def _layer_costs(bundle: Bundle, cost: CostModel) -> dict[str, float]:
    return {
        name: sum(cost.prices.get(kind, 0.0) * amount for kind, amount in work.items())
        for name, work in work_by_layer(bundle).items()
    }


def _tails(falling: torch.Tensor) -> np.ndarray:
    """The damage when so many are kept."""
    return np.append(falling.double().flip(0).cumsum(0).flip(0).numpy(), 0.0)
