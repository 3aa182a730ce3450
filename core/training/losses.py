"""Distillation losses. Each is a mean over samples, so that accumulation equals a large batch."""

import torch
from torch.nn import functional

from slimgate.core.layers import as_rows


def kl_divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    """Scaled by the squared temperature, which keeps the gradient's size as the temperature changes."""
    actual, expected = (functional.log_softmax(logits.float() / temperature, -1) for logits in (student, teacher))
    return functional.kl_div(actual, expected, reduction="none", log_target=True).sum(-1).mean() * temperature**2


def logit_losses(
    student: torch.Tensor, teacher: torch.Tensor, temperature: float, mse_weight: float
) -> dict[str, torch.Tensor]:
    losses = {"kd": kl_divergence(student, teacher, temperature)}
    if mse_weight:
        losses["logit_mse"] = mse_weight * functional.mse_loss(student.float(), teacher.float())
    return losses


def feature_loss(student: torch.Tensor, teacher: torch.Tensor, kind: str) -> torch.Tensor:
    """The distance between two activations, in units of the teacher's size in that sample."""
    actual, expected = as_rows(student).float(), as_rows(teacher).float()
    power = expected.square().mean((1, 2), keepdim=True).clamp_min(1e-8)
    if kind == "kl":
        return kl_divergence(actual * power.rsqrt(), expected * power.rsqrt())
    return (functional.mse_loss(actual, expected, reduction="none").mean((1, 2), keepdim=True) / power).mean()
