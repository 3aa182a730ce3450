"""Read the rows of CSV, TSV, Excel, JSON and Parquet files, one at a time."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.classes import ModelLabels, goes_by_number
from slimgate.core.data.column_names import KNOWN_COLUMNS, simplify
from slimgate.core.data.lines import LONGEST_LINE, kind_of, read_lines
from slimgate.core.data.sheets import Cells, csv_cells, excel_cells

Rows = Iterator[tuple[str, dict[str, Any]]]  # Each one's place in the file, such as "line 3", and its values by column.

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
RARER_SUFFIXES = (".xlsx", ".json", ".csv.gz", ".tsv.gz", ".json.gz", ".jsonl.gz", ".ndjson.gz")
_SHEETS = {".csv": csv_cells, ".tsv": csv_cells, ".txt": csv_cells, ".xlsx": excel_cells}


def table_rows(path: Path, known: Collection[str] = KNOWN_COLUMNS, labels: ModelLabels = None) -> Rows:
    """`known` are the names by which a header is told from a title."""
    if (kind := kind_of(path)) in _SHEETS:
        return _under_header(path, _SHEETS[kind](path, known))
    if kind == ".parquet" or is_one_json_value(path):
        rows = parquet_rows(path, labels) if kind == ".parquet" else json_rows(path, LONGEST_LINE)
        return ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    lines = enumerate(read_lines(path), start=1)
    return ((f"line {number}", _json_object(line, path, number)) for number, line in lines if line.strip())


def _under_header(path: Path, rows: Cells) -> Rows:
    """A row may end early, or with empty cells."""
    place, header = next(rows, ("", []))
    if repeated := [name for name, count in Counter(map(simplify, header)).items() if name and count > 1]:
        raise InputError(f"{path}, {place}: the column {repeated[0]} is named twice.")
    for place, cells in rows:
        if extra := [cell for cell in cells[len(header) :] if cell.strip()]:
            raise InputError(f"{path}, {place}: {len(header + extra)} values stand under {len(header)} column names.")
        # Files that were joined repeat their header.
        is_header_again = len(header) > 1 and cells[: len(header)] == header
        if any(map(str.strip, cells)) and not is_header_again:
            yield place, dict(zip_longest(header, cells[: len(header)], fillvalue=""))


def _json_object(line: str, path: Path, number: int) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    raise InputError(f"{path}, line {number}: this is not one JSON object.")


def is_one_json_value(path: Path) -> bool:
    """The datasets library writes JSON Lines under the suffix .json too."""
    opening = (line.strip() for line in filter(str.strip, read_lines(path)))
    return kind_of(path) == ".json" and [line[0] + line[-1] for line in islice(opening, 2)][:-1] != ["{}"]


def json_rows(path: Path, largest: float) -> list[dict[str, Any]]:
    """A list of rows, alone or under a key, or one of the layouts of pandas."""
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) >= largest:
            raise InputError(f"{path} is one JSON value of over {largest / 2**20:.0f} MB. Save it as JSON Lines.")
    try:
        content = json.loads("".join(lines))
        if isinstance(content, dict) and "columns" in content and "data" in content:
            content = [dict(zip(content["columns"], values, strict=True)) for values in content["data"]]
        elif isinstance(content, dict) and "paragraphs" in content:  # One article of SQuAD.
            content = [content]
        elif isinstance(content, dict):
            content = _rows_of(content)
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a table: {error}.") from error
    if not (isinstance(content, list) and all(isinstance(row, dict) for row in content)):
        raise InputError(f"{path} must hold a list of objects, one for each row.")
    return content


def _rows_of(content: dict[str, Any]) -> list[Any]:
    if len(lists := [x for x in content.values() if isinstance(x, list) and x and isinstance(x[0], dict)]) == 1:
        return lists[0]
    if lists:
        raise ValueError(f"it holds several lists of rows, among {list(content)[:5]}; save one in each file")
    if not all(isinstance(inner, list | dict) for inner in content.values()):
        return [content]
    if all(key.isdecimal() and isinstance(inner, dict) for key, inner in content.items()):
        return list(content.values())
    columns = {name: x if isinstance(x, dict) else dict(enumerate(x)) for name, x in content.items()}
    places = dict.fromkeys(place for values in columns.values() for place in values)
    return [{name: values.get(place) for name, values in columns.items()} for place in places]


def parquet_rows(path: Path, labels: ModelLabels = None) -> Iterator[dict[str, Any]]:
    """Hugging Face stores a class as a number, with the names in the schema, and -1 for none."""
    import pyarrow.parquet  # Only Parquet files should wait for this import.

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        info = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = {column: x for column, x in (info.get("features") or {}).items() if isinstance(x, dict)}
        names = {column: x["names"] for column, x in features.items() if "names" in x}
        in_lists = {column: x["feature"]["names"] for column, x in features.items() if "names" in x.get("feature", ())}
        for column in [column for column in names if goes_by_number(names[column], labels)]:
            log.warning("In %s, %s are taken for the model's outputs in that order.", path.name, names[column][:5])
            names[column] = range(len(names[column]))
        for row in (row for batch in file.iter_batches(64) for row in batch.to_pylist()):
            row |= {x: [in_lists[x][n] for n in row[x]] for x in in_lists if row.get(x) and min(row[x]) >= 0}
            yield row | {x: None if row[x] in (None, -1) else names[x][row[x]] for x in names if x in row}
    except (IndexError, KeyError, OSError, TypeError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
