"""Free the cached results and checkpoints that no recent run has used. Registered versions and runs stay."""

import argparse
from collections import Counter

from slimgate.core.base.errors import Fault, InputError
from slimgate.pipelines.cli.options import add_workspace_option, at_least
from slimgate.pipelines.cli.terminal import print_table
from slimgate.pipelines.libraries import own_the_terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "keep what was used within so many days (default: 14)"
    parser.add_argument("--keep-days", metavar="DAYS", type=at_least(0, float), default=14, help=meaning)
    parser.add_argument("--dry-run", action="store_true", help="say what would be freed, and free nothing")
    add_workspace_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    from slimgate.pipelines.workspace import Workspace

    own_the_terminal(verbose=False)
    workspace = Workspace.at(arguments.workspace)
    if not workspace.exists:
        raise InputError(f"{workspace.root} is no workspace. Give --workspace.")
    workspace.activate()
    workspace.open_zenml()
    from slimgate.pipelines.garbage import find_garbage, free
    from slimgate.pipelines.liveness import living_runs

    counts, sizes = Counter[str](), Counter[str]()
    with workspace.lock():  # New runs wait.
        if not arguments.dry_run and (busy := living_runs(workspace)):
            raise Fault(f"The run {busy[0]} is using this workspace. Try again when it has finished.")
        garbage = find_garbage(workspace, arguments.keep_days)
        for item in garbage:
            counts[item.kind] += 1
            sizes[item.kind] += item.size
        if not arguments.dry_run:
            free(garbage)
    if counts:
        print_table(("", "count", "size"), ((x, counts[x], f"{sizes[x] / 1e6:,.1f} MB") for x in counts), right=(1, 2))
    verb = "Would free" if arguments.dry_run else "Freed"
    print(f"{verb} {sizes.total() / 1e6:,.1f} MB that no run has used for {arguments.keep_days:g} days.")
