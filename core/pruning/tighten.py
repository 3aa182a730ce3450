"""Find the largest plan that is measured to meet the budget."""

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import ProbeConfig
from slimgate.core.measure.cost import CostModel
from slimgate.core.measure.latency_profile import Probe
from slimgate.core.pruning.gates import GateLogits
from slimgate.core.pruning.solver import solve
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Plan

# Around the aim, as shares of the margin. Inside this band another attempt would only chase noise.
_LEAST_HEADROOM, _MOST_HEADROOM = 0.7, 1.5
_RESOLUTION = 0.01


def tighten(
    logits: GateLogits, cost: CostModel, budget: float, limits: Limits, probe: Probe | None, config: ProbeConfig
) -> tuple[Plan, Journal]:
    """Tighten or loosen until the budget holds with the margin. Failing that, give the fastest plan tried."""
    aim = budget / (1 + config.margin)
    journal = Journal()
    if probe is None:
        return solve(logits, cost, aim, limits), journal

    slowest = budget / (1 + _LEAST_HEADROOM * config.margin)
    fastest = budget / (1 + _MOST_HEADROOM * config.margin + _RESOLUTION)
    tried: list[tuple[float, Plan]] = []
    asked = aim
    while len(tried) < config.attempts:
        plan = solve(logits, cost, asked, limits)
        measured = next((latency for latency, earlier in tried if earlier == plan), None)
        if measured is None:
            measured = probe(plan, config.pairs)
            journal.add(len(journal.curves.get("measured_latency", [])), {"measured_latency": measured})
            log.info("A plan measures %.2f×; the aim is %.2f×.", 1 / measured, 1 / aim)
        tried.append((measured, plan))
        if measured <= slowest and (measured >= fastest or limits.structure.removes_nothing(plan)):
            break
        asked *= aim / measured

    meeting = [attempt for attempt in tried if attempt[0] <= slowest]
    measured, plan = max(meeting, key=lambda a: a[0]) if meeting else min(tried, key=lambda a: a[0])
    journal.summary["speedup"] = 1 / measured
    return plan, journal
