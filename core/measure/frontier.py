"""Untrained candidates with their measurements, and the questions that a target asks of them."""

import math

from slimgate.core.base.figures import three_digits
from slimgate.core.base.journal import Shortcut
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Target
from slimgate.core.models.scores import Evaluation
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form
from slimgate.core.structure.sites import Plan

LEAST_GAIN = 1.05  # A smaller gain in speed could be noise.


def is_gain(speedup: float) -> bool:
    return speedup >= LEAST_GAIN


def name_candidate(precision: PrecisionPlan, form: Form, weights_after_cut: int | None = None) -> str:
    name = f"{precision.encoder} encoder, {precision.name} decoder" if precision.encoder else precision.name
    parts = [name if form or weights_after_cut or precision.shortcuts else f"{name} alone"]
    if spared := len(precision.float_layers):
        parts[0] += f" with {spared} layer{'s' if spared > 1 else ''} in float"
    parts += precision.shortcuts.names
    if form:
        parts.append(str(form))
    if weights_after_cut:
        parts.append(f"cut to {three_digits(weights_after_cut / 1e6)} M weights")
    return ", ".join(parts)


class Candidate(Record):
    """A recipe for a model that needs no training. Its file was timed briefly, and scored on held-out data."""

    precision: PrecisionPlan
    form: Form = Form()
    plan: Plan = {}  # It is empty unless units were cut, and then the rest were refitted.
    parameters: int
    speedup: float
    scores: Evaluation

    @property
    def is_unpruned(self) -> bool:
        return not (self.form or self.plan)

    @property
    def is_teacher(self) -> bool:
        return self.is_unpruned and self.precision.is_exact

    @property
    def name(self) -> str:
        if self.is_teacher:
            return "the teacher"
        return name_candidate(self.precision, self.form, self.parameters if self.plan else None)

    def keeps_limit(self, target: Target) -> bool:
        scores = self.scores
        return target.allows(scores.likely_drop, scores.perplexity_rise) and not scores.has_more_endless

    def as_shortcut(self) -> Shortcut:
        return self.scores.as_shortcut(self.name, self.speedup)


class Frontier(Record):
    """All that was measured. No target has a say in it, so runs with other targets find it in the cache."""

    full: PrecisionPlan  # The teacher's own precision, tuned for the workload.
    candidates: list[Candidate] = []
    postponed: list[PrecisionPlan] = []  # Rounding these takes minutes, so they wait until a target needs them.

    def with_candidates(self, candidates: list[Candidate]) -> "Frontier":
        return self.model_copy(update={"candidates": [*self.candidates, *candidates]})

    def undominated(self) -> list[Candidate]:
        """Lists the candidates that no faster one beats, from the slowest.

        Divergence decides, because few samples show it well.
        """
        found: list[Candidate] = []
        for candidate in sorted(self.candidates, key=lambda candidate: -candidate.speedup):
            if not found or candidate.scores.kl < found[-1].scores.kl:
                found.append(candidate)
        return found[::-1]

    def speedup_inside(self, target: Target) -> float:
        """The speed-up at which an untrained model would just reach the quality limit.

        It lies between the last candidate inside the limit and the first outside. Losses grow ever faster with
        speed, so a straight line between the two errs on the safe side.
        """
        inside, used = 1.0, 0.0
        for candidate in self.undominated():
            share = _share_of_limit(candidate.scores, target)
            if share > 1:
                way = (1 - used) / (share - used)
                return inside * (max(inside, candidate.speedup) / inside) ** way
            inside, used = max(inside, candidate.speedup), max(0.0, share)
        return inside


def _share_of_limit(scores: Evaluation, target: Target) -> float:
    """How much of the tighter limit a model uses up, by the highest estimate of its drop."""
    drop = max(scores.largest_drop, scores.expected_drop)
    shares = []
    for loss, limit in ((drop, target.max_drop), (scores.perplexity_rise, target.max_perplexity_rise)):
        if limit is not None and loss > 0:
            shares.append(loss / limit if limit else math.inf)
    return max(shares, default=0.0)
