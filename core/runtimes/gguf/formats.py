"""llama.cpp's formats that have one step in fp16 for each block of 32 weights."""

from dataclasses import dataclass

import numpy as np
import torch

from slimgate.core.runtimes.grids import BLOCK, Format, Grid, in_blocks

# IQ4_NL's sixteen levels lie closer together near zero, where most weights are.
_UNEVEN_LEVELS = torch.tensor([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]).float()
# The level that is nearest to any value between two multiples of a half, from -128 on.
_NEAREST_UNEVEN = _UNEVEN_LEVELS[(torch.arange(-128, 128, 0.5)[:, None] + 0.25 - _UNEVEN_LEVELS).abs().argmin(1)]
_SHRINKS = (1.0, 0.94, 0.88, 0.81)
_LEAST_STEP = 2.0**-24  # The least that fp16 holds.
_ZERO = 128  # A grid's code is its level plus this, whatever the format.


@dataclass(frozen=True, kw_only=True)
class GgufFormat(Format):
    name: str
    lowest: int
    highest: int

    @property
    def codes(self) -> tuple[int, int]:
        return _ZERO + self.lowest, _ZERO + self.highest

    def snap(self, in_steps: torch.Tensor) -> torch.Tensor:
        if self.name != "IQ4_NL":
            return in_steps.round_()
        halves = in_steps.add_(128).mul_(2).clamp_(0, len(_NEAREST_UNEVEN) - 1).long()
        return _NEAREST_UNEVEN.to(in_steps.device).take(halves)

    def storable(self, steps: torch.Tensor) -> torch.Tensor:
        steps = steps.half().float()
        return steps.masked_fill_(steps == 0, _LEAST_STEP)

    def nearest(self, weight: torch.Tensor, importance: torch.Tensor | None = None) -> Grid:
        """Rounds to the nearest values. These formats have no zero of their own.

        But a step may be negative, which turns the longer end around.
        """
        blocks = in_blocks(weight, BLOCK)
        peaks = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
        steps = self.storable(peaks / self.lowest)
        if importance is not None and self.bits < 8:
            tried = [self.storable(shrink * peaks / end) for end in (self.lowest, self.highest) for shrink in _SHRINKS]
            steps = self.best_steps(blocks, tried, _ZERO, importance)
        codes = self.codes_of(blocks, steps, _ZERO).flatten(1).to(torch.uint8)
        zeros = torch.full(steps.shape[:2], _ZERO, dtype=torch.uint8, device=weight.device)
        return Grid(codes, steps[..., 0], zeros, self.bits, gguf_type=self.name)


Q8_0 = GgufFormat(8, name="Q8_0", lowest=-127, highest=127)
# From the widest to the narrowest, and of two with as many bits first the one that is usually the more exact.
FORMATS = {
    form.name: form
    for form in (
        Q8_0,
        GgufFormat(5, name="Q5_0", lowest=-16, highest=15),
        GgufFormat(4, name="IQ4_NL", lowest=-127, highest=113),
        GgufFormat(4, name="Q4_0", lowest=-8, highest=7),
    )
}


def as_bytes(grid: Grid) -> np.ndarray:
    """One row of bytes for each output. A block is its step, and then its codes."""
    form, blocks = FORMATS[str(grid.gguf_type)], grid.codes.numpy().reshape(len(grid.codes), -1, BLOCK)
    parts = [grid.steps.half().contiguous().numpy()[..., None].view(np.uint8)]
    if form.bits == 8:
        return np.concatenate([*parts, blocks ^ 128], 2).reshape(len(blocks), -1)  # Those are signed bytes.

    if form.name == "IQ4_NL":
        numbers = np.searchsorted(_UNEVEN_LEVELS.numpy() + _ZERO, np.arange(256)).astype(np.uint8)[blocks]
    else:
        numbers = blocks - np.uint8(form.codes[0])
    if form.bits == 5:
        parts.append(np.packbits(numbers >> 4, axis=2, bitorder="little"))
    # The low bits of a byte are of the block's first half, and the high bits of its second.
    first, second = np.split(numbers & 15, 2, axis=2)
    return np.concatenate([*parts, first | second << 4], 2).reshape(len(blocks), -1)
