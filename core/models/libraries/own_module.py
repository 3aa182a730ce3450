"""The user's own `nn.Module`, named by an import path or lent to `compress`."""

import copy
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.imports import is_lent, resolve
from slimgate.core.base.secrets import reveal


def build(path: str, args: dict[str, Any]) -> nn.Module:
    if is_lent(path):
        if args:
            raise InputError("model.args has no effect on a module that is built already.")
        return _copy_of(resolve(path))
    model = resolve(path)(**reveal(args))
    if not isinstance(model, nn.Module):
        raise InputError(f"{path} gives a {type(model).__name__}, not an nn.Module.")
    return model


def _copy_of(model: Any) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    try:
        # The older `weight_norm` and its like leave a computed weight on the layer, which cannot be copied.
        computed = [x for layer in model.modules() for x in vars(layer).values() if isinstance(x, torch.Tensor)]
        return copy.deepcopy(model, {id(x): x.detach().clone() for x in computed if not x.is_leaf}).cpu().float()
    except Exception as error:  # What the model holds may raise anything.
        raise InputError(f"slimgate works on a copy of the module, and cannot make one: {first_line(error)}") from error
