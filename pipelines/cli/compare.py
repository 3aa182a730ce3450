"""Show two runs side by side: their figures, and the settings that differ."""

import argparse
import json
from typing import Any

from slimgate.pipelines.cli.options import add_json_option, add_workspace_option, open_tracking
from slimgate.pipelines.cli.terminal import print_table

_CONDITIONS = {"data_sha256": "data", "hardware": "hardware", "workload": "workload", "metric": "metric"}
_FIGURES = (
    *("speedup", "student.median_ms", "student.p95_ms"),
    *("student.score", "teacher.score"),
    *("student.accuracy", "teacher.accuracy", "student.perplexity", "teacher.perplexity", "drop", "agreement", "kl"),
    *("student.size_bytes", "student.peak_memory_bytes", "student.parameters", "student.macs"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's id or the start of it, its name, or models:/NAME@champion")
    parser.add_argument("b", metavar="B", help="another")
    add_json_option(parser)
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    open_tracking(arguments)
    from slimgate.steps.tracking.listing import describe_run, find_run, in_registry_now

    runs = find_run(arguments.a), find_run(arguments.b)
    (a, b), (ours, theirs) = (in_registry_now(describe_run(run)) for run in runs), (run.data.params for run in runs)
    settings = {
        key: [ours.get(key), theirs.get(key)] for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)
    }
    unlike = [name for key, name in _CONDITIONS.items() if a[key] and b[key] and a[key] != b[key]]
    if arguments.json:
        print(json.dumps({"a": a, "b": b, "settings": settings, "unlike_conditions": unlike}, indent=2))
        return

    rows: list[Any] = [(key, a[key], b[key]) for key in ("name", "status", "verdict", "version", "decision")]
    rows.append(("aliases", ", ".join(a["aliases"]), ", ".join(b["aliases"])))
    for name in _FIGURES:
        old, new = a["metrics"].get(name), b["metrics"].get(name)
        if (old, new) != (None, None):
            rows.append((name, _number(old), _number(new), None if None in (old, new) else _number(new - old, "+")))
    print_table(("", a["id"][:8], b["id"][:8], "difference"), rows, right=(1, 2, 3))
    if settings:
        print_table(("setting", a["id"][:8], b["id"][:8]), ((key, *values) for key, values in settings.items()))
    else:
        print("The settings are the same.")
    if unlike:
        print(f"These runs differ in their {' and '.join(unlike)}, so not all figures are comparable.")


def _number(value: float | None, sign: str = "") -> str | None:
    return None if value is None else f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.4g}"
