"""Distillation losses. Each is a mean over samples or predictions, so that accumulation equals a large batch."""

from typing import Any

import torch
from torch.nn import functional

from slimgate.core.feeding.inference import Logits
from slimgate.core.structure.layers import as_rows
from slimgate.core.tasks.choice import kl_by_row
from slimgate.core.tasks.plugin import TaskPlugin


def logit_losses(
    task: TaskPlugin,
    student: Logits,
    teacher: Logits,
    temperature: float,
    mse_weight: float,
    label_weight: float = 0.0,
    targets: Any = None,
) -> dict[str, torch.Tensor]:
    def terms(actual: torch.Tensor, part: slice) -> dict[str, torch.Tensor]:
        expected = teacher.compute(part)
        losses = {"kd": task.divergence(actual, expected, temperature)}
        if mse_weight:
            losses["logit_mse"] = mse_weight * functional.mse_loss(actual, expected)
        if label_weight and targets is None:  # Made-up text has no labels, and all ranks must give the same terms.
            losses["labels"] = 0 * losses["kd"]
        elif label_weight:
            losses["labels"] = label_weight * task.label_loss(actual, targets[part])
        return losses

    return student.mean(terms)


def feature_loss(student: torch.Tensor, teacher: torch.Tensor, kind: str, mask: torch.Tensor | None) -> torch.Tensor:
    """The distance between two activations, in units of the teacher's size in that feature map or that token.

    A transformer has a few tokens that are a hundred times the size of the others.
    """
    actual, expected = as_rows(student).float(), as_rows(teacher).float()
    power = expected.square().mean(2 if student.ndim == 3 else (1, 2), keepdim=True).clamp_min(1e-8)
    if kind == "kl":
        distance = kl_by_row(actual * power.rsqrt(), expected * power.rsqrt())
    else:
        distance = (functional.mse_loss(actual, expected, reduction="none").mean(2, keepdim=True) / power)[..., 0]
    return distance.mean() if mask is None else ((distance * mask).sum(1) / mask.sum(1)).mean()
