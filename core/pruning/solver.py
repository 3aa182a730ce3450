"""Turn gate logits into a plan that fits a latency budget."""

from dataclasses import dataclass
from itertools import pairwise

from slimgate.core.measure.cost import CostModel
from slimgate.core.pruning.gates import GateLogits
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan


@dataclass(frozen=True)
class _Step:
    """Shrinks a site from one allowed size to the next."""

    score: float
    site: str
    before: int
    after: int


def solve(logits: GateLogits, cost: CostModel, budget: float, limits: Limits) -> Plan:
    """Remove the least wanted units until the budget holds, then put back whatever still fits.

    Gives the smallest allowed plan if the budget is out of reach.
    """
    ranked = {name: values.argsort(descending=True, stable=True) for name, values in logits.items()}
    steps = []
    for name, order in ranked.items():
        sizes, values = limits.sizes[name], logits[name][order]
        steps += [_Step(values[after:before].mean().item(), name, before, after) for after, before in pairwise(sizes)]
    steps.sort(key=lambda step: (step.score, -step.before))

    full = {name: sizes[-1] for name, sizes in limits.sizes.items()}
    counts = dict(full)

    def latency(counts: dict[str, int]) -> float:
        return cost({name: count / full[name] for name, count in counts.items()})

    taken = []
    for step in steps:
        if latency(counts) <= budget:
            break
        if step.after > 0 or sum(counts[block] == 0 for block in limits.blocks) < limits.most_dropped:
            counts[step.site] = min(counts[step.site], step.after)
            taken.append(step)
    for step in reversed(taken):
        if counts[step.site] == step.after and latency(counts | {step.site: step.before}) <= budget:
            counts[step.site] = step.before

    return {
        name: sorted(ranked[name][:count].tolist()) if name in ranked else list(range(count))
        for name, count in counts.items()
    }
