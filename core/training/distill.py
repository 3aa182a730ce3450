"""Fine-tune the pruned student on the teacher's logits and hidden features."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import FinetuneConfig
from slimgate.core.data.batch import Batch, Inputs
from slimgate.core.distributed import ranks
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.effort import or_auto
from slimgate.core.models.feed import Feed
from slimgate.core.models.inference import (
    folded_copy,
    freeze_vocabulary,
    predict,
    rebase_batchnorm,
    recalibrate_batchnorm,
)
from slimgate.core.models.scores import Evaluation
from slimgate.core.structure.layers import as_rows, on_outputs
from slimgate.core.structure.sites import without
from slimgate.core.training.loop import Objective, count_steps, train
from slimgate.core.training.losses import feature_loss, logit_losses
from slimgate.core.training.schedule import progress, weight_groups
from slimgate.core.training.whitening import hold_zeros, plain_state, whiten

_RELATIVE_RATE = 2e-3
_TRANSFORMER_RATE = 4e-4  # Whitening magnifies their steps more, and the usual rate undoes their refit.


def finetune(
    teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig, checkpoint: Path | None = None
) -> tuple[Bundle, Journal]:
    """The result is never worse on held-out data than `student`."""
    if not count_steps(config, feed) or student.is_whole:
        return student, Journal(summary={"steps": 0})
    return Distillation(teacher, student, feed, config).run(checkpoint)


class Distillation(Objective):
    name = "finetune"
    keeps_best = True  # Or the last.

    def __init__(self, teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig) -> None:
        # Evaluation mode: dropout would blur the match, and statistics of small batches would undo the refit.
        self.model = freeze_vocabulary(student.working_copy(feed.device).eval())
        self.module: nn.ModuleList = nn.ModuleList([self.model])
        self._teacher, self._student = folded_copy(teacher, feed.device), student
        self._feed, self._config = feed, config
        self._steps = count_steps(config, feed)
        task = feed.task
        self._temperature = self._first_temperature = or_auto(config.temperature, task.temperature)
        self._feature_weight = or_auto(config.features, task.feature_weight)
        self._label_weight = or_auto(config.label_loss, 1.0 if task.labels_itself or feed.data.classes else 0.0)
        self._rate = _TRANSFORMER_RATE if teacher.structure.has_heads else _RELATIVE_RATE
        self._judge = Judge(teacher, feed)
        self._taps = teacher.structure.taps if self._feature_weight else ()
        self._removed = teacher.structure.removed(student.spec.plan, "taps")
        self.start = self.best = ranks.from_first(self._validate)
        self.best_step = 0
        self.best_state = plain_state(self.model)
        if config.whiten:
            whiten(self.model, self._calibration(), feed.mixed_precision)
        hold_zeros(self.model, student.spec.sparse)
        if config.batchnorm == "recalibrate":
            rebase_batchnorm(self.model, self._calibration())
            for module in self.model.modules():
                module.training = isinstance(module, nn.BatchNorm2d)

    def run(self, checkpoint: Path | None) -> tuple[Bundle, Journal]:
        journal = train(self, self._feed, self._config, checkpoint)
        if self.best_step == 0:
            log.info("Training did not beat its starting point on held-out data, so that is kept.")
        journal.add(0, self.start)
        journal.summary.update(self.best, best_step=self.best_step)
        return self._bundle_of(self.best_state), journal

    def _bundle_of(self, state: dict[str, torch.Tensor]) -> Bundle:
        model = self._student.working_copy(torch.device("cpu"))
        model.load_state_dict(state)
        return self._student.with_model(model)

    def _calibration(self) -> Iterator[Inputs]:
        effort = self._feed.effort
        return self._feed.inputs("batchnorm", effort.count("auto", usual=256, least=32), 2 * effort.batch_size)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return weight_groups(self.model, self._config, self._rate)

    def begin_step(self, step: int) -> None:
        first, last = self._first_temperature, self._config.final_temperature
        self._temperature = first + (last - first) * progress(step, self._steps)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        config = self._config
        wanted: dict[str, torch.Tensor] = {}
        given: dict[str, torch.Tensor] = {}
        with torch.no_grad(), on_outputs(self._teacher, self._taps, wanted.__setitem__):
            expected = predict(self._teacher, batch.inputs)
        with on_outputs(self.model, self._taps, given.__setitem__):
            logits = predict(self.model, batch.inputs)

        losses = logit_losses(
            self._feed.task, logits, expected, self._temperature, config.logit_mse, self._label_weight, batch.targets
        )
        if given:
            kept = {name: without(as_rows(wanted[name]), 2, self._removed.get(name)) for name in given}
            distances = [
                feature_loss(given[name], kept[name], config.feature_loss, batch.inputs.mask) for name in given
            ]
            losses["features"] = self._feature_weight * torch.stack(distances).mean()
        return losses

    def end_step(self, step: int) -> dict[str, float]:
        done = step + 1
        if done % self._config.validate_every and done < self._steps:
            return {}
        if self._config.batchnorm == "recalibrate":
            recalibrate_batchnorm(self.model, self._calibration())
        figures = ranks.from_first(self._validate)
        if figures["holdout_loss"] < self.best["holdout_loss"] or not self.keeps_best:
            self.best, self.best_step = figures, done
            self.best_state = plain_state(self.model)
        return figures | {"temperature": self._temperature}

    def _validate(self) -> dict[str, float]:
        """At temperature 1 whatever the schedule, so that steps can be compared."""
        evaluation = self._evaluate()
        loss = evaluation.kl + self._label_weight * (evaluation.student.cross_entropy or 0)
        return {"holdout_loss": loss, **evaluation.holdout_figures()}

    def _evaluate(self) -> Evaluation:
        return self._judge(self.model)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best": self.best, "best_step": self.best_step, "best_state": self.best_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best, self.best_step, self.best_state = state["best"], state["best_step"], state["best_state"]
