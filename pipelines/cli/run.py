"""Compress a model, record the run in MLflow, and promote the result if it is better."""

import argparse
from pathlib import Path

from slimgate.pipelines.cli.options import SOURCE_FLAGS, TARGET_FLAGS, add_recipe_options, read_flags, read_set_option
from slimgate.pipelines.cli.status import DONE, MISSED
from slimgate.pipelines.cli.terminal import own_the_terminal
from slimgate.pipelines.startup import importing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    from slimgate.pipelines.recipes import load_recipe
    from slimgate.pipelines.workspace import Workspace

    settings = read_flags(arguments, SOURCE_FLAGS | TARGET_FLAGS) | read_set_option(arguments)
    recipe = load_recipe(arguments.recipe, settings)
    own_the_terminal(arguments.verbose)
    out, workspace = Path(arguments.out).expanduser(), Workspace.at(arguments.workspace)
    with importing():
        from slimgate.core.output import check_output

        check_output(out)
        workspace.activate()
        from slimgate.pipelines.cli.summary import print_summary
        from slimgate.pipelines.runner import run_pipeline

    report = run_pipeline(recipe, workspace, out)
    print_summary(report, out, arguments.workspace)
    return DONE if report.target_met else MISSED
