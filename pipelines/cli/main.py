"""The `slimgate` command. Each subcommand imports its libraries only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from slimgate.core.errors import InputError
from slimgate.pipelines.cli import inspect, run, ui
from slimgate.pipelines.cli.status import BAD_INPUT, FAILED, INTERRUPTED


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="slimgate", description="Compress a trained model to a measured latency target.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=metadata.version("slimgate"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("run", run), ("inspect", inspect), ("ui", ui)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    arguments = parser.parse_args(argv)

    try:
        return int(arguments.execute(arguments))
    except (InputError, FloatingPointError) as error:
        print(f"slimgate: error: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        print("slimgate: interrupted", file=sys.stderr)
        return INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
