import time

from slimgate.core.base.record import Record


class Clock(Record):
    """A run's time budget, in seconds. It goes by the time of day, as the stages may run on several machines."""

    budget: float
    started: float
    reserved: float = 0.0  # These seconds are kept for the stages after training.

    @property
    def left(self) -> float:
        return self.started + self.budget - time.time()

    def __str__(self) -> str:
        return f"{abs(self.left) / 60:.1f} min {'left' if self.left >= 0 else 'over the budget'}"
