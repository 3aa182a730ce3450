"""When a new model may replace the one in service."""

from typing import Literal

from slimgate.core.base.record import Record
from slimgate.core.config.recipe import PromotionConfig, Target

_LENIENT_DROP = 5.0

Decision = Literal["promoted", "kept", "pending", "rejected", "incomparable", "off"]


class Contest(Record):
    """A challenger against the champion, measured together."""

    measure: Literal["top-1", "agreement", "perplexity"] | str
    gain: float  # In points, or in percent of perplexity. Above zero, the challenger is better.
    p_value: float  # The chance of so large a gain between two equal models.
    speedup: float
    speedup_interval: tuple[float, float]

    def __str__(self) -> str:
        unit = "%" if self.measure == "perplexity" else " points"
        quality = f"{abs(self.gain):.2f}{unit} {'better' if self.gain > 0 else 'worse'}" if self.gain else "the same"
        chance = f" (p = {self.p_value:.2g})" if self.gain > 0 else ""
        return f"{self.measure} is {quality}{chance}, at {self.speedup:.2f}× its speed"


class Promotion(Record):
    decision: Decision
    reason: str
    champion: int | None  # The version in service afterwards.
    contest: Contest | None = None


def drop_limit(target: Target, config: PromotionConfig) -> float:
    """A run with no quality limit of its own gets a lenient one."""
    if config.max_drop != "auto":
        return config.max_drop
    return _LENIENT_DROP if target.max_drop is None else target.max_drop


def wins(contest: Contest, target: Target, config: PromotionConfig) -> bool:
    """By a clear gain in what is preferred, or by a clear gain in the other with no loss in what is preferred."""
    better = contest.gain > 0 and contest.p_value <= config.significance
    faster = contest.speedup_interval[0] > config.min_speedup
    if config.prefer == "quality" or (config.prefer == "auto" and target.limits_latency):
        return better or (faster and contest.gain >= 0)
    # The run's own limit is against its teacher, which may itself have become worse.
    return (faster and contest.gain >= -drop_limit(target, config)) or (better and contest.speedup >= 1)
