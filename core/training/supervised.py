"""Teach the teacher the user's classes."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.journal import Journal
from slimgate.core.config.loops import FinetuneConfig, TeacherTrainingConfig
from slimgate.core.data.batch import Batch
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import predict
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.training.loop import USUAL_STEPS, Objective, train
from slimgate.core.training.schedule import weight_groups

_RELATIVE_RATE = 3e-3
_FRESH_RATE = 2e-3  # For random weights, whose size says nothing about how far they must move.


class _Supervised(Objective):
    name = "train_teacher"

    def __init__(self, model: nn.Module, spec: ModelSpec, config: TeacherTrainingConfig, pretrained: bool) -> None:
        self.module = model.train()
        self._task, self._config = spec.task, config
        # For each fresh tensor, the unit that it works in. A regressor's head has that of its labels.
        self._units = {} if pretrained else dict.fromkeys(model.parameters(), 1.0)
        for head in map(model.get_submodule, spec.architecture.heads):
            self._units |= dict.fromkeys(head.parameters(), min(spec.spread, default=1.0))

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups = weight_groups(self.module, self._config, _RELATIVE_RATE)
        for group in groups:
            if self._config.learning_rate == "auto" and (unit := self._units.get(group["params"][0])):
                group.update(lr=_FRESH_RATE * unit, weight_decay=group["weight_decay"] / unit)
        return groups

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        targets, smoothing = batch.targets, self._config.label_smoothing
        assert targets is not None
        return predict(self.module, batch.inputs).mean(
            lambda logits, part: {"labels": self._task.label_loss(logits, targets[part], smoothing)}
        )


def train_teacher(
    teacher: Bundle, feed: Feed, config: TeacherTrainingConfig, pretrained: bool, checkpoint: Path | None = None
) -> tuple[Bundle, Journal]:
    effort = feed.effort
    if feed.task.cpu_share < 1 and feed.device.type == "cpu" and "steps" not in config.changed():
        affordable = effort.steps(USUAL_STEPS[FinetuneConfig]) * effort.batch_size // effort.batch_size_of(config)
        config = config.model_copy(update={"steps": max(1, min(config.steps, affordable))})
    objective = _Supervised(teacher.working_copy(feed.device), teacher.spec, config, pretrained)
    journal = train(objective, feed, config, checkpoint)
    return teacher.with_model(objective.module), journal
