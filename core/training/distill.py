"""Fine-tune the pruned student on the teacher's logits and hidden features."""

import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.data.batch import Batch, Inputs
from slimgate.core.distributed import ranks
from slimgate.core.feeding.effort import or_auto
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import (
    folded_copy,
    freeze_vocabulary,
    predict,
    rebase_batchnorm,
    recalibrate_batchnorm,
)
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import Evaluation
from slimgate.core.structure.layers import as_rows, on_inputs, on_outputs, weighted_layers
from slimgate.core.structure.sites import without
from slimgate.core.structure.tokens import groups_of
from slimgate.core.training.loop import Objective, count_steps, train
from slimgate.core.training.losses import feature_loss, logit_losses
from slimgate.core.training.plateau import WeightAverage, has_plateaued
from slimgate.core.training.schedule import progress, weight_groups
from slimgate.core.training.whitening import hold_zeros, plain_state, whiten

_BLENDS = (0.65, 0.35)
_CHECKS, _SHORTEST_WAIT = 12, 20  # A plateau is sought in so many validations, at least so many steps apart.
_LAST_SHARE = 0.25  # This is a share of the features' weight.
_RELATIVE_RATE = 2e-3
_SMALL_IMAGE_RATE = 1e-3  # Such a student starts closer to the best that it can be.


def finetune(
    teacher: Bundle,
    student: Bundle,
    feed: Feed,
    config: FinetuneConfig,
    checkpoint: Path | None = None,
    kind: "type[Distillation] | None" = None,
) -> tuple[Bundle, Journal]:
    """The result is never worse on held-out data than `student`."""
    if not count_steps(config, feed) or student.is_whole:
        return student, Journal(summary={"steps": 0})
    return (kind or Distillation)(teacher, student, feed, config).run(checkpoint)


