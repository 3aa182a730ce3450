"""A saved view for the MLflow UI, which by itself shows no metric in its table and a hundred charts in no order."""

import json
import time
from typing import Any

_NAME = "slimgate"
_TAG = f"mlflow.sharedViewState.{_NAME}"
_LATENCIES = [f"search/{kind}_latency" for kind in ("predicted", "measured", "target")]


def view_path(experiment_id: str) -> str:
    """The UI's front page is for tracing chat applications, so this also picks the views for models."""
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={_NAME}"


def add_view(experiment_id: str) -> None:
    """A view that the user has changed and saved stays."""
    from mlflow import MlflowClient

    client = MlflowClient()
    if _TAG not in client.get_experiment(experiment_id).tags:
        view = {"name": _NAME, "createdAt": int(1000 * time.time()), "state": json.dumps(_state())}
        client.set_experiment_tag(experiment_id, _TAG, json.dumps(view))


def _state() -> dict[str, Any]:
    metrics = (
        "speedup",
        "student.median_ms",
        "student.score",
        "teacher.score",
        "student.accuracy",
        "student.perplexity",
        "drop",
        "target_met",
    )
    latency, quality = ({"key": f"student.{name}", "type": "METRIC"} for name in ("median_ms", "score"))
    charts: list[dict[str, Any]] = [
        {"type": "SCATTER", "xaxis": latency, "yaxis": quality, "runsCountToCompare": 100},
        {
            "type": "PARALLEL",
            "selectedParams": ["target.speedup", "shipped_precision"],
            "selectedMetrics": ["speedup", "drop", "kl"],
        },
        {
            "type": "LINE",
            "metricKey": _LATENCIES[0],
            "selectedMetricKeys": _LATENCIES,
            "displayName": "latency in the search",
            "xAxisKey": "step",
            "lineSmoothness": 0,
        },
    ]
    placing = {"metricSectionId": _NAME, "deleted": False, "isGenerated": False}
    return {
        "selectedColumns": [
            *(f"metrics.`{name}`" for name in metrics),
            *(f"params.`{name}`" for name in ("metric", "shipped_precision")),
            "tags.`slimgate.decision`",
            "attributes.`Description`",
        ],
        "compareRunSections": [{"uuid": _NAME, "name": "Summary", "display": True, "isReordered": True}],
        "compareRunCharts": [chart | placing | {"uuid": f"{_NAME}-{chart['type']}"} for chart in charts],
        "isAccordionReordered": True,
    }
