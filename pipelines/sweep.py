"""Run one recipe at several settings, under one parent run. The cache makes shared steps run once."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from mlflow import MlflowClient

from slimgate.core.base.errors import Fault, InputError
from slimgate.core.base.progress import heading, log
from slimgate.core.reports.output import check_output, check_writable
from slimgate.core.reports.report import ModelReport, Report
from slimgate.pipelines.liveness import live_run
from slimgate.pipelines.runner import run_pipeline
from slimgate.pipelines.variants import Variant
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.faults import explain_outage
from slimgate.steps.tracking import tags

SUMMARY, PLOT = "sweep.json", "sweep.png"
_FIGURES: dict[str, Any] = {
    **dict.fromkeys(("target_met", "speedup", "precision", "agreement", "mlflow_run_id", "registered_model"), True),
    "student": {"metric", "score", "accuracy", "perplexity", "median_ms", "size_bytes"},
}
_BLUE, _BROWN = "#2463b5", "#a9670f"


@dataclass(frozen=True)
class Outcome:
    variant: Variant
    result: Report | Exception


def run_sweep(variants: Sequence[Variant], workspace: Workspace, out: Path) -> list[Outcome]:
    """A variant that is refused or diverges does not stop the others."""
    _check_output(variants, out)
    first, outcomes = variants[0], []
    name = f"sweep {Path(first.recipe.model.id).name} by {', '.join(first.values)}"
    with live_run(workspace, first.recipe.tracking.experiment, name, {tags.KIND: "sweep"}) as parent:
        for number, variant in enumerate(variants, start=1):
            heading(f"== {number} of {len(variants)}: {variant}")
            try:
                report = run_pipeline(variant.recipe, workspace, out / variant.folder, parent.mlflow_id, variant.remark)
                outcomes.append(Outcome(variant, report))
            except (InputError, FloatingPointError, Fault) as error:
                if explain_outage(error):
                    raise
                log.warning("%s", error)
                outcomes.append(Outcome(variant, error))
        errors = [outcome.result for outcome in outcomes if isinstance(outcome.result, Exception)]
        if len(errors) == len(outcomes):
            raise errors[0]
        _summarise(outcomes, parent.mlflow_id, out)
    return outcomes


def _check_output(variants: Sequence[Variant], out: Path) -> None:
    check_writable(out)
    for variant in variants:
        check_output(out / variant.folder, variant.recipe.pruning.uniform)
    summary = out / SUMMARY
    ours = summary.is_file() and b'"slimgate_sweep"' in summary.read_bytes()
    if not ours and (taken := [name for name in (SUMMARY, PLOT) if (out / name).exists()]):
        raise InputError(f"{out / taken[0]} is not from slimgate and would be overwritten. Choose another folder.")


def _summarise(outcomes: list[Outcome], run_id: str, out: Path) -> None:
    def describe(outcome: Outcome) -> dict[str, Any]:
        if not isinstance(outcome.result, Report):
            return {"values": outcome.variant.values, "error": str(outcome.result)}
        figures = outcome.result.model_dump(mode="json", include=_FIGURES)
        return {"values": outcome.variant.values, "folder": outcome.variant.folder, **figures}

    summary = {"slimgate_sweep": 1, "mlflow_run_id": run_id, "runs": list(map(describe, outcomes))}
    plot = plot_sweep({str(x.variant): x.result for x in outcomes if isinstance(x.result, Report)})
    for name, content in {SUMMARY: json.dumps(summary, indent=2).encode(), PLOT: plot}.items():
        unfinished = out / f".{name}.{run_id}"
        unfinished.write_bytes(content)
        MlflowClient().log_artifact(run_id, str(unfinished.replace(out / name)))


def plot_sweep(reports: dict[str, Report]) -> bytes:
    first = next(iter(reports.values()))
    if all(report.student.perplexity is not None for report in reports.values()):
        measure = "perplexity"
    elif first.student.own_score is not None and all(x.metric == first.metric for x in reports.values()):
        measure = str(first.metric)
    else:
        measure = "top-1 (%)" if all(x.student.accuracy is not None for x in reports.values()) else "agreement (%)"

    def quality(model: ModelReport, agreement: float) -> float | None:
        shares = {"top-1 (%)": model.accuracy or 0, "agreement (%)": agreement}
        return 100 * shares[measure] if measure in shares else model.perplexity or model.score

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()

    def mark(x: float, y: float | None, label: str, above: bool, **style: Any) -> None:
        axes.plot([x], [y or 0], markersize=8, linestyle="", **style)
        offset, side = ((0, 9), "bottom") if above else ((0, -9), "top")
        axes.annotate(label, (x, y or 0), offset, textcoords="offset points", ha="center", va=side, parse_math=False)

    by_latency = sorted(reports.items(), key=lambda item: item[1].student.median_ms)
    for index, (name, report) in enumerate(by_latency):
        label = f"{name}\n{report.speedup:.2f}×, {report.precision}" + ("" if report.target_met else ", missed")
        style = {"marker": "o", "color": _BLUE, "markerfacecolor": _BLUE if report.target_met else "white"}
        mark(report.student.median_ms, quality(report.student, report.agreement), label, index % 2 == 1, **style)
    # One point for each teacher and workload that the sweep has.
    teachers = {(str(x.workload), x.teacher.parameters, quality(x.teacher, 1)): x.teacher for x in reports.values()}
    for teacher in teachers.values():
        mark(teacher.median_ms, quality(teacher, 1), "teacher", True, marker="s", color=_BROWN)

    axes.set(xlabel="median latency (ms)", ylabel=measure)
    axes.set_title(f"On {first.hardware}", size=10, parse_math=False)
    axes.margins(0.15, 0.25)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
