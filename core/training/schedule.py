"""Learning rates: how they change by step, and how they differ by tensor."""

import math
from typing import Any

from torch import nn

from slimgate.core.config.loops import LoopConfig
from slimgate.core.distributed.shards import whole

_FINAL_FACTOR = 0.01
_LEAST_SCALE = 0.01


def progress(step: int, steps: int) -> float:
    """0 at the first step and 1 at the last."""
    return min(1.0, step / (steps - 1)) if steps > 1 else 1.0


def learning_rate_factor(step: int, steps: int, warmup: float, decay: str) -> float:
    warmup_steps = int(warmup * steps)
    if step <= warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    done = progress(step - warmup_steps, steps - warmup_steps)
    remaining = 1 - done if decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return _FINAL_FACTOR + (1 - _FINAL_FACTOR) * remaining


def weight_groups(model: nn.Module, config: LoopConfig, relative_rate: float) -> list[dict[str, Any]]:
    """One group for each tensor that is not frozen.

    Trained checkpoints differ tenfold in the size of their weights, so no one rate suits them all.
    `learning_rate: auto` moves each tensor by `relative_rate` of its own root mean square.
    """
    groups = []
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        rate = config.learning_rate
        if rate == "auto":
            rate = relative_rate * max(_LEAST_SCALE, whole(parameter.detach()).square().mean().sqrt().item())
        decay = config.weight_decay if parameter.ndim > 1 else 0.0
        groups.append({"params": [parameter], "lr": rate, "weight_decay": decay})
    return groups
