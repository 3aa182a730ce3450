"""Estimate what merging a ViT's tokens costs in each block, and find the cheapest schedule for a price."""

from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import isotonic_regression

from slimgate.core.base.progress import track
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import autocast, predict
from slimgate.core.models.bundle import Bundle
from slimgate.core.structure.form import Form
from slimgate.core.structure.tokens import MergingBlock, merge

_LEVELS = np.array([0.03, 0.07, 0.15, 0.25, 0.4, 0.55, 0.7, 0.85])  # Shares of the patches at which it is measured.
_STEPS = 64
SHARES = np.arange(1, _STEPS + 1) / _STEPS


def measure_merging(teacher: Bundle, feed: Feed, samples: int) -> np.ndarray:
    """Gives the damage if one block alone merges down to a share, as (block, share in `SHARES`).

    Merging equals giving each token the mean of its group, so one backward pass gives the effects of all levels.
    """
    patches = teacher.structure.patches
    assert patches is not None
    count, prefix, stream = patches.side**2, patches.prefix, feed.whole_inputs("weighing tokens", samples)
    model = teacher.formed(Form(tokens=dict.fromkeys(patches.blocks, count))).working_copy(feed.device)
    model.requires_grad_(False)
    blocks = {name: block for name, block in model.named_modules() if isinstance(block, MergingBlock)}
    keeps = np.unique(np.clip(np.round(_LEVELS * count), 1, count - 1).astype(int))
    generator, seen = torch.Generator(feed.device).manual_seed(feed.seed), {}

    def watch(name: str, block: MergingBlock) -> None:
        def forward(x: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            x, attention = block.attended(x, None)
            seen[name] = (x := x if x.requires_grad else x.requires_grad_()), attention
            return block.finished(x)

        block.forward = forward  # type: ignore[method-assign]

    for name, block in blocks.items():
        watch(name, block)
    squares = torch.zeros(len(blocks), len(keeps), device=feed.device)
    for inputs in track(stream, "weighing tokens"):
        with autocast(feed.mixed_precision, feed.device):
            logits = predict(model, inputs).values
        direction = feed.task.direction(logits, 1.0, generator)
        gradients = torch.autograd.grad(logits, [x for x, _ in seen.values()], direction)
        for row, block, (x, attention), gradient in zip(
            squares, blocks.values(), seen.values(), gradients, strict=True
        ):
            x, gradient = x.detach().float(), gradient[:, prefix:].float()
            ranking, before = block.rank(x, attention), (gradient * x[:, prefix:]).sum((1, 2))
            for level, keep in enumerate(keeps):
                merged, groups = merge(x[:, prefix:], *ranking, int(keep), None)
                after = (groups.pool(gradient) * groups.sizes[..., None] * merged).sum((1, 2))
                row[level] += (after - before).square().sum()
    return np.array([_curve(keeps / count, row) for row in squares.cpu().double().numpy() / (2 * stream.count)])


def _curve(shares: np.ndarray, damage: np.ndarray) -> np.ndarray:
    """The root of the damage is close to linear between the levels."""
    falling = isotonic_regression(np.sqrt(damage), increasing=False).x
    return np.interp(SHARES, [0, *shares, 1], [2 * falling[0], *falling, 0]) ** 2


def schedule(damage: np.ndarray, worth: np.ndarray, fee: float) -> tuple[list[float], float]:
    """The share of tokens that leaves each block, and the damage of it all.

    `worth` is the price of all tokens until the next block could merge, and `fee` that of a merge among all tokens.
    A block is charged for the tokens that it merges, as if the earlier ones had gone there too.
    """
    best, came_from = np.where(SHARES == 1, 0.0, np.inf), []
    before, after = SHARES[:, None], SHARES[None]
    for curve, price in zip(damage, worth, strict=True):
        step = curve[None] - curve[:, None] + fee * before**2 * (after < before)
        paths = np.where(after <= before, best[:, None] + step, np.inf)
        came_from.append(paths.argmin(0))
        best = paths.min(0) + price * SHARES
    levels = [int(best.argmin())]
    for choices in reversed(came_from):
        levels.insert(0, int(choices[levels[0]]))
    total = sum(curve[new] - curve[old] for curve, (old, new) in zip(damage, pairwise(levels), strict=True))
    return SHARES[levels[1:]].tolist(), float(total)
