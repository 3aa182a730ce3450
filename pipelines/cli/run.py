"""Compress a model, record the run in MLflow, and promote the result if it is better."""

import argparse
import platform
from pathlib import Path

from slimgate.pipelines.cli.options import (
    add_out_option,
    add_recipe_options,
    add_search_options,
    add_workspace_or_profile_option,
    on_cluster,
    read_recipe,
)
from slimgate.pipelines.libraries import importing, own_the_terminal
from slimgate.pipelines.status import DONE, MISSED
from slimgate.steps.alerts import alerting_if_failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_options(parser)
    add_search_options(parser)
    add_out_option(parser)
    add_workspace_or_profile_option(parser)


def execute(arguments: argparse.Namespace) -> int:
    # For what goes wrong before the run has a name, such as a bad recipe or a server that is down.
    with alerting_if_failed(f"A run of {arguments.recipe or arguments.model} on {platform.node()}"):
        return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    recipe, out = read_recipe(arguments), Path(arguments.out).expanduser()
    own_the_terminal(arguments.verbose)
    with importing():
        from slimgate.core.reports.output import check_output
        from slimgate.pipelines.cli.summary import print_summary
        from slimgate.pipelines.workspace import Workspace

    check_output(out, recipe.pruning.uniform)
    if arguments.on:
        with on_cluster(arguments, recipe) as deployment:
            from slimgate.pipelines.cluster.runner import run_on

            report = run_on(deployment, recipe, out)
    else:
        workspace = Workspace.at(arguments.workspace)
        workspace.activate()
        with importing():
            from slimgate.pipelines.runner import run_pipeline
        report = run_pipeline(recipe, workspace, out)
    print_summary(report, out, arguments.workspace)
    return DONE if report.target_met else MISSED
