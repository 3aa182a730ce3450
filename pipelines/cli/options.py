"""Options that several subcommands share."""

import argparse
from typing import Any

from slimgate.core.errors import InputError

DEFAULT_WORKSPACE = ".slimgate"


def add_workspace_option(parser: argparse.ArgumentParser) -> None:
    meaning = "holds the cache and the runs (default: %(default)s)"
    parser.add_argument("--workspace", metavar="DIR", default=DEFAULT_WORKSPACE, help=meaning)


def add_set_option(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help=meaning)


def read_set_option(arguments: argparse.Namespace) -> dict[str, Any]:
    from slimgate.pipelines.recipes import parse_yaml

    settings = {}
    for assignment in arguments.set:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        settings[key.strip()] = parse_yaml(value, f"--set {key}")
    return settings
