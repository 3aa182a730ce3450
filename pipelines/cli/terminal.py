"""Show slimgate's own messages and tables, and keep those of libraries away."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        indent = "" if getattr(record, "heading", False) else "  "
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(f"{indent}{label}{record.getMessage()}", file=sys.stderr)


def own_the_terminal(verbose: bool) -> None:
    """The libraries read these variables when they are imported, so this comes first."""
    log = logging.getLogger("slimgate")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII locale must not fail a finished run over a ×.
    os.environ["ZENML_ENABLE_RICH_TRACEBACK"] = "false"
    if not verbose:
        warnings.simplefilter("ignore")
        os.environ.update(
            ZENML_LOGGING_VERBOSITY="CRITICAL",
            MLFLOW_LOGGING_LEVEL="ERROR",
            MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
            HF_HUB_VERBOSITY="error",
            TRANSFORMERS_VERBOSITY="error",
        )


def local_time(moment: str | None) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}" if moment else "unknown"


def print_table(header: Sequence[str], rows: Iterable[Iterable[object]], right: Collection[int] = ()) -> None:
    """`right` numbers the columns that are aligned to the right. Cells are text, never markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(x, justify="right" if n in right else "left", overflow="fold") for n, x in enumerate(header))
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    # A log or a pipe has no width, and folded cells would defeat grep.
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000).print(table)
