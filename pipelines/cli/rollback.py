"""Put the previous champion back into service."""

import argparse

from slimgate.pipelines.cli.options import add_workspace_option, open_tracking
from slimgate.pipelines.cli.promote import announce


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the registered model")
    parser.add_argument("--reason", metavar="TEXT", help="for the history")
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    open_tracking(arguments)
    from slimgate.steps.tracking.manual import roll_back

    print(announce(arguments.name, *roll_back(arguments.name, arguments.reason)))
