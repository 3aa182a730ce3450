"""From gate logits to a plan that fits a budget: by the cost model, or by measurement."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import torch

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import ProbeConfig
from slimgate.core.measure.latency_profile import CostModel, Probe
from slimgate.core.pruning.gates import GateLogits
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan

Candidate = TypeVar("Candidate")

# This is a share of the margin. A probe gives the low end of its interval, which takes the place of this much.
_IN_THE_PROBE = 0.028
_BAND = 0.014  # Inside it, another attempt would only chase noise.


@dataclass(frozen=True)
class _Step:
    """Shrinks a site, and those that must stay like it, from one allowed size to the next."""

    score: float
    sites: tuple[str, ...]
    before: int
    after: int


def solve(logits: GateLogits, cost: CostModel, budget: float, limits: Limits) -> Plan:
    """Remove the least wanted units until the budget holds, then put back whatever still fits.

    Gives the smallest allowed plan if the budget is out of reach.
    """
    ranked = {name: values.argsort(descending=True, stable=True) for name, values in logits.items()}
    steps = []
    for names in dict.fromkeys(limits.alike[name] for name in ranked):
        sizes, values = limits.sizes[names[0]], torch.stack([logits[name][ranked[name]] for name in names]).mean(0)
        steps += [_Step(values[after:before].mean().item(), names, before, after) for after, before in pairwise(sizes)]
    steps.sort(key=lambda step: (step.score, -step.before))

    full = {name: sizes[-1] for name, sizes in limits.sizes.items()}
    counts = dict(full)

    def latency(counts: dict[str, int]) -> float:
        return cost({name: count / full[name] for name, count in counts.items()})

    taken = []
    for step in steps:
        if latency(counts) <= budget:
            break
        dropped = [block for block in limits.blocks if counts[block] == 0]
        if step.after > 0 or limits.may_drop([*dropped, *step.sites]):
            counts |= {name: min(counts[name], step.after) for name in step.sites}
            taken.append(step)
    for step in reversed(taken):
        restored = counts | dict.fromkeys(step.sites, step.before)
        if counts[step.sites[0]] == step.after and latency(restored) <= budget:
            counts = restored

    return {
        name: sorted(ranked[name][:count].tolist()) if name in ranked else list(range(count))
        for name, count in counts.items()
    }


@dataclass(frozen=True)
class Landing:
    """Where a candidate's latency should lie: just inside the budget, as more speed is quality given away."""

    budget: float
    config: ProbeConfig

    @property
    def slowest(self) -> float:
        return self.budget / (1 + max(0.0, self.config.margin - _IN_THE_PROBE))

    @property
    def aim(self) -> float:
        return self.slowest / (1 + _BAND / 2) if self.config.enabled else self.budget / (1 + self.config.margin)

    def approach(
        self, make: Callable[[float], Candidate], measure: Callable[[Candidate], float] | None
    ) -> tuple[Candidate, Journal]:
        """`make` takes a predicted latency. If no candidate is fast enough, gives the fastest that was tried."""
        journal, asked = Journal(), self.aim
        if measure is None:
            return make(self.budget / (1 + self.config.margin)), journal

        tried: list[tuple[float, Candidate]] = []
        while len(tried) < self.config.attempts:
            candidate = make(asked)
            measured = next((latency for latency, earlier in tried if earlier == candidate), None)
            if measured is None:
                measured = measure(candidate)
                journal.add(len(journal.curves.get("measured_latency", [])), {"measured_latency": measured})
                log.info("A plan measures %.2f×; the aim is %.2f×.", 1 / measured, 1 / self.aim)
            tried.append((measured, candidate))
            if self.slowest / (1 + _BAND) <= measured <= self.slowest:
                break
            asked *= self.aim / measured

        meeting = [attempt for attempt in tried if attempt[0] <= self.slowest]
        measured, candidate = max(meeting, key=lambda a: a[0]) if meeting else min(tried, key=lambda a: a[0])
        journal.summary["speedup"] = 1 / measured
        return candidate, journal


def tighten(
    logits: GateLogits, cost: CostModel, budget: float, limits: Limits, probe: Probe | None, config: ProbeConfig
) -> tuple[Plan, Journal]:
    measure = (lambda plan: probe(plan, config.pairs)) if probe else None
    return Landing(budget, config).approach(lambda asked: solve(logits, cost, asked, limits), measure)
