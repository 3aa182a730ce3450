"""Run a recipe at several targets, precisions or other settings: --speedup 1.5,2,3."""

import argparse
import platform
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError, Withheld
from slimgate.core.base.figures import in_ms
from slimgate.pipelines.cli import options
from slimgate.pipelines.cli.terminal import print_table
from slimgate.pipelines.libraries import importing, own_the_terminal
from slimgate.pipelines.status import BAD_INPUT, BUSY, DONE, FAILED, MISSED
from slimgate.steps.alerts import alerting_if_failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_recipe_options(parser, nargs="+")
    options.add_out_option(parser)
    options.add_workspace_option(parser)
    meaning = "any recipe key with its values: finetune.steps=200,400"
    parser.add_argument("--over", metavar="KEY=A,B", nargs="+", action="extend", default=[], help=meaning)


def execute(arguments: argparse.Namespace) -> int:
    with alerting_if_failed(f"A sweep on {platform.node()}"):
        return _sweep(arguments)


def _sweep(arguments: argparse.Namespace) -> int:
    from slimgate.pipelines.variants import list_variants
    from slimgate.pipelines.workspace import Workspace

    fixed = options.read_flags(arguments, options.SOURCE_FLAGS) | options.read_set_option(arguments)
    variants = list_variants(arguments.recipe, fixed, _read_axes(arguments))
    own_the_terminal(arguments.verbose)
    out, workspace = Path(arguments.out).expanduser(), Workspace.at(arguments.workspace)
    workspace.activate()
    with importing():
        from slimgate.core.reports.report import Report
        from slimgate.pipelines.cli.summary import where_to_look
        from slimgate.pipelines.sweep import PLOT, run_sweep

    rows, statuses = [], set()
    for outcome in run_sweep(variants, workspace, out):
        result = outcome.result
        if isinstance(result, Report):
            figures = (f"{result.speedup:.2f}×", in_ms(result.student.median_ms), result.quality)
            rows.append((outcome.variant, *figures, "met" if result.target_met else "MISSED", result.registered_model))
            statuses.add(DONE if result.target_met else MISSED)
        elif isinstance(result, Withheld):
            rows.append((outcome.variant, "", "", "", "NOT TIMED", str(result)))
            statuses.add(BUSY)
        else:
            rows.append((outcome.variant, "", "", "", "FAILED", str(result)))
            statuses.add(BAD_INPUT if isinstance(result, InputError) else FAILED)
    print_table(("", "speed-up", "latency", "quality", "target", "version"), rows)
    print(f"Files:    {out / PLOT}, and a folder for each run\nMLflow:   {where_to_look(arguments.workspace)}")
    print("No alias has moved. `slimgate promote NAME VERSION` puts your choice into service.")
    return next(status for status in (FAILED, BAD_INPUT, BUSY, MISSED, DONE) if status in statuses)


def _read_axes(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    from slimgate.pipelines.recipes import parse_yaml

    flags = options.read_flags(arguments, options.TARGET_FLAGS)
    lists = [(key, ",".join(word.strip(",") for word in words)) for key, words in flags.items()]
    axes = {}
    for key, values in [*lists, *(options.split_assignment("--over", assignment) for assignment in arguments.over)]:
        if key in axes:
            raise InputError(f"{key} is given twice.")
        axes[key] = parse_yaml(f"[{values}]", key)
    return axes