class Distillation(Objective):
    name = "finetune"
    keeps_best = True  # Otherwise the last state is kept.
    blends = True

    def __init__(self, teacher: Bundle, student: Bundle, feed: Feed, config: FinetuneConfig) -> None:
        # Evaluation mode: dropout would blur the match, and statistics of small batches would undo the refit.
        self.model = self._placed(lambda device: freeze_vocabulary(student.working_copy(device).eval()), feed.device)
        self.module: nn.ModuleList = nn.ModuleList([self.model])
        self._teacher, self._student = self._placed(partial(folded_copy, teacher), feed.device), student
        self._feed, self._config = feed, config
        task = feed.task
        self._temperature = self._first_temperature = or_auto(config.temperature, task.temperature)
        self._feature_weight = or_auto(config.features, task.feature_weight)
        self._label_weight = or_auto(config.label_loss, float(task.learns_labels(feed.data)))
        self._rate = task.transformer_rate if teacher.structure.has_heads else _RELATIVE_RATE
        self._judge = Judge(teacher, feed)
        # Each of the student's taps is paired with the teacher's.
        self._taps = (
            dict(zip(student.structure.taps, teacher.structure.taps, strict=True)) if self._feature_weight else {}
        )
        self._removed = student.structure.removed(student.spec.plan, "taps")
        self._patches, view = teacher.structure.patches, student.spec.form.view
        # Features compare only at the same resolution, while the answers to learn are those of the whole image.
        self._guide = folded_copy(teacher.formed(view), feed.device) if view and self._taps else self._teacher
        self._classifiers = [
            name for name in teacher.spec.architecture.heads if view and name in weighted_layers(self.model)
        ]
        if view:
            self._rate = min(self._rate, _SMALL_IMAGE_RATE)
            # Mixing would move what a mask or a box points to.
            self.mixes_images = feed.data.augment.min_crop < 1 and not teacher.structure.scaling
        self._unread = student.structure.removed(student.spec.plan, "consumers")
        began = time.perf_counter()
        self.start = self.best = self._figures_now()
        self.closing_seconds = (1 + len(_BLENDS)) * (time.perf_counter() - began)
        self.best_step = 0
        self.best_state = self._weights_now()
        if config.whiten:
            whiten(self.model, self._calibration(), feed.mixed_precision)
        hold_zeros(self.model, student.spec.sparse)
        if config.batchnorm == "recalibrate":
            rebase_batchnorm(self.model, self._calibration())
            for module in self.model.modules():
                module.training = isinstance(module, nn.BatchNorm2d)
        # Mean weights would not fit BatchNorm's moving statistics, nor a sharded model's device.
        self._can_average = self.blends and config.batchnorm == "frozen"
        self._average = WeightAverage(self.model) if config.has_automatic_length and self._can_average else None
        wait = max(count_steps(config, feed) // _CHECKS, _SHORTEST_WAIT)
        self._validate_every = min(wait, config.validate_every) if self._average else config.validate_every
        self._losses_by_step: dict[int, float] = {}

    def run(self, checkpoint: Path | None) -> tuple[Bundle, Journal]:
        journal = train(self, self._feed, self._config, checkpoint)
        if self.finished:
            log.info("The held-out loss has stopped falling, so training ends at step %d.", journal.summary["steps"])
        if self.keeps_best and self._can_average:
            self._try_blends(int(journal.summary["steps"]))
        if self.best_step == 0:
            log.info("Training did not beat its starting point on held-out data, so that is kept.")
        journal.add(0, self.start)
        journal.summary.update(self.best, best_step=self.best_step)
        state = self._with_scaled_head(self.best_state, self.best.get("logit_scale", 1.0))
        return self._bundle_of(state), journal

    def _placed(self, make: Callable[[torch.device], nn.Module], device: torch.device) -> nn.Module:
        return make(device)

    def _figures_now(self) -> dict[str, float]:
        return ranks.from_first(partial(self._validate, self.model))

    def _weights_now(self) -> dict[str, torch.Tensor]:
        return plain_state(self.model)

    def _try_blends(self, step: int) -> None:
        """Part of the way back to the start, which keeps what all samples taught and drops what single ones did."""
        # After an early end, the last weights still have the noise of a high learning rate.
        end = self.best_state if self._average and self.best_step else plain_state(self.model)
        model = self._student.working_copy(self._feed.device)
        start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        for share in _BLENDS:
            state = {name: x.lerp(end[name], share) if x.is_floating_point() else x for name, x in start.items()}
            model.load_state_dict(state)
            figures = ranks.from_first(partial(self._validate, model)) | {"trained_share": share}
            if figures["holdout_loss"] < self.best["holdout_loss"]:
                self.best, self.best_step, self.best_state = figures, step, state

    def _with_scaled_head(self, state: dict[str, torch.Tensor], scale: float) -> dict[str, torch.Tensor]:
        return {name: scale * x if name.rpartition(".")[0] in self._classifiers else x for name, x in state.items()}

    def _bundle_of(self, state: dict[str, torch.Tensor]) -> Bundle:
        model = self._student.working_copy(torch.device("cpu"))
        model.load_state_dict(state)
        return self._student.with_model(model)

    def _calibration(self) -> Iterable[Inputs]:
        effort = self._feed.effort
        return self._feed.inputs("batchnorm", effort.count("auto", usual=256, least=32), 2 * effort.batch_size)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return weight_groups(self.model, self._config, self._rate)

    def begin_step(self, step: int) -> None:
        first, last = self._first_temperature, self._config.final_temperature
        self._temperature = first + (last - first) * progress(step, self.steps)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        config = self._config
        wanted: dict[str, torch.Tensor] = {}
        given: dict[str, torch.Tensor] = {}
        last = self._classifiers if self._feature_weight else []
        with torch.no_grad(), on_outputs(self._guide, self._taps.values(), wanted.__setitem__):
            with on_inputs(self._teacher, last, wanted.__setitem__):
                expected = predict(self._teacher, batch.inputs)
            if self._guide is not self._teacher:
                predict(self._guide, batch.inputs)
        with on_outputs(self.model, self._taps, given.__setitem__), on_inputs(self.model, last, given.__setitem__):
            logits = predict(self.model, batch.inputs)

        losses = logit_losses(
            self._feed.task, logits, expected, self._temperature, config.logit_mse, self._label_weight, batch.targets
        )
        read = {name: given.pop(name) for name in last if name in given}
        if pooled := [(x, without(wanted[name], 1, self._unread.get(name))) for name, x in read.items() if x.ndim == 2]:
            distances = [feature_loss(*pair, config.feature_loss, None) for pair in pooled]
            losses["last_features"] = _LAST_SHARE * self._feature_weight * torch.stack(distances).mean()
        if given:
            kept = {name: self._like(given[name], wanted[self._taps[name]], name) for name in given}
            distances = [
                feature_loss(given[name], kept[name], config.feature_loss, batch.inputs.mask_of(given[name]))
                for name in given
            ]
            losses["features"] = self._feature_weight * torch.stack(distances).mean()
        return losses

    def _like(self, given: torch.Tensor, wanted: torch.Tensor, tap: str) -> torch.Tensor:
        """The teacher's features on the student's channels and tokens."""
        if self._patches and given.shape[1] < wanted.shape[1]:
            prefix, groups = self._patches.prefix, groups_of(given)
            merged = [groups.pool(wanted[:, prefix:])] if groups else []
            wanted = torch.cat([wanted[:, :prefix], *merged], 1)
        return without(as_rows(wanted), 2, self._removed.get(tap))

    def end_step(self, step: int) -> dict[str, float]:
        done = step + 1
        if self._average:
            self._average.add()
        if done % self._validate_every and done < self.steps:
            return {}
        if self._config.batchnorm == "recalibrate":
            recalibrate_batchnorm(self.model, self._calibration())
        with self._average.applied() if self._average else nullcontext():
            figures = self._figures_now()
            if figures["holdout_loss"] < self.best["holdout_loss"] or not self.keeps_best:
                self.best, self.best_step = figures, done
                self.best_state = self._weights_now()
        if self._average and done < self.steps:
            self._losses_by_step[done] = figures["holdout_loss"]
            self.finished = has_plateaued(self._losses_by_step, figures["holdout_kl"])
        return figures | {"temperature": self._temperature}

    def _validate(self, model: nn.Module) -> dict[str, float]:
        """Validates at temperature 1 whatever the schedule, so that steps can be compared."""
        scale, evaluation = self._evaluate(model)
        loss = evaluation.kl + self._label_weight * (evaluation.student.cross_entropy or 0)
        return {"holdout_loss": loss, **evaluation.holdout_figures()} | ({"logit_scale": scale} if scale != 1 else {})

    def _evaluate(self, model: nn.Module) -> tuple[float, Evaluation]:
        """The best factor for the model's logits, and its scores with that.

        A smaller image changes how sure a model is. One factor mends that, so it must not decide among the states.
        """
        return self._judge.rescaled(model) if self._classifiers else (1.0, self._judge(model))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"best": self.best, "best_step": self.best_step, "best_state": self.best_state}
        if self._average:
            state |= {"average": self._average.state_dict(), "losses_by_step": list(self._losses_by_step.items())}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best, self.best_step, self.best_state = state["best"], state["best_step"], state["best_state"]
        if self._average and "average" in state:  # The checkpoints of afbd41d have none.
            self._average.load_state_dict(state["average"])
            self._losses_by_step = dict(state["losses_by_step"])
