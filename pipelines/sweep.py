"""Run one recipe at several settings, under one parent run. The cache makes shared steps run once."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from slimgate.core.base.errors import Fault, InputError
from slimgate.core.base.hashing import hash_file
from slimgate.core.base.progress import heading, log
from slimgate.core.reports.output import check_output, check_writable
from slimgate.core.reports.report import Report
from slimgate.pipelines.liveness import live_run
from slimgate.pipelines.runner import run_pipeline
from slimgate.pipelines.sweep_plot import plot_sweep
from slimgate.pipelines.variants import Variant
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.faults import cause_of, explain_outage
from slimgate.steps.tracking import tags

SUMMARY, PLOT = "sweep.json", "sweep.png"
_FIGURES: dict[str, Any] = {
    **dict.fromkeys(("target_met", "speedup", "precision", "agreement", "mlflow_run_id", "registered_model"), True),
    "student": {"metric", "score", "accuracy", "perplexity", "median_ms", "size_bytes"},
}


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
    _check_own_files(out)


def _check_own_files(out: Path) -> None:
    try:
        summary = json.loads((out / SUMMARY).read_bytes())
    except (OSError, ValueError):
        summary = None
    if not isinstance(summary, dict) or "slimgate_sweep" not in summary:
        foreign = [SUMMARY, PLOT]
    elif "plot_sha256" in summary and _hash_of_plot(out) not in summary["plot_sha256"]:
        foreign = [PLOT]
    else:
        foreign = []
    if taken := [name for name in foreign if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} is not from slimgate and would be overwritten. Choose another folder.")


def _hash_of_plot(out: Path) -> str | None:
    return hash_file(out / PLOT) if (out / PLOT).is_file() else None


def _summarise(outcomes: list[Outcome], run_id: str, out: Path) -> None:
    def describe(outcome: Outcome) -> dict[str, Any]:
        if not isinstance(outcome.result, Report):
            return {"values": outcome.variant.values, "error": cause_of(outcome.result)}
        figures = outcome.result.model_dump(mode="json", include=_FIGURES)
        return {"values": outcome.variant.values, "folder": outcome.variant.folder, **figures}

    summary: dict[str, Any] = {"slimgate_sweep": 1, "mlflow_run_id": run_id, "runs": list(map(describe, outcomes))}
    plot = plot_sweep({str(x.variant): x.result for x in outcomes if isinstance(x.result, Report)})
    _check_own_files(out)
    # The summary is replaced first, so after a kill it may lie beside the plot of the sweep before.
    summary["plot_sha256"] = [hashlib.sha256(plot).hexdigest(), _hash_of_plot(out)]
    for name, content in {SUMMARY: json.dumps(summary, indent=2).encode(), PLOT: plot}.items():
        unfinished = out / f".{name}.{run_id}"
        unfinished.write_bytes(content)
        MlflowClient().log_artifact(run_id, str(unfinished.replace(out / name)))
