"""Distillation losses. Each is a mean over samples or predictions, so that accumulation equals a large batch."""

import torch
from torch.nn import functional

from slimgate.core.structure.layers import as_rows
from slimgate.core.models.predictions import Logits


def kl_divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    """Scaled by the squared temperature, which keeps the gradient's size as the temperature changes."""
    return _kl_by_row(student.float() / temperature, teacher.float() / temperature).mean() * temperature**2


def _kl_by_row(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    terms = functional.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1)


def logit_losses(
    student: Logits,
    teacher: Logits,
    temperature: float,
    mse_weight: float,
    label_weight: float = 0.0,
    targets: torch.Tensor | None = None,
) -> dict[str, torch.Tensor]:
    def terms(actual: torch.Tensor, part: slice) -> dict[str, torch.Tensor]:
        expected = teacher.compute(part)
        losses = {"kd": kl_divergence(actual, expected, temperature)}
        if mse_weight:
            losses["logit_mse"] = mse_weight * functional.mse_loss(actual, expected)
        if label_weight:
            assert targets is not None
            losses["labels"] = label_weight * functional.cross_entropy(actual, targets[part])
        return losses

    return student.mean(terms)


def usual_temperature(generates: bool) -> float:
    """A language model is unsure as it is. Warmer, its vocabulary's tail would outweigh the likely tokens."""
    return 1.0 if generates else 2.0


def random_direction(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> torch.Tensor:
    """Its covariance is the Hessian of the KD loss at these logits."""
    probabilities = (logits.detach() / temperature).softmax(1)
    signs = torch.empty_like(probabilities).bernoulli_(generator=generator).mul_(2).sub_(1)
    noise = probabilities.sqrt() * signs
    return noise - probabilities * noise.sum(1, keepdim=True)


def feature_loss(student: torch.Tensor, teacher: torch.Tensor, kind: str, mask: torch.Tensor | None) -> torch.Tensor:
    """The distance between two activations, in units of the teacher's size in that feature map or that token.

    A transformer has a few tokens that are a hundred times the size of the others.
    """
    actual, expected = as_rows(student).float(), as_rows(teacher).float()
    power = expected.square().mean(2 if student.ndim == 3 else (1, 2), keepdim=True).clamp_min(1e-8)
    if kind == "kl":
        distance = _kl_by_row(actual * power.rsqrt(), expected * power.rsqrt())
    else:
        distance = (functional.mse_loss(actual, expected, reduction="none").mean(2, keepdim=True) / power)[..., 0]
    return distance.mean() if mask is None else ((distance * mask).sum(1) / mask.sum(1)).mean()
