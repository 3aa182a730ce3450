"""Choose the layers of a language model that get 4 bits: those that save the most time for their damage."""

import math
from collections.abc import Callable

from slimgate.core.base.progress import log
from slimgate.core.runtimes.quantize import PrecisionPlan

_LEFT_BY_FEEDBACK = 0.4  # Of the damage that the nearest values do.
_ATTEMPTS = 3


def choose_bits(
    plan: PrecisionPlan,
    damage: dict[str, float],
    sizes: dict[str, int],
    speedup_of: Callable[[PrecisionPlan], float],
    needed: float,
    kl_per_doubling: float,
) -> PrecisionPlan:
    """No more than the `needed` speed-up takes, and none whose time pruning would save for less."""
    order = sorted(damage, key=lambda name: damage[name] / sizes[name])

    def narrowing(count: int) -> PrecisionPlan:
        return plan.model_copy(update={"wide_layers": sorted(order[count:])})

    latency, fastest = (1 / speedup_of(narrowing(count)) for count in (0, len(order)))
    for_each_weight, count = max(0.0, latency - fastest) / sum(sizes.values()), 0
    for _ in range(_ATTEMPTS):
        before = count
        for name in order[count:]:
            shorter = max(fastest, latency - for_each_weight * sizes[name])
            if latency <= 1 / needed or _LEFT_BY_FEEDBACK * damage[name] >= kl_per_doubling * math.log2(
                latency / shorter
            ):
                break
            latency, count = shorter, count + 1
        if count in (before, len(order)):
            break
        latency = 1 / speedup_of(narrowing(count))
    log.info("%d of %d layers get 4 bits, and the others 8.", count, len(order))
    return narrowing(count)
