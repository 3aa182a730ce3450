"""The teacher's answers, on the training device."""

import torch
from cachetools import LRUCache, cached
from torch import nn

from slimgate.core.data.batch import Inputs
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.models.folding import folded_copy
from slimgate.core.models.modes import autocast
from slimgate.core.models.predictions import Logits, predict
from slimgate.core.models.scores import Quality


# Most stages judge, and in one process they share the teacher's pass.
@cached(LRUCache(1), key=lambda teacher, feed: (teacher.digest, feed.data.digest))
def held_out_logits(teacher: Bundle, feed: Feed) -> list[tuple[Logits, torch.Tensor | None]]:
    model = folded_copy(teacher, feed.device)
    return [(infer(model, batch.inputs, feed), batch.targets) for batch in feed.holdout]


@torch.no_grad()
def infer(model: nn.Module, inputs: Inputs, feed: Feed) -> Logits:
    with autocast(feed.mixed_precision, feed.device):
        return predict(model, inputs)


def held_out_quality(teacher: Bundle, feed: Feed) -> Quality:
    return feed.task.quality(
        ((logits.compute(), truth) for logits, truth in held_out_logits(teacher, feed)), teacher.spec.labels
    )
