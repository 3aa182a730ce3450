"""Lagrangian training: weights and gates take turns, under a latency constraint that probes keep true."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import Withheld
from slimgate.core.base.journal import Journal
from slimgate.core.base.progress import log
from slimgate.core.config.loops import DualConfig, SearchConfig
from slimgate.core.data.batch import Batch
from slimgate.core.distributed import ranks
from slimgate.core.feeding.effort import or_auto
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import folded_copy, freeze_vocabulary, predict
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.innovations import Innovations, measure_inputs
from slimgate.core.measure.latency_profile import Probe
from slimgate.core.pruning.gates import GateLogits, TrainableGates, expected_fractions, gated, hard_gates, sample_gates
from slimgate.core.pruning.solver import solve
from slimgate.core.pruning.student import GatedStudent
from slimgate.core.structure.limits import Limits
from slimgate.core.structure.sites import Span
from slimgate.core.training.loop import Objective, count_steps, train
from slimgate.core.training.losses import logit_losses
from slimgate.core.training.schedule import weight_groups

_RELATIVE_RATE = 5e-4
_SMALL_CUT = 0.7  # The share of its latency that a model keeps.
_FEWEST_STEPS = 25  # In fewer, λ cannot settle.
_LOSS_MEMORY = 0.8
_GATE_BETAS = (0.5, 0.99)  # Momentum is delay, and delay makes λ overshoot.
_PROBE_PAIRS = 16
_PROBE_TRUST = 0.7  # A short probe is noisy, so it corrects most of the error, not all.
_SETTLED_VIOLATION = 0.02
_SETTLED_FLIPS = 0.002


@dataclass
class Dual:
    """The multiplier λ of the latency constraint, under proportional and integral control."""

    config: DualConfig
    integral: float = 0.0
    violation: float = 0.0  # Smoothed `latency / target - 1`.

    def update(self, latency: float, target: float) -> None:
        config = self.config
        self.violation = config.smoothing * self.violation + (1 - config.smoothing) * (latency / target - 1)
        self.integral = self._clipped(self.integral + config.step * self.violation)

    @property
    def value(self) -> float:
        return self._clipped(self.integral + self.config.proportional * self.violation)

    def _clipped(self, value: float) -> float:
        return min(max(value, 0.0), self.config.clip)


def lagrangian_train(
    student: GatedStudent,
    feed: Feed,
    budget: float,
    limits: Limits,
    config: SearchConfig,
    probe: Probe | None,
    probe_every: int,
    checkpoint: Path | None = None,
) -> tuple[GatedStudent, Journal]:
    steps = count_steps(config, feed) if student.logits else 0
    if not steps:
        return student, Journal(summary={"steps": 0})
    automatic = config.has_automatic_length
    if automatic and student.bundle.spec.form.ranks:
        log.info("The gates keep their first values, since beside factored layers they do not earn their time.")
        return student, Journal(summary={"steps": 0})
    is_small_cut = budget > _SMALL_CUT * student.cost(limits.structure.fractions({}))
    trains_slowly = student.bundle.spec.task.writes_text or student.bundle.structure.query_decoder
    if automatic and is_small_cut and trains_slowly:
        log.info("The gates keep their first values, since so small a cut does not repay their training.")
        return student, Journal(summary={"steps": 0})
    lasting = config.model_copy(update={"steps": max(steps, _FEWEST_STEPS)}) if automatic else config
    search = Search(student, feed, budget, limits, lasting, probe, probe_every)
    journal = train(search, feed, lasting, checkpoint)
    if search.finished:
        log.info("The gates settled at step %d.", journal.summary["steps"])
    trained = replace(student, cost=search.cost, logits=search.gates.snapshot())
    if automatic:
        # The weights have trained too, which may itself do harm. So the first gates are judged on the first weights.
        before = ranks.from_first(lambda: search.judge(student.logits, student.bundle.working_copy(feed.device)))
        after = ranks.from_first(partial(search.judge, trained.logits, search.model))
        log.info("Held-out KL is %.3f with the trained gates, and %.3f with the first.", after, before)
        journal.summary.update(kl_before=before, kl_after=after)
        if before < after:
            return replace(student, cost=search.cost), journal
    return replace(trained, bundle=student.bundle.with_model(search.model)), journal


class Search(Objective):
    name = "search"

    def __init__(
        self,
        student: GatedStudent,
        feed: Feed,
        budget: float,
        limits: Limits,
        config: SearchConfig,
        probe: Probe | None,
        probe_every: int,
    ) -> None:
        self.model = freeze_vocabulary(student.bundle.working_copy(feed.device).eval())
        self._weights = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.gates = TrainableGates(student.logits, limits).to(feed.device)
        self.module = nn.ModuleList([self.model, self.gates])
        self.cost = student.cost
        self.dual = Dual(config.dual, config.dual.initial)
        self._teacher = folded_copy(student.bundle, feed.device)
        self._innovations = self._measure_innovations(limits, feed)
        self._budget, self._limits, self._config = budget, limits, config
        self._probe, self._probe_every = probe, probe_every
        self._steps, self._samples = count_steps(config, feed), 0
        self._temperature = or_auto(config.temperature, feed.task.temperature)
        self._task = feed.task
        # Factors start at their best fit, from which unwhitened steps only lead away.
        self._gates_alone = bool(student.bundle.spec.form.ranks) and config.learning_rate == "auto"
        self._warmup = int(config.gate_warmup * self._steps)
        self._student, self._feed = student.bundle, feed
        self._start = self._target = max(budget, self._expected_latency().item())
        self._gate_turn = False
        self._task_loss = self._typical_loss = torch.zeros((), device=feed.device)
        self._settled = 0
        self._kept = self._kept_units()

    def _measure_innovations(self, limits: Limits, feed: Feed) -> dict[Span, Innovations]:
        layers, samples = limits.structure.by_layer("consumers"), feed.effort.count("auto", usual=512, least=64)
        moments = measure_inputs(self._teacher, layers, feed.inputs("innovations", samples), feed.mixed_precision)
        return {
            span: Innovations.of(
                moments[span.layer].part(site.extent(span)), site.channels(self.gates.order(site.name), span.unit)
            )
            for site in limits.sites
            for span in site.consumers
        }

    def parameter_groups(self) -> list[dict[str, Any]]:
        config, gates = self._config, self.gates
        shared = {"lr": config.gate_learning_rate, "betas": _GATE_BETAS}
        return [
            *weight_groups(self.model, config, _RELATIVE_RATE),
            # Decay pulls each site back to what importance suggested, but must not resist the constraint.
            {"params": [gates.shift, gates.sharpness], "weight_decay": config.gate_decay, **shared},
            {"params": [gates.common_shift], "weight_decay": 0.0, **shared},
        ]

    def begin_step(self, step: int) -> None:
        self._task_loss, self._samples = torch.zeros_like(self._task_loss), 0
        since_warmup = step - self._warmup
        self._gate_turn = self._gates_alone or (since_warmup >= 0 and since_warmup % 2 == 0)
        for weight in self._weights:
            weight.requires_grad_(not self._gate_turn)
        self.gates.requires_grad_(self._gate_turn)
        ramp_steps = self._config.ramp * (self._steps - self._warmup)
        remaining = min(1.0, max(0.0, 1 - since_warmup / ramp_steps)) if ramp_steps else 0.0
        self._target = self._budget + (self._start - self._budget) * remaining

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        config = self._config
        with torch.no_grad():
            expected = predict(self._teacher, batch.inputs)
        gates = {name: sample_gates(values, len(batch)) for name, values in self.gates().items()}
        with gated(self.model, self._limits.structure, gates, self._innovations):
            losses = logit_losses(
                self._task, predict(self.model, batch.inputs), expected, self._temperature, config.logit_mse
            )
        self._task_loss = self._task_loss + torch.stack(list(losses.values())).sum().detach() * len(batch)
        self._samples += len(batch)
        if self._gate_turn:
            # Penalties are in units of the task loss, so that one range of them and of λ suits every model.
            unit, keep = self._typical_loss, torch.cat(list(self.gates().values())).sigmoid()
            losses["constraint"] = unit * self.dual.value * (self._expected_latency() / self._target - 1)
            losses["sparsity"] = unit * config.sparsity * keep.mean()
            losses["binarisation"] = unit * config.binarisation * (4 * keep * (1 - keep)).mean()
        return losses

    @torch.no_grad()
    def end_step(self, step: int) -> dict[str, float]:
        memory = min(_LOSS_MEMORY, step / (step + 1))
        self._typical_loss = memory * self._typical_loss + (1 - memory) * ranks.mean(self._task_loss / self._samples)
        figures = self._take_probe() if (step + 1) % self._probe_every == 0 else {}
        if not self._gate_turn:
            return figures
        latency = ranks.from_first(lambda: self._expected_latency().item())
        self.dual.update(latency, self._target)
        self._check_settled()
        return figures | {"lambda": self.dual.value, "predicted_latency": latency, "target_latency": self._target}

    def judge(self, logits: GateLogits, model: nn.Module) -> float:
        """The held-out KL of the plan for the budget, from the same model uncut."""
        structure, device = self._limits.structure, self._feed.device
        plan = hard_gates(structure, solve(logits, self.cost, self._budget, self._limits))
        gates = {name: plan[name].to(device) for name in logits}
        with gated(model, structure, gates, self._innovations):
            return Judge(self._student, self._feed)(model).kl

    def _expected_latency(self) -> torch.Tensor:
        return self.cost(expected_fractions(self.gates(), self._limits))

    def _take_probe(self) -> dict[str, float]:
        """Time the plan that the gates stand for. λ reads the corrected model, so both follow the result."""
        if (probe := self._probe) is None:
            return {}

        def measure() -> list[float]:
            plan = solve(self.gates.snapshot(), self.cost, self._expected_latency().item(), self._limits)
            try:
                return [probe(plan, _PROBE_PAIRS), self.cost(self._limits.structure.fractions(plan))]
            except Withheld as error:
                log.warning("%s The gates train on without probes, and the cut is timed after that.", error)
                return []

        if not (figures := ranks.from_first(measure)):
            self._probe = None
            return {}
        measured, predicted = figures
        self.cost = self.cost.scaled((measured / predicted) ** _PROBE_TRUST)
        return {"measured_latency": measured}

    def _kept_units(self) -> torch.Tensor:
        return torch.cat(list(self.gates().values())) > 0

    def _check_settled(self) -> None:
        kept = self._kept_units()
        flips = ranks.from_first(lambda: (kept != self._kept).float().mean().item())
        if self._target == self._budget and abs(self.dual.violation) < _SETTLED_VIOLATION and flips < _SETTLED_FLIPS:
            self._settled += 1
        else:
            self._settled, self._kept = 0, kept
        self.finished = self._settled == self._config.patience

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "dual": (self.dual.integral, self.dual.violation),
            "cost": self.cost.model_dump(),
            "typical_loss": self._typical_loss,
            "settled": self._settled,
            "kept": self._kept,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.dual = Dual(self._config.dual, *state["dual"])
        self.cost = self.cost.model_validate(state["cost"])
        self._typical_loss = state["typical_loss"].to(self._typical_loss)
        self._settled, self._kept = state["settled"], state["kept"].to(self._kept.device)
