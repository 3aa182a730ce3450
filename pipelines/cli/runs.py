"""List the latest runs."""

import argparse
import itertools
import json
import textwrap
from typing import Any

from slimgate.pipelines.cli.options import add_json_option, add_workspace_option, at_least, open_tracking
from slimgate.pipelines.cli.terminal import local_time, print_table

_LONGEST_CAUSE = 400  # This counts characters.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", metavar="N", type=at_least(1, int), default=20, help="default: 20")
    parser.add_argument("--experiment", metavar="NAME", help="default: all")
    add_json_option(parser)
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    open_tracking(arguments)
    from slimgate.pipelines.liveness import close_dead_runs
    from slimgate.pipelines.workspace import Workspace
    from slimgate.steps.tracking.listing import describe_run
    from slimgate.steps.tracking.queries import our_runs

    close_dead_runs(Workspace.at(arguments.workspace))
    runs = list(map(describe_run, itertools.islice(our_runs(arguments.experiment), arguments.limit)))
    if arguments.json:
        print(json.dumps(runs, indent=2))
    else:
        header = ("id", "started", "name", "outcome", "speed-up", "quality", "version", "cause")
        print_table(header, map(_row, runs), right=(4,))


def _row(run: dict[str, Any]) -> tuple[object, ...]:
    metrics, finished = run["metrics"], run["status"] == "FINISHED" and run["verdict"]
    forms = {
        "student.perplexity": "perplexity {:.2f}",
        "student.accuracy": "top-1 {:.1%}",
        **({} if run["metric"] in (None, "agreement") else {"student.score": f"{run['metric']} {{:.1f}}"}),
        "agreement": "agreement {:.1%}",
    }
    return (
        run["id"][:8],
        local_time(run["started"]),
        run["name"],
        run["verdict"].partition(":")[0] if finished else run["status"].lower(),
        f"{metrics['speedup']:.2f}×" if "speedup" in metrics else None,
        next((form.format(metrics[name]) for name, form in forms.items() if name in metrics), None),
        run["version"] and f"{run['version'].removeprefix('models:/')} {run['decision'] or ''}",
        _cause(run),
    )


def _cause(run: dict[str, Any]) -> str | None:
    """Why the run failed, missed its target or did not put its version into service."""
    if run["error"]:
        return textwrap.shorten(run["error"], _LONGEST_CAUSE, placeholder=" … (--json has the rest)")
    if missed := (run["verdict"] or "").partition(": ")[2]:
        return missed
    return run["reason"] if run["decision"] in ("pending", "incomparable", "rejected") else None
