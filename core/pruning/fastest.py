"""Turn a quality limit into a latency target, by bisection over quick trial cuts."""

import math
from collections.abc import Callable

from slimgate.core.models.scores import Evaluation

_TRIALS = 5


def estimate_drop(evaluation: Evaluation) -> float:
    """Points lost on held-out data, erring on the high side.

    A few hundred labels give a noisy count. The teacher's own probabilities give a steadier one, which
    holds as far as the teacher is calibrated. The larger of the two is taken.
    """
    return max(evaluation.drop, evaluation.expected_drop)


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
