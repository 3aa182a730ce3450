"""Round weights to int8's grid so that each error is made up for by the weights that are rounded after it."""

import torch

from slimgate.core.measure.innovations import Moments

_BLOCK = 128  # Errors reach the columns beyond so many in one product.


def grid_step(weight: torch.Tensor, levels: int) -> torch.Tensor:
    """Of each output channel."""
    return weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp_min(1e-12) / levels


def round_with_feedback(weight: torch.Tensor, inputs: Moments, levels: int) -> torch.Tensor:
    """Optimal Brain Quantization in a fixed order (Frantar et al., 2022), across the input channels.

    Each channel's largest weight stays as it is, so a quantizer finds the same grid and changes nothing more.
    """
    covariance, step = inputs.covariance(), grid_step(weight, levels)
    order = covariance.diag().argsort(descending=True, stable=True)
    spread = torch.linalg.cholesky(torch.linalg.inv(covariance[order][:, order]), upper=True)
    spread = (spread / spread.diag()[:, None]).float()
    # One row for each input channel, in steps of the grid.
    rows = (weight / step).movedim(1, 0)[order].flatten(1).contiguous()
    ends = rows.round()
    pinned = ends.abs() == levels
    for start in range(0, len(rows), _BLOCK):
        stop, errors = min(start + _BLOCK, len(rows)), []
        for row in range(start, stop):
            rounded = torch.where(pinned[row], ends[row], rows[row].round().clamp(-levels, levels))
            errors.append(rows[row] - rounded)
            rows[row + 1 : stop].addr_(spread[row, row + 1 : stop], errors[-1], alpha=-1)
            rows[row] = rounded
        rows[stop:].addmm_(spread[start:stop, stop:].T, torch.stack(errors), alpha=-1)
    return rows[order.argsort()].reshape(weight.movedim(1, 0).shape).movedim(0, 1).contiguous() * step
