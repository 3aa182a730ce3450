"""Turn a quality limit into a latency target, by bisection over quick trial cuts."""

import math
from collections.abc import Callable

import torch

from slimgate.core.evaluation import Judge

_TRIALS = 5


def estimate_drop(judge: Judge, logits: torch.Tensor) -> float:
    """Points lost on held-out data, erring on the high side.

    A few hundred labels give a noisy count. The teacher's own probabilities give a steadier one, which
    holds as far as the teacher is calibrated. The larger of the two is taken.
    """
    probabilities = judge.expected.cpu().softmax(1)
    expected = probabilities.amax(1) - probabilities.gather(1, logits.argmax(1, keepdim=True))[:, 0]
    return max(judge.score(logits).drop, 100 * expected.mean().item())


def lowest_budget(drop_at: Callable[[float], float], floor: float, ceiling: float, max_drop: float) -> float | None:
    """The lowest latency tried whose drop is inside the limit, or None if none is."""
    best = None
    for _ in range(_TRIALS):
        middle = math.sqrt(floor * ceiling)
        if drop_at(middle) <= max_drop:
            best = ceiling = middle
        else:
            floor = middle
    return best
