"""Smaller images for a model whose outputs say where things are, and so have to be mapped back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from slimgate.core.base.record import Record

MapsBack = Literal["same", "grid", "pixels"]
_RUNGS, _COARSEST_STEP = 14, 32
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)


class Scaling(Record):
    side: int  # The short side of the teacher's images.
    multiple: int  # The model takes only sides that are a multiple of this.
    outputs: list[tuple[MapsBack, tuple[int, ...]]] = []  # Of a module of the user's own, each with its shape.

    @property
    def step(self) -> int:
        """Between the sizes that are tried. Most backbones halve five times, and waste work on the sizes between."""
        return max(self.multiple, min(_COARSEST_STEP, 2 ** max(1, round(math.log2(self.side / _RUNGS)))))

    def shrunk(self, images: torch.Tensor, size: int) -> torch.Tensor:
        """Both sides shrink alike, to the nearest step. Whole numbers keep this exact in a file for any size."""
        unit = self.side * self.step
        # This is plain rounding, except that the short side of a thin strip gets one step and not none.
        sides = [abs(length * size - unit // 2) // unit + 1 for length in images.shape[2:]]
        return functional.interpolate(images, [steps * self.step for steps in sides], mode="bilinear")


def find_multiple(run: Callable[[torch.Tensor], object], channels: int, near: int) -> int | None:
    """The least number whose odd multiples the model takes as sides. None if it takes only its own size."""
    for multiple in _MULTIPLES:
        side = max(64, 2 ** int(math.log2(near)), 2 * multiple)
        try:
            with torch.no_grad():
                run(torch.zeros(1, channels, side + multiple, side - multiple))
        except Exception:  # The model's own code may raise anything.
            continue
        return multiple
    return None


@dataclass(frozen=True)
class Rescaling:
    """Hooks for a module of the user's own, which so keeps its class and its call."""

    scaling: Scaling
    size: int

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._shrink, with_kwargs=True)
        module.register_forward_hook(self._map_back)

    def _shrink(self, module: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        def shrink(images: torch.Tensor) -> torch.Tensor:
            if images.ndim != 4:
                return images
            small = self.scaling.shrunk(images, self.size)
            module.growth = [int(images.shape[axis]) / int(small.shape[axis]) for axis in (3, 2)]
            return small

        return tree_map_only(torch.Tensor, shrink, (args, named))

    def _map_back(self, module: Any, _: object, result: Any) -> Any:
        ways = iter(self.scaling.outputs)

        def map_back(output: torch.Tensor) -> torch.Tensor:
            way, shape = next(ways)
            if way == "pixels":
                return output * output.new_tensor(module.growth * (shape[-1] // 2))
            if way == "grid":
                planes = output if output.ndim == 4 else output[:, None]
                planes = functional.interpolate(planes, shape[-2:], mode="bilinear")
                return planes if output.ndim == 4 else planes[:, 0]
            return output

        return tree_map_only(torch.Tensor, map_back, result)
