"""Ordinary distillation on the logits and the labels, with which the rivals recover from their cuts."""

import time
from typing import Any

import torch

from benchmarks.common import Setting
from slimgate.core.config.loops import LoopConfig
from slimgate.core.data.batch import Batch
from slimgate.core.feeding.inference import folded_copy, freeze_vocabulary, predict
from slimgate.core.models.bundle import Bundle
from slimgate.core.training.loop import Objective, train
from slimgate.core.training.losses import logit_losses
from slimgate.core.training.schedule import weight_groups

_RELATIVE_RATE = 2e-3  # With `learning_rate: auto`, this gives about 1e-4 for BERT's matrices.
_PACE_SHARE = 0.04  # Of the training time, for a trial that sets the number of steps.
_SLOW_STEPS = 2


def distil(setting: Setting, cut: Bundle, config: LoopConfig) -> tuple[Bundle, float]:
    """The student, and the seconds that its steps took."""
    objective = _Distillation(setting, cut, config)
    start = time.perf_counter()
    train(objective, setting.feed, config)
    return cut.with_model(objective.module), time.perf_counter() - start


def distil_for(setting: Setting, cut: Bundle, seconds: float) -> tuple[Bundle, float]:
    trial = max(3, round(_PACE_SHARE * setting.feed.effort.steps(700)))
    # The first steps are slow, so two trials are subtracted.
    longer, shorter = (distil(setting, cut, LoopConfig(steps=_SLOW_STEPS + more))[1] for more in (trial, 0))
    return distil(setting, cut, LoopConfig(steps=round(seconds * trial / (longer - shorter))))


class _Distillation(Objective):
    name = "peer"

    def __init__(self, setting: Setting, student: Bundle, config: LoopConfig) -> None:
        self.module = freeze_vocabulary(student.working_copy(setting.feed.device).eval())
        for layer in self.module.modules():
            layer.training = isinstance(layer, torch.nn.BatchNorm2d)
        self._teacher = folded_copy(setting.teacher, setting.feed.device)
        self._config, self._task = config, student.spec.task
        self._label_weight = float(self._task.learns_labels(setting.data))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return weight_groups(self.module, self._config, _RELATIVE_RATE)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        student, teacher = predict(self.module, batch.inputs), predict(self._teacher, batch.inputs)
        return logit_losses(self._task, student, teacher, self._task.temperature, 0, self._label_weight, batch.targets)
