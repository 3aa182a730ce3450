"""Run a language model one block at a time. The others stay where they are, off the device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from slimgate.core.data.batch import Inputs
from slimgate.core.structure.compact import widened_copy


@dataclass(frozen=True)
class Block:
    name: str
    module: nn.Module  # A copy on the device, in fp32.
    args: tuple[Any, ...]  # What the model gives it beside the stream.
    kwargs: dict[str, Any]

    def __call__(self, stream: torch.Tensor) -> torch.Tensor:
        result = self.module(stream, *self.args, **self.kwargs)
        return result[0] if isinstance(result, tuple) else result

    def in_place(self) -> nn.Module:
        """Inside empty modules, so that its layers have the names that they have in the model."""
        module = self.module
        for name in reversed(self.name.split(".")):
            module = nn.ModuleDict({name: module})
        return module


class Walk:
    """Takes one batch through a model, block by block. `start` is the stream that enters the first block."""

    @torch.no_grad()
    def __init__(self, model: Any, inputs: Inputs) -> None:
        self._model, self._inputs, self._device = model, inputs.to("cpu"), inputs.device
        self._blocks, self._calls = blocks_of(model), dict[str, tuple[Any, ...]]()
        results: list[Any] = []
        with next(iter(self._blocks.values())).register_forward_hook(lambda *call: results.append(call[2])):
            model.states(*self._inputs.changed(lambda x: x[:1, :2]))
        self._paired = isinstance(results[0], tuple)

        def note(name: str, stream: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            self._calls[name] = stream, args, kwargs
            return stream

        with self._skipping(note):
            model.states(*self._inputs)
        self.start = next(iter(self._calls.values()))[0].to(self._device)

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[Block]:
        for name, (_, *rest) in self._calls.items():
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(self._device), rest)
            yield Block(name, widened_copy(self._blocks[name]).to(self._device), args, kwargs)

    @torch.no_grad()
    def finish(self, stream: torch.Tensor) -> torch.Tensor:
        """Turns the last block's result into what the head reads."""
        with self._skipping(lambda *_, **__: stream.cpu()):
            return self._model.states(*self._inputs).to(self._device)

    @contextmanager
    def _skipping(self, stand_in: Callable[..., torch.Tensor]) -> Iterator[None]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return (stand_in(*args, **kwargs), None) if self._paired else stand_in(*args, **kwargs)

        with ExitStack() as patches:
            for name, block in self._blocks.items():
                patches.enter_context(patch.object(block, "forward", partial(forward, name)))
            yield


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    name = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    return {f"{name}.{number}": block for number, block in enumerate(lists[name])}
