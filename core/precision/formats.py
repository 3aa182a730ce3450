"""Choose a format for each layer of a language model, by its damage for each millisecond that it saves."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from slimgate.core.base.progress import log
from slimgate.core.measure.frontier import is_gain
from slimgate.core.runtimes.grids import BLOCK
from slimgate.core.runtimes.quantize import PrecisionPlan

_LEFT_BY_GPTQ = 0.4  # Of the damage that the nearest values do.
_ATTEMPTS = 3
Damage = Mapping[str, float]  # This maps a layer to the KL that it adds.


class _Narrowing(NamedTuple):
    layer: str
    format: str
    damage: float  # This is added to the damage of the layer's format before.
    saving: float  # This is a share of the teacher's latency.


def choose_formats(
    plan: PrecisionPlan,
    damage_in: Callable[[str], Damage],
    sizes: Mapping[str, int],
    speedup_of: Callable[[PrecisionPlan], float],
    needed: float,
    kl_per_doubling: float,
) -> PrecisionPlan:
    """All layers start in the widest format.

    1. The model is timed in each format. One that is not clearly faster than a more exact one is dropped.
    2. Layers are narrowed one at a time, the cheapest first.
    3. That ends when the `needed` speed-up is measured, or when pruning would save the time for less.
    """
    latencies: dict[str, float] = {}
    for name, form in plan.block_formats.items():
        enough = [plan.block_formats[x] for x, latency in latencies.items() if latency <= 1 / needed]
        if form.block > BLOCK and (enough or needed == math.inf):
            continue  # Larger blocks are only for a target that the usual ones miss.
        # A less exact format of as many bits, as Q4_0 is beside IQ4_NL, may seem faster by the timing's noise alone.
        if any(other.bits == form.bits for other in enough):
            continue
        latency = 1 / speedup_of(plan.with_formats(dict.fromkeys(sizes, name)))
        if not latencies or is_gain(min(latencies.values()) / latency):
            latencies[name] = latency
    widest, *narrower = latencies
    waiting = _narrowings(latencies, {name: damage_in(name) for name in narrower}, sizes)

    formats, latency = dict.fromkeys(sizes, widest), latencies[widest]
    for _ in range(_ATTEMPTS):
        before = len(waiting)
        while waiting and latency > 1 / needed:
            step = waiting[0]
            shorter = max(min(latencies.values()), latency - step.saving)
            if _LEFT_BY_GPTQ * step.damage >= kl_per_doubling * math.log2(latency / shorter):
                break
            formats[step.layer], latency = step.format, shorter
            del waiting[0]
        if len(waiting) in (before, 0):
            break
        latency = 1 / speedup_of(plan.with_formats(formats))
    log.info("The layers get %s.", ", ".join(f"{name} ({count})" for name, count in Counter(formats.values()).items()))
    return plan.with_formats(formats)


def _narrowings(
    latencies: Mapping[str, float], damage: Mapping[str, Damage], sizes: Mapping[str, int]
) -> list[_Narrowing]:
    """Lists every step to a narrower format, from the cheapest.

    A layer skips a format if the next one saves time more cheaply.
    """
    found, all_weights = [], sum(sizes.values())
    for layer, size in sizes.items():
        current, suffered = next(iter(latencies)), 0.0
        while faster := [name for name in latencies if latencies[name] < latencies[current]]:
            savings = {name: (latencies[current] - latencies[name]) * size / all_weights for name in faster}
            options = [_Narrowing(layer, x, max(0.0, damage[x][layer] - suffered), savings[x]) for x in faster]
            found.append(step := min(options, key=_price))
            current, suffered = step.format, suffered + step.damage
    return sorted(found, key=_price)


def _price(step: _Narrowing) -> float:
    return step.damage / step.saving
