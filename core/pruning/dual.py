from dataclasses import dataclass

from slimgate.core.config.recipe import DualConfig


@dataclass
class Dual:
    """The multiplier λ of the latency constraint, under proportional and integral control."""

    config: DualConfig
    integral: float = 0.0
    violation: float = 0.0  # Smoothed `latency / target - 1`.

    def update(self, latency: float, target: float) -> None:
        config = self.config
        self.violation = config.smoothing * self.violation + (1 - config.smoothing) * (latency / target - 1)
        self.integral = self._clipped(self.integral + config.step * self.violation)

    @property
    def value(self) -> float:
        return self._clipped(self.integral + self.config.proportional * self.violation)

    def _clipped(self, value: float) -> float:
        return min(max(value, 0.0), self.config.clip)
