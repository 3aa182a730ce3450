"""Distil a language model that outgrows one GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from slimgate.core.base.progress import log
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.distributed import ranks, shards
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.blocks import blocks_of
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.memory_needs import TRAINING_BYTES, count_weights
from slimgate.core.structure.layers import is_language_model
from slimgate.core.training.distill import Distillation

_CPU = torch.device("cpu")


def is_sharded(student: Bundle, feed: Feed, config: FinetuneConfig) -> bool:
    if ranks.count() == 1 or config.memory_gb or student.spec.sparse or not is_language_model(student.model):
        return False
    if config.shard != "auto":
        return config.shard
    return feed.device.type == "cuda" and TRAINING_BYTES * count_weights(student.model) > torch.cuda.mem_get_info()[1]


class ShardedDistillation(Distillation):
    blends = False  # Each would need a whole model on the device.
    is_sharded = True

    def __init__(self, teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig) -> None:
        log.info("The models are sharded. Whitening would keep whole matrices on each rank, so it is off.")
        super().__init__(teacher, student, feed, config.model_copy(update={"whiten": False}))

    def _placed(self, make: Callable[[torch.device], nn.Module], device: torch.device) -> nn.Module:
        model = make(_CPU)
        return shards.shard(model, blocks_of(model).values(), device)

    def _figures_now(self) -> dict[str, float]:
        """A pass needs all ranks."""
        figures = self._validate(self.model)
        return ranks.from_first(lambda: figures)

    def _weights_now(self) -> dict[str, torch.Tensor]:
        return {name: shards.whole(x).to(_CPU, copy=True) for name, x in self.model.state_dict().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.module.state_dict()
        parts = {name: shards.laid_out_like(own[name], x) for name, x in state["module"].items()}
        super().load_state_dict(state | {"module": parts})
