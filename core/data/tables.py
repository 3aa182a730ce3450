"""Read the rows of CSV, TSV, JSON Lines and Parquet files."""

import csv
import io
import json
from pathlib import Path
from typing import Any, Literal

from slimgate.core.errors import InputError

# Each row's values by column, under its place in the file, such as "line 3".
Table = dict[str, dict[str, Any]]

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_LONGEST_CELL = 2**27


def read_table(path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    return _read_delimited(path, text) if suffix in (".csv", ".tsv") else _read_json_lines(path, text)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file in that encoding.") from error


def _read_delimited(path: Path, text: str) -> Table:
    if path.suffix.lower() == ".csv":
        return _parse(path, text, max(",;\t", key=text.lstrip().partition("\n")[0].count), csv.QUOTE_MINIMAL)
    # In most TSV files quotes are plain characters, but spreadsheets and pandas quote as in CSV.
    readings, failure = [], None
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        try:
            readings.append(_parse(path, text, "\t", quoting))
        except InputError as error:
            failure = error
    if failure and not readings:
        raise failure
    return max(readings, key=len)  # Taken for quoting, two stray quotes would swallow the rows between them.


def _parse(path: Path, text: str, delimiter: str, quoting: Literal[0, 3]) -> Table:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)
    limit, header, table = csv.field_size_limit(_LONGEST_CELL), None, {}
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                continue
            if header is None:
                header = cells
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise csv.Error(f"the column {repeated[0]} is named twice")
            elif len(cells) == len(header):
                table[f"line {reader.line_num}"] = dict(zip(header, cells, strict=True))
            else:
                raise csv.Error(f"{len(cells)} values stand under {len(header)} column names")
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    finally:
        csv.field_size_limit(limit)
    return table


def _read_json_lines(path: Path, text: str) -> Table:
    table = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise InputError(f"{path}, line {number}: this is not one JSON object.")
            table[f"line {number}"] = row
    return table


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet  # Only Parquet files should wait for this import.

    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    return {f"row {number}": row for number, row in enumerate(rows, start=1)}
