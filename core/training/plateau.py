"""Notice when more training no longer pays, while the learning rate is still high."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_LEAST_GAIN = 0.03  # Of the divergence that is left, for each doubling of the steps.
# Before so many steps, the loss can stand still while the optimizer settles, and then fall a long way.
FEWEST_STEPS = 90


def has_plateaued(losses: Mapping[int, float], divergence: float) -> bool:
    """Whether the second half of the steps so far has gained next to nothing. `losses` are held-out ones, by step.

    A loss falls about as a power of the steps, so what one doubling gained is the best guess for the next.
    """
    halfway = max(losses) / 2
    earlier = [loss for step, loss in losses.items() if step <= halfway]
    later = [loss for step, loss in losses.items() if step > halfway]
    if not earlier or max(losses) < FEWEST_STEPS:
        return False
    return min(earlier) - min(later) < _LEAST_GAIN * divergence


class WeightAverage:
    """The mean of the weights over some steps (Polyak averaging).

    It cancels the noise of a high learning rate, and so shows what the model would be if training ended here.
    """

    def __init__(self, model: nn.Module) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._means = [weight.detach().clone() for weight in self._weights]
        self._count = 0

    @torch.no_grad()
    def add(self) -> None:
        self._count += 1
        for mean, weight in zip(self._means, self._weights, strict=True):
            mean.lerp_(weight, 1 / self._count)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the mean weights meanwhile. Afterwards it has its own again, and a new mean begins."""
        self._swap()
        try:
            yield
        finally:
            self._swap()
            self._count = 0

    def _swap(self) -> None:
        for number, weight in enumerate(self._weights):
            weight.data, self._means[number] = self._means[number], weight.data

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "means": {str(number): mean for number, mean in enumerate(self._means)}}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        for number, mean in enumerate(self._means):
            mean.copy_(state["means"][str(number)])
