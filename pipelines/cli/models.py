"""List the registered models, or the versions, the history and the quality over time of one."""

import argparse
import json
from typing import Any

from slimgate.pipelines.cli.options import add_json_option, add_workspace_option, open_tracking
from slimgate.pipelines.cli.terminal import local_time, print_table

_ALIASES = ("champion", "pending", "challenger")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME")
    add_json_option(parser)
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    open_tracking(arguments)
    from slimgate.steps.tracking.aliases import registered_names
    from slimgate.steps.tracking.listing import describe_model

    models = list(map(describe_model, [arguments.name] if arguments.name else registered_names()))
    if arguments.json:
        print(json.dumps(models[0] if arguments.name else models, indent=2))
    elif arguments.name:
        _print_model(models[0])
    else:
        rows = ((x["name"], len(x["versions"]), *map(x["aliases"].get, _ALIASES)) for x in models)
        print_table(("name", "versions", *_ALIASES), rows, right=range(1, 5))


def _print_model(model: dict[str, Any]) -> None:
    versions = (
        (x["version"], local_time(x["created"]), ", ".join(x["aliases"]), x["description"], x["decision"], x["reason"])
        for x in model["versions"]
    )
    print_table(("version", "created", "aliases", "figures", "decision", "reason"), versions)
    moves = [
        (local_time(x["when"]), x["who"] or "unknown", x["action"], x["previous"], x["version"], x["why"])
        for x in model["history"]
    ]
    if moves:
        print_table(("champion moved", "by", "how", "from", "to", "why"), moves)
    _print_quality_over_time(model)


def _print_quality_over_time(model: dict[str, Any]) -> None:
    """Prints the scores of the versions that have been in service."""
    served = {move["version"] for move in model["history"]}
    scores = [(score, x["version"]) for x in model["versions"] if x["version"] in served for score in x["scores"]]
    rows = [
        (
            local_time(score["when"]),
            version,
            score["data_sha256"][:8],
            f"{score['samples']:,}",
            score["metric"],
            *(None if score[key] is None else f"{score[key]:.1f}" for key in ("teacher", "student", "drop")),
            f"{score['kl']:.3f}",
            "; ".join(score["missed"]) or (f"drifted: {score['drift']}" if score["drift"] else "holds"),
        )
        for score, version in sorted(scores, key=lambda pair: pair[0]["when"])
    ]
    if rows:
        header = (
            "scored",
            "version",
            "data",
            "samples",
            "metric",
            "teacher",
            "student",
            "drop",
            "divergence",
            "finding",
        )
        print_table(header, rows, right=(1, 3, 5, 6, 7, 8))
