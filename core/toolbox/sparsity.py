"""Set single weights to zero."""

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.config.options import SparsityConfig
from slimgate.core.models.bundle import Bundle
from slimgate.core.structure.compact import widened_copy
from slimgate.core.structure.layers import Weighted, is_grouped, tied_layers, weighted_layers, wide_head
from slimgate.core.structure.surgery import apply_plan
from slimgate.core.toolbox.tensor_files import read_tensors

_GROUP, _COLOURS = 4, 3


def sparsify(teacher: Bundle, student: Bundle, config: SparsityConfig) -> Bundle:
    model = student.working_copy(torch.device("cpu"))
    layers = _eligible(student, model)
    if config.zeros == "2:4":
        layers = {name: layer for name, layer in layers.items() if layer.weight.shape[1] % _GROUP == 0}
    if not layers:
        raise InputError(f"No layer of this model can take sparsity.zeros={config.zeros}.")
    if config.scores:
        # Sliced as the weights were, by standing in for them.
        carrier = apply_plan(with_scores(teacher, config.scores), teacher.structure, student.spec.plan)
        scores = {name: carrier.get_parameter(f"{name}.weight").detach() for name in layers}
    else:
        scores = {name: layer.weight.detach().abs() for name, layer in layers.items()}
    going = (
        {x: _two_of_four(scores[x]) for x in scores} if isinstance(config.zeros, str) else _lowest(scores, config.zeros)
    )
    for name, layer in layers.items():
        layer.weight.detach().masked_fill_(going[name], 0)
    return Bundle(student.with_model(model).model, student.spec.model_copy(update={"sparse": list(layers)}))


def with_scores(teacher: Bundle, location: str) -> nn.Module:
    """A copy of the teacher that has the user's scores in place of its weights."""
    model = widened_copy(teacher.model)
    weights = {f"{name}.weight": layer.weight.detach() for name, layer in _eligible(teacher, model).items()}
    for name, scores in read_tensors(location, {name: x.shape for name, x in weights.items()}).items():
        weights[name].copy_(scores)
    return model


def _eligible(bundle: Bundle, model: nn.Module) -> dict[str, Weighted]:
    """Not the first layer, the heads or grouped convolutions, which have few weights and need them all."""
    spared, head = {*bundle.spec.architecture.heads, *tied_layers(model)}, wide_head(model)
    return {
        name: layer
        for name, layer in weighted_layers(model).items()
        if not (name in spared or layer is head or is_grouped(layer) or layer.weight.shape[1] <= _COLOURS)
    }


def _lowest(scores: dict[str, torch.Tensor], share: float | None) -> dict[str, torch.Tensor]:
    """Finds the lowest scores over all layers together.

    By rank and not by a threshold, so that equal scores give the right share.
    """
    everything = torch.cat([values.flatten() for values in scores.values()]).numpy()
    going, count = np.zeros(len(everything), bool), int((share or 0) * len(everything))
    going[np.argpartition(everything, count)[:count]] = True
    parts = torch.from_numpy(going).split([values.numel() for values in scores.values()])
    return {name: part.reshape(scores[name].shape) for name, part in zip(scores, parts, strict=True)}


def _two_of_four(scores: torch.Tensor) -> torch.Tensor:
    """Marks the lower two of each four neighbouring input channels, as sparse tensor cores want it."""
    groups = scores.unflatten(1, (-1, _GROUP))
    return (groups.argsort(dim=2, stable=True).argsort(dim=2) < _GROUP // 2).flatten(1, 2)
