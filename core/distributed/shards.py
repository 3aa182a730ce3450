"""A model that is spread over the ranks by PyTorch's FSDP2. All ranks must make each of these calls together."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from slimgate.core.distributed import ranks


def shard(model: nn.Module, blocks: Iterable[nn.Module], device: torch.device) -> nn.Module:
    """Shards a model that lies on the CPU, block by block. What is frozen outside the blocks stays whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, blocks = init_device_mesh(device.type, (ranks.count(),)), list(blocks)
    inside = {layer for block in blocks for layer in block.modules()}
    others = [x for x in model.modules() if x not in inside and any(y.requires_grad for y in x.parameters(False))]
    for module in (*blocks, *others):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model.to(device)


def _is_shard(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if _is_shard(tensor) else tensor


def gathered(state: Any) -> Any:
    """Joins the state's shards on the CPU."""
    return tree_map_only(torch.Tensor, lambda x: x.full_tensor().cpu() if _is_shard(x) else x, state)


def laid_out_like(model: Any, tensor: torch.Tensor) -> torch.Tensor:
    """A whole tensor with the device, the strides and the shards of another."""
    if not _is_shard(model):
        return torch.empty_like(model).copy_(tensor)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
