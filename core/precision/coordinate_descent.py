"""Improve a matrix that GPTQ has rounded, by turns in its steps and in its codes.

GPTQ rounds each weight once, before it knows the errors of those that follow. Going over them again is coordinate
descent on the same objective, as in QuantEase (Behdin et al., 2023).
"""

from dataclasses import replace

import torch

from slimgate.core.base.linear_algebra import solve_each
from slimgate.core.runtimes.grids import Format, Grid, in_blocks

_PASSES = 2  # The first takes 7% off a layer's error, and the second 2%.
_CHANNELS_AT_ONCE = 64
_RIDGE = 1e-4  # It holds a step in place if the inputs say nothing about it.


def descend(grid: Grid, weight: torch.Tensor, kept: torch.Tensor, hessian: torch.Tensor, form: Format) -> Grid:
    """Brings the grid nearer to `weight`, on inputs whose second moment is `hessian`. Weights not `kept` stay zero."""
    for _ in range(_PASSES):
        grid = replace(grid, steps=_refit_steps(grid, weight, hessian, form))
        grid = replace(grid, codes=_choose_codes(grid, weight, kept, hessian, form))
    return grid


def _refit_steps(grid: Grid, weight: torch.Tensor, hessian: torch.Tensor, form: Format) -> torch.Tensor:
    """With the codes fixed, an output is linear in the steps of its blocks, so least squares finds the best ones."""
    levels = grid.codes.float() - grid.widened(grid.zeros)  # (output, input)

    def summed_by_block(values: torch.Tensor) -> torch.Tensor:
        return in_blocks(values * levels, grid.block).sum(2)

    blocks = zip(levels.split(grid.block, 1), hessian.split(grid.block), strict=True)
    equations = torch.stack([summed_by_block(own @ moments) for own, moments in blocks], 1)  # (output, block, block)
    diagonal = equations.diagonal(dim1=1, dim2=2)
    ridge = _RIDGE * diagonal + 1e-12
    diagonal += ridge
    steps = solve_each(equations, summed_by_block(weight @ hessian) + ridge * grid.steps)
    keeps_sign = steps * grid.steps > 0
    return form.storable(torch.where(keeps_sign, steps, grid.steps))


def _choose_codes(
    grid: Grid, weight: torch.Tensor, kept: torch.Tensor, hessian: torch.Tensor, form: Format
) -> torch.Tensor:
    """Gives each input channel in turn the codes that are best while all others stay."""
    # From here on, tensors are (input, output).
    steps, zeros = grid.by_input(grid.steps), grid.by_input(grid.zeros)
    lowest, highest = form.level_bounds(zeros, kept.T)
    levels = (grid.codes.T - zeros).contiguous()
    errors = (weight.T - levels * steps).contiguous()

    for channels in hessian.diag().argsort(descending=True, stable=True).split(_CHANNELS_AT_ONCE):
        coupling = hessian[channels] / hessian.diag()[channels, None]
        moves = coupling @ errors  # Each weight would move so far if it needed no level.
        coupling = coupling[:, channels]
        for place, channel in enumerate(channels.tolist()):
            best = form.snap(levels[channel] + moves[place] / steps[channel]).clamp_(lowest[channel], highest[channel])
            moved = (best - levels[channel]) * steps[channel]
            levels[channel] = best
            errors[channel] -= moved
            moves[place + 1 :].addr_(coupling[place + 1 :, place], moved, alpha=-1)
    return (levels + zeros).T.to(torch.uint8).contiguous()
