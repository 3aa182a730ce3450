"""The one training loop. What it minimises is up to an Objective."""

import math
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slimgate.core.base.clock import Clock
from slimgate.core.base.errors import Fault
from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log, track
from slimgate.core.base.threads import follow_now, following_free_cores
from slimgate.core.config.loops import FinetuneConfig, LoopConfig, SearchConfig
from slimgate.core.data.batch import Batch
from slimgate.core.distributed import ranks, shards
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import autocast, compute_dtype
from slimgate.core.training.batch_size import is_out_of_memory, largest_batch, measure_peak
from slimgate.core.training.checkpoint import load_checkpoint, save_checkpoint
from slimgate.core.training.schedule import learning_rate_factor

_LOG_EVERY = 10
_TIMED_STEPS = 3
USUAL_STEPS: dict[type[LoopConfig], int] = {SearchConfig: 60, FinetuneConfig: 700}


class Objective(ABC):
    name: str
    module: nn.Module  # Holds every trained parameter.
    finished = False
    mixes_images = False
    is_sharded = False  # Then it averages its gradients itself, and its state can only be read by all ranks together.
    steps = 0  # The trainer sets it. Under a time budget, it changes on the way.
    closing_seconds = 0.0  # What the last step takes beyond the others.

    @abstractmethod
    def parameter_groups(self) -> list[dict[str, Any]]:
        """AdamW groups with their peak learning rates."""

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Weighted terms, each a mean over the batch. Their sum is minimised."""

    def begin_step(self, step: int) -> None:  # noqa: B027  Optional.
        """Advances the objective's own schedules."""

    def end_step(self, step: int) -> dict[str, float]:
        """Runs after the update, and gives figures to record."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"module": self.module.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["module"])


def count_steps(config: LoopConfig, feed: Feed, batch_size: int | None = None) -> int:
    """`batch_size` is the one that `memory_gb` has chosen."""
    effort, together = feed.effort, (batch_size or feed.effort.batch_size_of(config)) * ranks.count()
    if config.steps != "auto":
        steps = config.steps
    elif isinstance(config, FinetuneConfig):
        steps = effort.covering_steps(USUAL_STEPS[FinetuneConfig], feed.size, together)
    else:
        steps = effort.steps(USUAL_STEPS[type(config)])
    return steps if config.epochs is None else min(steps, math.ceil(config.epochs * feed.size / together))


def _clock_of(config: LoopConfig, feed: Feed) -> Clock | None:
    return feed.data.clock if isinstance(config, FinetuneConfig) and config.steps == "auto" else None


@following_free_cores()
def train(objective: Objective, feed: Feed, config: LoopConfig, checkpoint: Path | None = None) -> Journal:
    """Resumes from `checkpoint` if it exists. The caller removes it, once the result is safely stored."""
    trainer = _Trainer(objective, feed, config)
    if checkpoint and (state := load_checkpoint(checkpoint)):
        trainer.load_state_dict(state)
        log.info("Resuming %s at step %d.", objective.name, trainer.done)
    elif config.memory_gb:
        trainer.batch_size = ranks.from_first(partial(trainer.fit_batch_size, 1e9 * config.memory_gb))
        log.info("A batch of %d fits into %g GB.", trainer.batch_size, config.memory_gb)
    objective.steps = count_steps(config, feed, trainer.batch_size)
    trainer.join_ranks()
    clock = _clock_of(config, feed)

    # Together, the ranks' batches are the one that a single rank would draw at their joint size.
    # They have no end, as a time budget moves the last step.
    numbers = range(trainer.done * ranks.count() + ranks.rank(), sys.maxsize, ranks.count())
    with (
        closing(feed.batches(objective.name, numbers, trainer.batch_size, objective.mixes_images)) as batches,
        torch.random.fork_rng(devices=[feed.device] if feed.device.type == "cuda" else []),
    ):
        for step in track(_Pace(objective, trainer.done, clock), objective.name):
            follow_now()
            trainer.step(step, next(batches))
            last = objective.finished or trainer.done == objective.steps
            # A run with a longer time budget goes on from the last step.
            saving = clock is not None if last else trainer.done % config.checkpoint_every == 0
            if last or saving or trainer.done % _LOG_EVERY == 0:
                trainer.record()
            if saving and (objective.is_sharded or ranks.rank() == 0):
                state = shards.gathered(trainer.state_dict())
                if checkpoint and ranks.rank() == 0:
                    save_checkpoint(checkpoint, state)
            if last:
                break

    trainer.journal.summary.update(steps=trainer.done, batch_size=trainer.batch_size)
    return trainer.journal


class _Pace:
    """The steps that are still to run. With a clock, their number follows from the time that they take."""

    def __init__(self, objective: Objective, first: int, clock: Clock | None) -> None:
        self._objective, self._first, self._clock = objective, first, clock
        if clock:
            objective.steps = max(objective.steps, first + _TIMED_STEPS + 1)

    def __len__(self) -> int:
        return max(0, self._objective.steps - self._first)  # A GPU may have gone past a CPU's last step.

    def __iter__(self) -> Iterator[int]:
        step, left_at_first = self._first, self._clock.left if self._clock else 0.0
        while step < self._objective.steps:
            if self._clock and (done := step - self._first) >= _TIMED_STEPS:
                fitting = ranks.from_first(partial(self._count_fitting, self._clock, left_at_first, done))
                self._objective.steps = step + max(1, fitting)
                if done == _TIMED_STEPS and fitting < 1:
                    log.warning("The time budget leaves no time to train, and the run may end late.")
            yield step
            step += 1

    def _count_fitting(self, clock: Clock, left_at_first: float, done: int) -> int:
        left = clock.left
        return int((left - clock.reserved - self._objective.closing_seconds) * done / (left_at_first - left))


class _Losses(nn.Module):
    """The objective as one forward pass, which is what DDP needs to follow."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.trained, self._losses = objective.module, objective.losses

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        return self._losses(batch)


