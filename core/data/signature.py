"""The tensors that a module of the user's own takes and gives, and how a dataset's item divides into them."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import JsonValue
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.record import Record
from slimgate.core.data.batch import Inputs
from slimgate.core.structure.graph.recorder import Shape, Slot

_TARGET_NAMES = ("labels", "label", "targets", "target")  # Some models take them too, to compute a loss.
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Tensors(Inputs):
    """Inputs that have one size in every sample. Their names mean nothing to slimgate."""

    @property
    def mask(self) -> None:
        return None

    def predicting(self, activation: torch.Tensor) -> torch.Tensor:
        return activation.reshape(len(activation), -1)


class ChannelScales(Record):
    """The units in which the errors of one output are measured. Its channels may hold pixels beside probabilities."""

    axis: int | None  # The axis counts within one sample's output. None if all of it is one channel.
    spreads: list[float]  # This says how far each channel varies among the training samples.


class Signature(Record):
    """Shapes are those of one sample."""

    size_key: ClassVar = None
    files: ClassVar[dict[str, str]] = {}

    inputs: dict[str, Slot]
    outputs: dict[str, tuple[int, ...]]
    nesting: JsonValue  # This has the shape of the module's result, with the outputs' names as leaves.
    classifies: bool = False  # Whether its one output holds logits along its first axis.

    @property
    def shape(self) -> Shape:
        return tuple(self.inputs.values())

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        return Tensors({name: slot.example(batch_size) for name, slot in self.inputs.items()})


def name_inputs(model: nn.Module, item: Any) -> tuple[list[str], bool]:
    """Those of the model's parameters that the item fills, and whether it does so by name."""
    # An ONNX graph names its inputs itself.
    parameters = (getattr(model, "__signature__", None) or inspect.signature(model.forward)).parameters.values()
    positional = [x for x in parameters if x.kind in _POSITIONAL]
    if isinstance(item, Mapping):
        named = [x.name for x in parameters if x.name in item and x.name not in _TARGET_NAMES]
        if not named:
            raise InputError(
                f"No key of a sample ({', '.join(map(str, item))}) is a parameter of the model's forward "
                f"({', '.join(x.name for x in parameters)}). Rename them, or give samples as (inputs, target)."
            )
        return named, True
    parts = _parts(item)
    if isinstance(parts[0], Mapping):
        return list(parts[0]), True
    if isinstance(parts[0], list | tuple) and not _is_numbers(parts[0]):
        count = len(parts[0])
    else:
        required = max(1, sum(x.default is x.empty for x in positional))
        count = min(len(parts), max(required, min(len(parts) - 1, len(positional))))
    return [positional[n].name if n < len(positional) else f"input_{n}" for n in range(count)], False


def divide(item: Any, names: list[str]) -> tuple[dict[str, torch.Tensor], Any]:
    """The inputs, and the target or None."""
    if isinstance(item, Mapping):
        given, rest = item, {key: x for key, x in item.items() if key not in names}
        usual = [rest[key] for key in _TARGET_NAMES if key in rest]
        targets = usual[:1] or ([rest] if len(rest) > 1 else list(rest.values()))
    else:
        parts = _parts(item)
        if isinstance(parts[0], Mapping):
            given, targets = parts[0], parts[1:]
        elif isinstance(parts[0], list | tuple) and not _is_numbers(parts[0]):
            given, targets = dict(zip(names, parts[0], strict=False)), parts[1:]
        else:
            given, targets = dict(zip(names, parts, strict=False)), parts[len(names) :]
    if missing := [name for name in names if name not in given]:
        raise InputError(f"it has no {missing[0]}")
    inputs = {name: _tensor(name, given[name]) for name in names}
    return inputs, targets if len(targets) > 1 else next(iter(targets), None)


def _parts(item: Any) -> list[Any]:
    return list(item) if isinstance(item, list | tuple) and item else [item]


def _is_numbers(part: Any) -> bool:
    return all(isinstance(x, int | float) for x in part)


def _tensor(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value).detach().cpu()
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"its {name} is a {type(value).__name__}, and the model needs a tensor") from None
    return tensor.float() if tensor.is_floating_point() else tensor
