"""A matrix as whole numbers, with a step and a zero for each block of a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

BLOCK = 32  # The runtime rounds its activations by the same blocks, so an outlier spoils no more than so many.
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72)
_WEIGHTS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Grid:
    """A weight is (code - zero) × step / smoothing. A file divides the input in its place."""

    codes: torch.Tensor  # (output, input), as bytes.
    steps: torch.Tensor  # (output, block)
    zeros: torch.Tensor
    bits: int
    smoothing: torch.Tensor | None = None
    by_row: bool = False  # Whether it is for an integer product, which takes one step for a whole row.
    gguf_type: str | None = None  # This is set for a grid in a format of llama.cpp.
    block: int = BLOCK

    def widened(self, by_block: torch.Tensor) -> torch.Tensor:
        return (
            by_block if by_block.shape[1] == 1 else by_block.repeat_interleave(self.block, 1)[:, : self.codes.shape[1]]
        )

    def by_input(self, by_block: torch.Tensor) -> torch.Tensor:
        """Gives each weight its block's value, as (input, output), so that a channel's lie together in memory."""
        return self.widened(by_block).expand_as(self.codes).T.float().contiguous()

    def weight(self) -> torch.Tensor:
        weight = (self.codes.float() - self.widened(self.zeros)) * self.widened(self.steps)
        return weight if self.smoothing is None else weight / self.smoothing

    @staticmethod
    def joined(parts: list["Grid"]) -> "Grid":
        codes, steps, zeros = (
            torch.cat([getattr(x, name).cpu() for x in parts]) for name in ("codes", "steps", "zeros")
        )
        smoothing = None if parts[0].smoothing is None else parts[0].smoothing.cpu()
        return replace(parts[0], codes=codes, steps=steps, zeros=zeros, smoothing=smoothing)


@dataclass(frozen=True)
class Format:
    bits: int
    row_levels: int | None = None  # With it a row is one block, as integer products need, of so many levels each way.
    block: int = BLOCK

    @property
    def codes(self) -> tuple[int, int]:
        return (128 - self.row_levels, 128 + self.row_levels) if self.row_levels else (0, 2**self.bits - 1)

    def level_bounds(self, zeros: torch.Tensor, kept: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The lowest and the highest level of each weight. One that is not `kept` is held at zero."""
        lowest, highest = self.codes
        return (lowest - zeros) * kept, (highest - zeros) * kept

    def snap(self, in_steps: torch.Tensor) -> torch.Tensor:
        """Rounds to the nearest level, whatever the range. The given tensor is used up."""
        return in_steps.round_()

    def storable(self, steps: torch.Tensor) -> torch.Tensor:
        """Gives the steps as the file will hold them."""
        return steps

    def nearest(self, weight: torch.Tensor, importance: torch.Tensor | None = None) -> Grid:
        """With the `importance` of each input, a block's largest weights may be clipped for the sake of its others."""
        blocks = weight[:, None] if self.row_levels else in_blocks(weight, self.block)
        if self.bits == 8:  # Zeros of their own would cost more time than they are worth.
            steps = blocks.abs().amax(2, keepdim=True).clamp_min(1e-12) / (self.row_levels or 127)
            zeros = torch.full_like(steps, 128)
        else:
            low, high = blocks.amin(2, keepdim=True).clamp_max(0), blocks.amax(2, keepdim=True).clamp_min(0)
            steps = (high - low).clamp_min(1e-12) / self.codes[1]
            zeros = (-low / steps).round()
            if importance is not None:
                steps = self.best_steps(blocks, [shrink * steps for shrink in _SHRINKS], zeros, importance)
        codes = self.codes_of(blocks, steps, zeros).flatten(1)[:, : weight.shape[1]]
        return Grid(
            codes.to(torch.uint8),
            steps[..., 0],
            zeros[..., 0].to(torch.uint8),
            self.bits,
            by_row=bool(self.row_levels),
            block=self.block,
        )

    def codes_of(self, blocks: torch.Tensor, steps: torch.Tensor, zeros: torch.Tensor | int) -> torch.Tensor:
        return self.snap(blocks / steps).add_(zeros).clamp_(*self.codes)

    def best_steps(
        self, blocks: torch.Tensor, tried: Sequence[torch.Tensor], zeros: torch.Tensor | int, importance: torch.Tensor
    ) -> torch.Tensor:
        """Chooses, for each block, the step that leaves the least weighted error."""

        def error(steps: torch.Tensor) -> torch.Tensor:
            wrong = self.codes_of(blocks, steps, zeros).sub_(zeros).mul_(steps).sub_(blocks)
            return wrong.square_().mul_(in_blocks(importance[None], self.block)).sum(2, keepdim=True)

        best = torch.cat([error(steps) for steps in tried], 2).argmin(2, keepdim=True)
        return torch.cat(list(tried), 2).gather(2, best)


def in_blocks(weight: torch.Tensor, size: int) -> torch.Tensor:
    return functional.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))


def nearest(weight: torch.Tensor, form: Format) -> Grid:
    return Grid.joined([form.nearest(part.float()) for part in in_parts(weight)])


def in_parts(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Rows are rounded apart from each other, and a head has too many for one go."""
    return weight.detach().split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))
