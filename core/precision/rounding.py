"""Round weights to a grid so that each error is made up for by the weights that are rounded after it."""

from collections.abc import Callable

import torch

from slimgate.core.measure.innovations import Moments

_BLOCK = 64  # Errors reach the columns beyond so many in one product.


def grid_step(weight: torch.Tensor, levels: int) -> torch.Tensor:
    """Gives the distance between two levels, for each output channel."""
    return weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp_min(1e-12) / levels


def round_weight(weight: torch.Tensor, levels: int) -> torch.Tensor:
    step = grid_step(weight, levels)
    return (weight / step).round() * step


def round_by_token(x: torch.Tensor) -> torch.Tensor:
    step = x.abs().amax(-1, keepdim=True) / 127 + 1e-7
    return (x / step).round() * step


def round_with_gptq(weight: torch.Tensor, inputs: Moments, levels: int) -> torch.Tensor:
    """Each channel's largest weight stays as it is, so a quantizer finds the same grid and changes nothing more."""
    step = grid_step(weight, levels)
    rows = (weight / step).movedim(1, 0).flatten(1)  # One for each input channel, in steps of the grid.
    ends = rows.round()
    pinned = ends.abs() == levels
    rounded = GPTQ(inputs.covariance())(
        rows, lambda x, n: torch.where(pinned[n], ends[n], x.round().clamp(-levels, levels))
    )
    return rounded.reshape(weight.movedim(1, 0).shape).movedim(0, 1).contiguous() * step


def mean_error(error: torch.Tensor, inputs: Moments) -> torch.Tensor:
    """What this error in a layer's weights takes from each of its outputs on average, which its bias can give back."""
    by_channel = error.reshape(*error.shape[:2], -1).sum(2)
    means = inputs.mean().reshape(-1, by_channel.shape[1], 1)  # One column for each group of channels.
    return (by_channel.unflatten(0, (len(means), -1)) @ means).flatten()


class GPTQ:
    """Rounds one input channel after another, and moves its error onto those still to come (Frantar et al., 2022)."""

    def __init__(self, moment: torch.Tensor) -> None:
        self._order = order = moment.diag().argsort(descending=True, stable=True)
        # The method needs the upper Cholesky factor of the inverse. That is the inverse of the factor that the
        # channels give in reverse order, which takes a third of the time.
        backwards = order.flip(0)
        factor = torch.linalg.cholesky(moment[backwards][:, backwards]).flip(0, 1)
        spread = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=True)
        self._spread = (spread / spread.diag()[:, None]).float()

    def __call__(self, rows: torch.Tensor, nearest: Callable[[torch.Tensor, int], torch.Tensor]) -> torch.Tensor:
        """There is a row for each input channel. `nearest` rounds one, and is told which."""
        rows, spread, channels = rows[self._order].contiguous(), self._spread, self._order.tolist()
        for start in range(0, len(rows), _BLOCK):
            stop, errors = min(start + _BLOCK, len(rows)), []
            for row in range(start, stop):
                rounded = nearest(rows[row], channels[row])
                errors.append(rows[row] - rounded)
                rows[row + 1 : stop].addr_(spread[row, row + 1 : stop], errors[-1], alpha=-1)
                rows[row] = rounded
            rows[stop:].addmm_(spread[start:stop, stop:].T, torch.stack(errors), alpha=-1)
        return rows[self._order.argsort()]
