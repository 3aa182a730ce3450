"""Teach the teacher the user's classes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.journal import Journal
from slimgate.core.config.recipe import TeacherTrainingConfig
from slimgate.core.data.batch import Batch
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.feed import Feed
from slimgate.core.models.inference import predict
from slimgate.core.models.task import Task
from slimgate.core.training.loop import Objective, train
from slimgate.core.training.schedule import weight_groups

_RELATIVE_RATE = 3e-3
_FRESH_RATE = 2e-3  # For random weights, whose size says nothing about how far they must move.


class _Supervised(Objective):
    name = "train_teacher"

    def __init__(self, model: nn.Module, task: Task, config: TeacherTrainingConfig, fresh: Iterable[str]) -> None:
        self.module = model.train()
        self._task, self._config = task, config
        self._fresh = {parameter for name in fresh for parameter in model.get_submodule(name).parameters()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups = weight_groups(self.module, self._config, _RELATIVE_RATE)
        for group in groups:
            if self._config.learning_rate == "auto" and group["params"][0] in self._fresh:
                group["lr"] = _FRESH_RATE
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
    fresh = list(teacher.spec.architecture.heads) if pretrained else [""]
    objective = _Supervised(teacher.working_copy(feed.device), feed.task, config, fresh)
    journal = train(objective, feed, config, checkpoint)
    return teacher.with_model(objective.module), journal
