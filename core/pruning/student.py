"""The gated student: the teacher in the chosen form, with a gate logit for each unit that may go."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file
from scipy.optimize import brentq

from slimgate.core.base.journal import Journal
from slimgate.core.config.recipe import PruningConfig
from slimgate.core.measure.latency_profile import CostModel
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.gates import GateLogits, expected_fractions, project
from slimgate.core.structure.form import Form
from slimgate.core.structure.limits import Limits

_SHARPNESS = 3.0  # Logits for each factor of e in damage per latency.
_BALANCING_ROUNDS = 8
HEADROOM = 1.1  # The gates start this far above the budget, and training decides what else goes.
_GATES, _COST, _RIVALS, _AS_CUT = "gates.safetensors", "cost.json", "rivals.json", "as_cut.json"
_FORMS = TypeAdapter(list[Form])


@dataclass(frozen=True)
class GatedStudent:
    bundle: Bundle
    logits: GateLogits  # These are empty when the target needs no pruning.
    cost: CostModel  # It has the corrections of all probes so far.
    rivals: list[Form] = field(default_factory=list)  # The forms that meet the target with no cut and no training.
    as_cut: Journal | None = None  # Its held-out figures, if it follows a champion and so is cut already.

    def limits(self, config: PruningConfig) -> Limits:
        return Limits(self.bundle.structure, config, self.logits.keys())

    def save(self, folder: Path) -> None:
        self.bundle.save(folder)
        save_file({name: values.clone() for name, values in self.logits.items()}, folder / _GATES)
        (folder / _COST).write_text(self.cost.model_dump_json())
        (folder / _RIVALS).write_bytes(_FORMS.dump_json(self.rivals))
        if self.as_cut:
            (folder / _AS_CUT).write_text(self.as_cut.model_dump_json())

    @classmethod
    def open(cls, folder: Path) -> "GatedStudent":
        bundle, stored = Bundle.open_sharing(folder), load_file(folder / _GATES)
        # The order of the sites decides which random numbers each one draws.
        logits = {site.name: stored[site.name].clone() for site in bundle.structure.sites if site.name in stored}
        cost, path = CostModel.model_validate_json((folder / _COST).read_text()), folder / _RIVALS
        as_cut = Journal.model_validate_json((folder / _AS_CUT).read_bytes()) if (folder / _AS_CUT).exists() else None
        return cls(bundle, logits, cost, _FORMS.validate_json(path.read_bytes()) if path.exists() else [], as_cut)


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
        if site.block == block and site.kind != "rank"
    ]
    # A block with no inner site has no estimate, and starts as the most valuable.
    return torch.stack(remaining or [values.sum() for values in damage.values()] or [torch.ones(())]).max()[None]
