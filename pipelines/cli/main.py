"""The `slimgate` command. Each subcommand imports its libraries only when it runs."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import NoReturn

from slimgate.core.base.errors import Fault, InputError, Withheld
from slimgate.pipelines.libraries import redacted_terminal
from slimgate.pipelines.status import BAD_INPUT, BUSY, DONE, FAILED, INTERRUPTED, TERMINATED
from slimgate.steps.faults import explain_outage

_COMMANDS = (  # Each is a module of this package, whose `execute` gives the exit status unless that is always DONE.
    *("init", "run", "explore", "sweep", "inspect", "ui", "runs", "compare", "models", "promote", "rollback"),
    *("benchmark", "evaluate", "predict", "serve", "fetch", "gc", "doctor", "register", "schedule", "compile"),
)
_OF_MLFLOW = ("mlflow", "requests", "botocore")  # It lets the errors of its artifact stores through.


class _Terminated(KeyboardInterrupt):
    pass


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slimgate", description="Compress a trained model to a measured latency target.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=metadata.version("slimgate"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = import_module(f"slimgate.pipelines.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute, prints_answers=name == "predict")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    with redacted_terminal(prints_data=arguments.prints_answers or getattr(arguments, "json", False)):
        return _execute(arguments)


def _execute(arguments: argparse.Namespace) -> int:
    usual = signal.signal(signal.SIGTERM, _terminate)
    try:
        return arguments.execute(arguments) or DONE
    except KeyboardInterrupt as stop:
        print("slimgate: interrupted", file=sys.stderr)
        return TERMINATED if isinstance(stop, _Terminated) else INTERRUPTED
    except Withheld as error:
        again = "Nothing is promoted or written. The same command, on a quieter machine, goes on from there."
        print(f"slimgate: {error} {again}", file=sys.stderr)
        return BUSY
    except Exception as error:
        outage = explain_outage(error)
        if not (message := outage or _explain(error)):
            raise
        print(f"slimgate: error: {message}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) and not outage else FAILED
    finally:
        signal.signal(signal.SIGTERM, usual)


def _explain(error: Exception) -> str | None:
    """Gives a message for the user, or None for a bug, which gets its traceback."""
    if isinstance(error, InputError | Fault | FloatingPointError | MemoryError):
        return str(error) or "Out of memory."
    library = type(error).__module__.partition(".")[0]
    return f"MLflow says: {error}" if library in _OF_MLFLOW else None


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


if __name__ == "__main__":
    sys.exit(main())
