"""What each stage did to the model, put together from what the stages measured."""

import itertools

from slimgate.core.base.journal import Journal
from slimgate.core.measure.benchmark import Benchmark
from slimgate.core.models.transformation import State, Transformation

TEACHER, CUT, EXPORT = "teacher", "cut", "export"
SEARCH = "search"  # It has curves like the others, but leaves no model.
_FIGURES = ("accuracy", "perplexity", "agreement", "kl")


def held_out_by_stage(journals: dict[str, Journal]) -> dict[str, dict[str, float]]:
    """For the stages that changed the model, with the cut before and after its refit."""
    stages: dict[str, dict[str, float]] = {}
    for stage in journals:
        parts = {"cut": "cut_", "refit": "refit_"} if stage == CUT else {stage: ""}
        stages |= {part: _held_out(journals[stage], prefix) for part, prefix in parts.items()}
    return {stage: figures for stage, figures in stages.items() if figures}


def list_transformations(journals: dict[str, Journal], cut: Benchmark, final: Benchmark) -> list[Transformation]:
    """Between the cut and the export, weights change and the graph does not, so size and latency carry over."""
    teacher_ms, states = final.teacher.median_ms, {}
    # The cut was timed at another moment, so its ratio to the teacher counts.
    between = cut.student.model_copy(update={"median_ms": teacher_ms / cut.speedup})
    quality: dict[str, float] = {}
    for stage in journals:
        figures = _held_out(journals[stage])
        if figures or stage in (TEACHER, EXPORT):
            quality, model = figures or quality, {TEACHER: final.teacher, EXPORT: final.student}.get(stage, between)
            states[stage] = State.model_validate(
                model.model_dump(include={"parameters", "size_bytes", "median_ms"}) | quality
            )
    return [
        Transformation(name=name, before=before, after=after)
        for (_, before), (name, after) in itertools.pairwise(states.items())
    ]


def _held_out(journal: Journal, prefix: str = "") -> dict[str, float]:
    return {name: journal.summary[key] for name in _FIGURES if (key := f"{prefix}holdout_{name}") in journal.summary}
