"""The gated student: a copy of the teacher, with a gate logit for each unit that may go."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from scipy.optimize import brentq

from slimgate.core.base.progress import log
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.measure.latency_profile import CostModel, LatencyProfile
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.pruning.checks import check_surgery
from slimgate.core.pruning.gates import GateLogits, expected_fractions, project
from slimgate.core.pruning.importance import score_units
from slimgate.core.structure.limits import Limits

_SHARPNESS = 3.0  # Logits for each factor of e in damage per latency.
_BALANCING_ROUNDS = 8
_HEADROOM = 1.1  # The gates start this far above the budget, and training decides what else goes.
_CLEARLY_INSIDE = 0.85
_GATES, _COST = "gates.safetensors", "cost.json"


@dataclass(frozen=True)
class GatedStudent:
    bundle: Bundle
    logits: GateLogits  # Empty when the target needs no pruning.
    cost: CostModel  # With the corrections of all probes so far.

    def save(self, folder: Path) -> None:
        self.bundle.save(folder)
        save_file({name: values.clone() for name, values in self.logits.items()}, folder / _GATES)
        (folder / _COST).write_text(self.cost.model_dump_json())

    @classmethod
    def open(cls, folder: Path) -> "GatedStudent":
        bundle, stored = Bundle.open(folder), load_file(folder / _GATES)
        # The order of the sites decides which random numbers each one draws.
        logits = {site.name: stored[site.name].clone() for site in bundle.structure.sites if site.name in stored}
        return cls(bundle, logits, CostModel.model_validate_json((folder / _COST).read_text()))


def build_gated_student(
    teacher: Bundle, feed: Feed, profile: LatencyProfile, budget: float, config: ImportanceConfig
) -> GatedStudent:
    limits = Limits(teacher.structure, profile.pruning)
    if budget == 1 or profile.cost(teacher.structure.fractions({})) <= _CLEARLY_INSIDE * budget:
        log.info("The target is met in %s with nothing pruned.", profile.precision.name)
        return GatedStudent(teacher, {}, profile.cost)
    check_surgery(teacher, limits)
    logits = initial_logits(score_units(teacher, feed, config), profile.cost, _HEADROOM * budget, limits)
    return GatedStudent(teacher, logits, profile.cost)


def initial_logits(damage: dict[str, torch.Tensor], cost: CostModel, budget: float, limits: Limits) -> GateLogits:
    """Rank all units by damage per latency saved, and centre the logits where the budget runs out."""
    fractions = dict.fromkeys(limits.sizes, 1.0)
    logits: GateLogits = {}

    def centred(price: float, scores: GateLogits) -> GateLogits:
        return project({name: _SHARPNESS * (score - price) for name, score in scores.items()}, limits)

    def excess(price: float, scores: GateLogits) -> float:
        return float(cost(expected_fractions(centred(price, scores), limits))) - budget

    # What a unit costs depends on the widths of its neighbours, which depend on the result.
    for _ in range(_BALANCING_ROUNDS):
        slopes = cost.slopes(fractions)
        scores = {}
        for site in limits.sites:
            worth = _block_damage(site.name, damage, logits, limits) if site.kind == "block" else damage[site.name]
            scores[site.name] = (worth * site.size / max(slopes[site.name], 1e-9)).log()
        if not scores:
            return {}
        everything = torch.cat(list(scores.values()))
        low, high = everything.min().item() - 3, everything.max().item() + 3
        if excess(low, scores) <= 0:
            price = low
        else:
            price = high if excess(high, scores) >= 0 else brentq(excess, low, high, (scores,), xtol=1e-3)
        logits = centred(price, scores)
        kept = expected_fractions(logits, limits)
        # An inner site keeps its price when its block closes, or it would reopen for free.
        fractions = {
            name: 1.0 if name in limits.blocks else (fraction + kept[name].item()) / 2
            for name, fraction in fractions.items()
        }
    return logits


def _block_damage(block: str, damage: dict[str, torch.Tensor], logits: GateLogits, limits: Limits) -> torch.Tensor:
    """Dropping a block does what emptying any one of its inner sites would."""
    remaining = [
        (damage[site.name] * (logits[site.name].sigmoid() if site.name in logits else 1)).sum()
        for site in limits.structure.sites
        if site.block == block
    ]
    # A block with no inner site has no estimate, and starts as the most valuable.
    return torch.stack(remaining or [values.sum() for values in damage.values()] or [torch.ones(())]).max()[None]
