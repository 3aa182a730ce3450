"""What the processes of one stage tell each other. In a single process, each of these changes nothing."""

import json
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import distributed

Value = TypeVar("Value")


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def mean(values: torch.Tensor) -> torch.Tensor:
    if count() > 1:
        values = values / count()
        distributed.all_reduce(values)
    return values


def uniform(samples: int, *shape: int, device: torch.device) -> torch.Tensor:
    """Noise for each sample. Ranks share their seed, and each takes its own rows of one draw."""
    return torch.rand(count(), samples, *shape, device=device)[rank()]


def from_first(compute: Callable[[], Value]) -> Value:
    """Only the first rank computes, and all get its result, which travels as JSON."""
    if count() == 1:
        return compute()
    return json.loads(share(json.dumps(compute()).encode() if rank() == 0 else b""))


def share(content: bytes) -> bytes:
    """The first rank's bytes. They go by the CPU, where a rank waits without spinning beside a probe."""
    size = torch.tensor(len(content))
    distributed.broadcast(size, 0)
    buffer = bytearray(content) if rank() == 0 else bytearray(int(size))
    if buffer:
        distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
    return bytes(buffer)
