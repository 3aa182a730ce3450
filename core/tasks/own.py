"""What a user says about a module of their own. See docs/python.md."""

from typing import Any

import torch
from torch.utils.data import default_collate


class Task:
    """Define what you need. `outputs` are a batch, nested as the module gives them, in lists and dicts."""

    metric = "score"  # The name of what `score` gives.
    # Lets a module on images trade resolution. For all outputs, or for each by its name: "grid" if its last two axes
    # cover the image, "pixels" if its last axis has x and y in turn, and "same" if it does not depend on the size.
    maps_back: str | dict[str, str] | None = None

    def score(self, predictions: Any, targets: Any) -> float:
        """Scores a whole split at once, in points from 0 to 100. Higher is better."""
        raise NotImplementedError

    def decode(self, outputs: Any) -> Any:
        """The tensors that `score` gets as predictions. Those of a whole split stay in memory."""
        return outputs

    def collate(self, targets: list[Any]) -> Any:
        """Joins the targets of several samples."""
        return default_collate(targets)

    def loss(self, outputs: Any, targets: Any) -> torch.Tensor:
        """A mean over the batch, which distillation adds to the divergence."""
        raise NotImplementedError

    def divergence(self, student: Any, teacher: Any) -> torch.Tensor:
        """How far the student's outputs are from the teacher's: a mean over the batch, on the scale of a KL."""
        raise NotImplementedError


def defines(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)
