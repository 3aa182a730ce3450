"""Hard-concrete gates: their keep probabilities, and samples of them."""

import math

import torch
from torch import nn

from slimgate.core.distributed import ranks
from slimgate.core.structure.limits import Limits

# The log-odds that each unit of each site is kept. Sampler, cost model and export all read these.
GateLogits = dict[str, torch.Tensor]

_OPEN = 3.0  # The least logit of a unit that must stay.
_SHARPENING = 0.25
_SOFTNESS = 0.4
_STRETCH = 0.1
# Makes the chance of a gate above zero exactly the sigmoid of its logit.
_SHIFT = _SOFTNESS * math.log(_STRETCH / (1 + _STRETCH))


class TrainableGates(nn.Module):
    """Each site's logits shift and sharpen together.

    The gradient of a single gate is mostly noise, while that of a whole site is not. So importance
    decides which units a site keeps, and training decides how many.
    """

    def __init__(self, start: GateLogits, limits: Limits) -> None:
        super().__init__()
        self._names, self._sizes, self._limits = list(start), [len(values) for values in start.values()], limits
        self.start = nn.Buffer(torch.cat(list(start.values())))
        self.common_shift = nn.Parameter(torch.zeros(()))
        self.shift = nn.Parameter(torch.zeros(len(start)))
        self.sharpness = nn.Parameter(torch.zeros(len(start)))

    def forward(self) -> GateLogits:
        sites = zip(
            self._names, self.start.split(self._sizes), self.shift + self.common_shift, self.sharpness, strict=True
        )
        logits = {name: (start + shift) * (_SHARPENING * sharpness).exp() for name, start, shift, sharpness in sites}
        return project(logits, self._limits)

    def snapshot(self) -> GateLogits:
        return {name: values.detach().cpu() for name, values in self().items()}

    def order(self, site: str) -> list[int]:
        """The units of a site, the most important first."""
        return self.start.split(self._sizes)[self._names.index(site)].argsort(descending=True, stable=True).tolist()


def sample_gates(logits: torch.Tensor, samples: int) -> torch.Tensor:
    """One gate for each sample and unit, from 0 to 1 and often exactly at either end."""
    noise = ranks.uniform(samples, len(logits), device=logits.device).logit(1e-6)
    return (torch.sigmoid((logits + noise + _SHIFT) / _SOFTNESS) * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1)


def expected_fractions(logits: GateLogits, limits: Limits) -> dict[str, torch.Tensor]:
    kept = {name: values.sigmoid().mean() for name, values in logits.items()}
    return {name: kept.get(name, torch.ones(())) for name in limits.sizes}


def project(logits: GateLogits, limits: Limits) -> GateLogits:
    """Hold open each site's floor, and all but the permitted number of blocks."""

    def hold_open(values: torch.Tensor, count: int) -> torch.Tensor:
        best = values.topk(count)
        # Lifted together, which keeps their order.
        lift = (_OPEN - best.values[-1:]).clamp_min(0)
        return values.index_put((best.indices,), best.values + lift)

    projected = {name: hold_open(values, limits.sizes[name][0]) for name, values in logits.items()}
    if limits.blocks:
        blocks = torch.cat([logits[name] for name in limits.blocks])
        held = hold_open(blocks, len(blocks) - limits.most_dropped)
        projected |= dict(zip(limits.blocks, held.split(1), strict=True))
    return projected
