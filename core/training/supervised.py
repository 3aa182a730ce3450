"""Teach the teacher the user's classes, and make sure that it knows them."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.data.batch import Batch
from slimgate.core.data.feed import Feed
from slimgate.core.errors import InputError
from slimgate.core.evaluation import Judge
from slimgate.core.export.bundle import Bundle
from slimgate.core.history import History
from slimgate.core.predictions import predict
from slimgate.core.progress import log
from slimgate.core.recipe import TeacherTrainingConfig
from slimgate.core.training.loop import Objective, train
from slimgate.core.training.schedule import weight_groups

_RELATIVE_RATE = 3e-3
_LEAST_SKILL = 0.1  # The share of the way from chance to perfect.
_FRESH_RATE = 2e-3  # For random weights, whose size says nothing about how far they must move.


class _Supervised(Objective):
    name = "train_teacher"

    def __init__(self, model: nn.Module, config: TeacherTrainingConfig, fresh: Iterable[str]) -> None:
        self.module = model.train()
        self._config = config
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
            lambda logits, part: {"labels": functional.cross_entropy(logits, targets[part], label_smoothing=smoothing)}
        )


def train_teacher(
    teacher: Bundle, feed: Feed, config: TeacherTrainingConfig, pretrained: bool, checkpoint: Path | None = None
) -> tuple[Bundle, History]:
    fresh = list(teacher.spec.architecture.heads) if pretrained else [""]
    objective = _Supervised(teacher.working_copy(feed.device), config, fresh)
    history = train(objective, feed, config, checkpoint)
    return teacher.with_model(objective.module), history


def check_teacher(teacher: Bundle, feed: Feed, trained_here: bool) -> None:
    """Stop when the teacher is near chance: the student could only learn its mistakes."""
    labels, quality = teacher.spec.labels, Judge(teacher, feed).teacher_quality()
    if quality.perplexity is not None:
        log.info("The teacher's perplexity on held-out text is %.1f.", quality.perplexity)
    if quality.accuracy is None or quality.per_class is None:
        return
    log.info("The teacher gets %.1f%% of the held-out samples right.", 100 * quality.accuracy)

    # A mean over classes, or always answering the commonest one would pass.
    accuracy, chance = statistics.fmean(quality.per_class.values()), 1 / len(labels)
    if accuracy < chance + _LEAST_SKILL * (1 - chance):
        cause = (
            "It has not learnt these classes; raise train_teacher.steps or check the labels."
            if trained_here
            else "Likely causes: class names that mean something else to the model, model.labels in the wrong "
            "order, or an unsuitable input size. To train it on this data, set train_teacher.enabled=true."
        )
        raise InputError(f"The teacher is near chance on this data: {accuracy:.1%} against {chance:.1%}. {cause}")
