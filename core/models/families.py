"""Build a model from its description, and find the family that knows its structure."""

import copy
from collections.abc import Callable
from typing import Any

import timm
import torch
from pydantic import JsonValue
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from slimgate.core.errors import InputError
from slimgate.core.models.resnet import describe_resnet
from slimgate.core.models.vit import describe_vit
from slimgate.core.pruning.sites import Structure
from slimgate.core.record import Record

_FAMILIES: dict[type[nn.Module], Callable[[Any], Structure]] = {
    ResNet: describe_resnet,
    VisionTransformer: describe_vit,
}
# timm's factory takes these too, and would read files or the network for them.
_FACTORY_ARGUMENTS = frozenset(
    {"cache_dir", "checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"}
)


class Architecture(Record):
    """A timm architecture and the arguments of its constructor."""

    name: str
    args: dict[str, JsonValue]

    def build(self, seed: int = 0) -> nn.Module:
        if not timm.is_model(self.name) or ":" in self.name:
            raise InputError(f"timm has no architecture named {self.name}.")
        if refused := sorted(_FACTORY_ARGUMENTS.intersection(self.args)):
            raise InputError(f"{refused[0]} is not an argument of the architecture {self.name}.")
        args: dict[str, Any] = copy.deepcopy(self.args)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                return timm.create_model(self.name, **args).eval()
            except (AssertionError, TypeError, ValueError) as error:
                raise InputError(f"{self.name} cannot be built with {self.args}: {error}") from error


def describe(model: nn.Module) -> Structure:
    """The sites of an unpruned model."""
    if type(model) not in _FAMILIES:
        raise InputError(f"{type(model).__name__} models are not supported; slimgate prunes timm's ResNets and ViTs.")
    return _FAMILIES[type(model)](model)
