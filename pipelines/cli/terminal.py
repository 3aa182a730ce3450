"""Tables and times, as the commands print them."""

import sys
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime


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
