"""Make a version the champion, once it has loaded and predicted."""

import argparse

from slimgate.pipelines.cli.options import add_workspace_option, open_tracking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the registered model")
    parser.add_argument(
        "number", nargs="?", metavar="VERSION", type=int, help="default: the one that waits for approval"
    )
    parser.add_argument("--reason", metavar="TEXT", help="for the history")
    parser.add_argument("--force", action="store_true", help="even if it lost, missed a limit or is not comparable")
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    open_tracking(arguments)
    from slimgate.steps.tracking.manual import approve

    print(announce(arguments.name, *approve(arguments.name, arguments.number, arguments.reason, arguments.force)))


def announce(name: str, old: int | None, new: int) -> str:
    ending = " already" if old == new else f", in place of version {old}" if old else ""
    return f"Version {new} is the champion of {name}{ending}."
