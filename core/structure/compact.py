"""A large model keeps its matrices in bf16, and computes in fp32 all the same. Its copies share them."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional

_WEIGHTS_AT_ONCE = 2**24


class _FrozenProduct(torch.autograd.Function):
    """Autograd would keep each widened matrix for the backward pass."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.parts = weight.detach().split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))
        return torch.cat([functional.linear(x, part.to(x.dtype)) for part in context.parts], -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, None]:
        pieces = gradient.split(len(context.parts[0]), -1)
        return sum(piece @ part.to(piece.dtype) for piece, part in zip(pieces, context.parts, strict=True)), None


class CompactLinear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.weight.dtype != torch.bfloat16:
            return super().forward(x)
        y = _FrozenProduct.apply(x, self.weight)
        return y if self.bias is None else y + self.bias


class CompactEmbedding(nn.Embedding):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = super().forward(ids)
        return (rows.float() if rows.dtype == torch.bfloat16 else rows) * getattr(self, "scalar_embed_scale", 1.0)


def make_compact(model: nn.Module) -> None:
    """Prepares a model that was built in bf16 to compute in fp32. Only its matrices stay so."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.__class__ = CompactLinear if isinstance(layer, nn.Linear) else CompactEmbedding
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.ndim == 1 else parameter.data


def is_compact(model: nn.Module) -> bool:
    return any(isinstance(layer, CompactLinear) for layer in model.modules())


def narrow(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16() if parameter.ndim > 1 else parameter.data


def shared_copy(model: nn.Module) -> nn.Module:
    """Its parameters can be replaced, frozen or moved. Writing into them would change the original too."""
    return copy.deepcopy(model, {id(x): nn.Parameter(x.data, x.requires_grad) for x in model.parameters()})


def widened_copy(model: nn.Module) -> nn.Module:
    memo = {
        id(x): nn.Parameter(x.data.float(), x.requires_grad) for x in model.parameters() if x.dtype == torch.bfloat16
    }
    return copy.deepcopy(model, memo)
