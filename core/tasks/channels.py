"""Measure the errors of a module's output channel by channel, each in its own scale.

One tensor may hold boxes in pixels beside scores from 0 to 1. In a scale common to both, every score could become
zero and the error would hardly show.
"""

import torch

from slimgate.core.data.signature import ChannelScales

# Below this share of its own size, a channel's variation is taken for rounding noise.
_LEAST_OF_SIZE = 1e-3
# A probability that hardly moves, such as that of a rare class, gets this share of the spread of the other ones.
_LEAST_OF_PEERS = 0.1
# The channels are sought on another axis than the usual one only if its scales are this many times as uneven.
_CLEARLY_MORE_UNEVEN = 4.0
# A channel has collapsed if its squared error, in its own variance, exceeds the mean of all by more than this.
_COLLAPSE = 0.25


def measure_scales(outputs: torch.Tensor) -> ChannelScales:
    """Finds the axis that holds the channels of one output, and their spreads. It has a row for each sample."""
    shape = outputs.shape[1:]
    # The channels usually come first, as in (channels, height, width). Of two axes, they are usually the shorter one.
    usual = None if not shape else int(len(shape) == 2 and shape[1] < shape[0])
    spreads = {axis: _spreads(outputs, axis) for axis in range(len(shape)) or [None]}
    unevenness = {axis: float(values.max() / values.min()) for axis, values in spreads.items()}
    most_uneven = max(unevenness, key=unevenness.__getitem__)
    axis = most_uneven if unevenness[most_uneven] > _CLEARLY_MORE_UNEVEN * unevenness[usual] else usual
    return ChannelScales(axis=axis, spreads=spreads[axis].tolist())


def _spreads(outputs: torch.Tensor, axis: int | None) -> torch.Tensor:
    """Each channel's deviation from sample to sample, raised where it is too small to be a unit."""
    values = _by_channel(outputs, axis).double()
    spreads = values.var(0, correction=0).mean(1).sqrt()
    floors = _LEAST_OF_SIZE * values.square().mean((0, 2)).sqrt()
    is_probability = (values.amin((0, 2)) >= 0) & (values.amax((0, 2)) <= 1)
    if is_probability.any():
        of_peers = _LEAST_OF_PEERS * spreads[is_probability].square().mean().sqrt()
        floors = torch.where(is_probability, floors.clamp_min(of_peers), floors)
    spreads = spreads.maximum(floors)
    # A channel that was always zero has no scale of its own.
    is_known = spreads > torch.finfo(torch.float32).tiny ** 0.5
    return torch.where(is_known, spreads, spreads[is_known].median() if is_known.any() else 1.0)


def _by_channel(outputs: torch.Tensor, axis: int | None) -> torch.Tensor:
    """Reshapes the outputs to (samples, channels, values)."""
    channels_first = outputs[:, None] if axis is None else outputs.movedim(axis + 1, 1)
    return channels_first.reshape(*channels_first.shape[:2], -1)


def squared_errors(student: torch.Tensor, teacher: torch.Tensor, scales: ChannelScales) -> torch.Tensor:
    """Gives the errors as (sample, channel), in units of each channel's variance on the training samples."""
    return _mean_squares(student - teacher, scales)


def squared_deviations(teacher: torch.Tensor, scales: ChannelScales) -> torch.Tensor:
    """Gives the squared deviations from the mean of the batch, in the same shape and units.

    Their mean estimates the variance in this batch.
    """
    teacher, count = teacher.detach(), len(teacher)
    return _mean_squares(teacher - teacher.mean(0), scales) * count / max(1, count - 1)


def _mean_squares(differences: torch.Tensor, scales: ChannelScales) -> torch.Tensor:
    values = _by_channel(differences, scales.axis)
    return (values / values.new_tensor(scales.spreads)[:, None]).square().mean(2)


def _variances(deviations: torch.Tensor) -> torch.Tensor:
    """A channel that varies more here than on the training samples, as a rare class may, is measured against that."""
    return deviations.mean(0).clamp_min(1)


def unexplained(errors: torch.Tensor, deviations: torch.Tensor) -> torch.Tensor:
    """The share of each channel's variance that the student misses, from the two results above.

    Beyond all of it, the share grows only as a logarithm, so that one channel cannot drown the others.
    """
    shares = errors.mean(0) / _variances(deviations)
    return shares.clamp_max(1) + shares.clamp_min(1).log()


def total_error(shares: list[torch.Tensor]) -> torch.Tensor:
    """Joins the outputs' unexplained shares: their mean, in which outputs count alike, and any collapse in full."""
    mean = torch.stack([channels.mean() for channels in shares]).mean()
    worst = torch.cat(shares).max()
    return mean + (worst - mean - _COLLAPSE).relu()


def units(teacher: torch.Tensor, scales: ChannelScales) -> torch.Tensor:
    """For each value of one sample, the deviation against which `unexplained` measures it in this batch."""
    spreads = teacher.new_tensor(scales.spreads) * _variances(squared_deviations(teacher, scales)).sqrt()
    shape = teacher.shape[1:]
    return spreads.reshape([-1 if axis == scales.axis else 1 for axis in range(len(shape))]).expand(shape)