class _Trainer:
    def __init__(self, objective: Objective, feed: Feed, config: LoopConfig) -> None:
        self.objective, self.feed, self.config = objective, feed, config
        objective.steps = count_steps(config, feed)
        self.done = 0
        self.journal = Journal()
        self.losses: nn.Module = _Losses(objective)
        self.batch_size, self.parts = feed.effort.batch_size_of(config), config.accumulation
        self.optimizer = torch.optim.AdamW(objective.parameter_groups(), betas=(0.9, 0.99), fused=True)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        half = compute_dtype(config.mixed_precision, feed.device) == torch.float16
        self.scaler = torch.amp.GradScaler(feed.device.type, enabled=half)
        # Values stay on the device until they are recorded, so that a step never waits for it.
        self.window: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.warned_of_zero_gradients = False

    def join_ranks(self) -> None:
        if ranks.count() > 1 and not self.objective.is_sharded:
            # Gates and weights take turns, so each step leaves some parameters unused.
            self.losses = DistributedDataParallel(self.losses, broadcast_buffers=False, find_unused_parameters=True)

    def fit_batch_size(self, cap: float) -> int:
        """Finds the largest batch that fits, by passes that leave no trace.

        They come before `join_ranks`, as the other ranks take no part.
        """
        objective, moments = self.objective, 2 * sum(parameter.nbytes for parameter in self.parameters)
        buffers = {name: buffer.clone() for name, buffer in objective.module.named_buffers()}

        def peak_of(size: int) -> int:
            self.optimizer.zero_grad()
            objective.begin_step(0)
            for parameter in self.parameters:  # DDP expects all to be trained, and that bounds every kind of step.
                parameter.requires_grad_(True)
            return moments + measure_peak(lambda: self._backward(self.feed.heaviest_batch(size)), self.feed.device)

        with torch.random.fork_rng(devices=[]):
            # BatchNorm cannot train on one sample.
            size = largest_batch(peak_of, cap, 2 * self.parts, self.feed.size)
        self.optimizer.zero_grad()
        for name, buffer in objective.module.named_buffers():
            buffer.copy_(buffers[name])
        return size

    def step(self, step: int, batch: Batch) -> None:
        objective, config = self.objective, self.config
        factor = learning_rate_factor(step, objective.steps, config.warmup, config.decay)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor

        while (totals := self._try_backward(step, batch)) is None:
            self.optimizer.zero_grad()
            self.parts = min(2 * self.parts, len(batch))
            log.warning("%s ran out of memory, and goes on with each batch in %d parts.", objective.name, self.parts)
        totals = dict(zip(totals, ranks.mean(torch.stack(list(totals.values()))), strict=True))

        self.scaler.unscale_(self.optimizer)
        totals["gradient_norm"] = shards.whole(nn.utils.clip_grad_norm_(self.parameters, config.clip_norm or math.inf))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

        for name, value in totals.items():
            self.window[name].append(value)
        self.done = step + 1
        if self.feed.device.type == "cpu":
            self._check_finite()
        self.journal.add(self.done, objective.end_step(step))

    def _try_backward(self, step: int, batch: Batch) -> dict[str, torch.Tensor] | None:
        """Gives the losses, or None if memory ran out and smaller parts might fit."""
        # Seeding each step makes a resumed run draw what an uninterrupted one would.
        torch.manual_seed(int(np.random.SeedSequence((self.feed.seed, step)).generate_state(1)[0]))
        self.objective.begin_step(step)
        try:
            return self._backward(batch)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if ranks.count() > 1 or self.parts >= len(batch):
                remedy = (
                    "Lower its batch_size, or set its memory_gb." if ranks.count() > 1 else "One sample is too much."
                )
                raise Fault(f"{self.objective.name} ran out of memory. {remedy}") from error
            return None

    def _backward(self, batch: Batch) -> dict[str, torch.Tensor]:
        totals: dict[str, torch.Tensor] = {}
        parts = batch.split(self.parts)
        for part in parts:
            with self._averaging_gradients(part is parts[-1]):
                with autocast(self.config.mixed_precision, self.feed.device):
                    losses = self.losses(part)
                losses["loss"] = torch.stack(list(losses.values())).sum()
                share = len(part) / len(batch)
                self.scaler.scale(losses["loss"] * share).backward()
            totals = {name: totals.get(name, 0) + loss.detach() * share for name, loss in losses.items()}
        return totals

    def _averaging_gradients(self, now: bool) -> AbstractContextManager[None]:
        return self.losses.no_sync() if isinstance(self.losses, DistributedDataParallel) and not now else nullcontext()

    def record(self) -> None:
        """Add the means since the last record to the curves."""
        self._check_finite()
        # fp16 overflows now and then by design; the scaler skips those steps.
        means = {
            name: torch.stack(v).nan_to_num(math.nan, math.nan).nanmean().item() for name, v in self.window.items()
        }
        if means["gradient_norm"] == 0 and not self.warned_of_zero_gradients:
            log.warning("All gradients of %s are zero at step %d: nothing is learnt.", self.objective.name, self.done)
            self.warned_of_zero_gradients = True
        means["learning_rate"] = self.optimizer.param_groups[0]["lr"]
        self.journal.add(self.done, {name: mean for name, mean in means.items() if math.isfinite(mean)})
        self.window.clear()

    def _check_finite(self) -> None:
        checked = self.window["loss"] + ([] if self.scaler.is_enabled() else self.window["gradient_norm"])
        if not torch.stack(checked).isfinite().all():
            raise FloatingPointError(
                f"The loss of {self.objective.name} or its gradient is not finite at step {self.done}. "
                "Lower the learning rate, or turn mixed_precision off."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.done,
            "batch_size": self.batch_size,
            "parts": self.parts,
            "objective": self.objective.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "history": self.journal.model_dump(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done, self.parts = state["done"], max(self.parts, state["parts"])
        self.batch_size = state["batch_size"] if self.config.memory_gb else self.batch_size
        self.objective.load_state_dict(state["objective"])
        moments = {int(index): value for index, value in state["optimizer"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        # The fused kernel walks raw memory, so each moment needs the layout of its parameter.
        for parameter, moment in self.optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                moment[name] = shards.laid_out_like(parameter, moment[name])
        if state["scaler"]:  # Only fp16 leaves one, and `auto` may have meant bf16 on the card that saved this.
            self.scaler.load_state_dict(state["scaler"])
        self.journal = Journal.model_validate(state["history"])
