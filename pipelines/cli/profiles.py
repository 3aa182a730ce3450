"""The --on option."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from slimgate.core.base.errors import needs_extra
from slimgate.pipelines.cli.options import add_workspace_option
from slimgate.pipelines.libraries import importing, own_the_terminal

if TYPE_CHECKING:
    from slimgate.core.config.recipe import Recipe
    from slimgate.pipelines.cluster.deployment import Deployment


def add_profile_option(parser: "argparse._ActionsContainer", required: bool = True) -> None:
    parser.add_argument("--on", metavar="PROFILE", required=required, help="the YAML file that describes a cluster")


def add_workspace_or_profile_option(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    add_workspace_option(where)
    add_profile_option(where, required=False)


@contextmanager
def on_cluster(arguments: argparse.Namespace, recipe: "Recipe | None" = None) -> Iterator["Deployment"]:
    """Within it, ZenML may be imported, and is connected to the profile's server."""
    from slimgate.pipelines.cluster.deployment import load_deployment
    from slimgate.pipelines.cluster.placement import check_fit

    own_the_terminal(getattr(arguments, "verbose", False))
    deployment = load_deployment(arguments.on)
    if recipe:
        check_fit(recipe, deployment)
    with needs_extra("cluster"):
        from slimgate.pipelines.cluster.connection import connect
        from slimgate.pipelines.cluster.kube import explaining
    with explaining():
        with importing():
            connect(deployment)
        yield deployment
