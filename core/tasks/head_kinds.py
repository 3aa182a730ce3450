"""What a head was trained for, where its files do not say. PEFT stores no `problem_type`, so the labels must tell."""

import re

from slimgate.core.data.cells import Table, literal, number
from slimgate.core.data.column_names import USUAL_LABELS, USUAL_NUMBERS, USUAL_SCORES, USUAL_SETS, find_columns


def kind_of_labels(table: Table, label_column: str | None, outputs: int, names: list[str] | None) -> str | None:
    """Gives "multi-label" or "regression" if the labels are such and fit a head with these outputs."""
    usual = (*USUAL_LABELS, *USUAL_SETS, *USUAL_SCORES, *USUAL_NUMBERS)
    if columns := find_columns(table.columns, [label_column] if label_column else usual):
        cells = [literal(row.get(columns[0])) for row in table.values()]
        if any(isinstance(cell, list) for cell in cells):
            return _kind_of_lists([cell if isinstance(cell, list) else [] for cell in cells], outputs)
        if kind := _kind_of_cells(["" if cell is None else str(cell).strip() for cell in cells], outputs, names):
            return kind
        if find_columns(columns[:1], [label_column] if label_column else USUAL_LABELS):
            return None  # That column holds one class for each sample.

    # Otherwise each output may have a column of its own.
    columns = find_columns(table.columns, names or ())
    if len(columns) != outputs:
        columns = [name for name in table.columns if _holds_flags(table, name)]
    if len(columns) != outputs or outputs == 1:
        return None
    return _kind_of_lists([[row.get(name) for name in columns] for row in table.values()], outputs)


def _holds_flags(table: Table, column: str) -> bool:
    return all(number(str(row.get(column))) in (0, 1) for row in table.values())


def _kind_of_lists(lists: list[list[object]], outputs: int) -> str | None:
    rows = [[number(str(entry)) for entry in entries] for entries in lists]
    if all(len(row) == outputs and None not in row for row in rows):
        if all(value in (0, 1) for row in rows for value in row):
            # Exactly one flag in each row is how classes are written, too.
            return None if all(row.count(1) == 1 for row in rows) else "multi-label"
        return "regression"
    return None if all(len(entries) == 1 for entries in lists) else "multi-label"


def _kind_of_cells(cells: list[str], outputs: int, names: list[str] | None) -> str | None:
    distinct = set(cells) - {""}
    values = {number(cell) for cell in distinct}
    if outputs == 1:
        return "regression" if len(values) > 2 and None not in values else None
    # A class's name may hold a comma or a space. Several labels in a cell make more combinations than outputs.
    known = set(names or ())
    parts = {part for cell in distinct for part in ([cell] if cell in known else _split(cell))}
    is_combined = len(distinct) > outputs or (parts <= known and not distinct <= known)
    return "multi-label" if is_combined and len(parts) <= outputs else None


def _split(cell: str) -> list[str]:
    """Splits the cell at commas and the like if it has any, and else at spaces."""
    parts = re.split(r"[,;|]", cell) if re.search(r"[,;|]", cell) else cell.split()
    return [part.strip() for part in parts if part.strip()]
