"""Read the rows of CSV, TSV, JSON Lines and Parquet files."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from bs4 import UnicodeDammit

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.classes import ModelLabels, goes_by_number
from slimgate.core.data.column_names import KNOWN_COLUMNS, simplify

Table = dict[str, dict[str, Any]]  # Each row's values by column, under its place in the file, such as "line 3".

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_TITLE_LINES = 10
_ENCODINGS = ("utf-8", "windows-1252", "utf-16le", "utf-16be")


def read_table(path: Path, labels: ModelLabels = None) -> Table:
    if (suffix := path.suffix.lower()) == ".parquet":
        return {f"row {number}": row for number, row in enumerate(parquet_rows(path, labels), start=1)}
    text = read_text(path)
    if suffix == ".csv":
        return _parse(path, text, _delimiter(text), csv.QUOTE_MINIMAL)
    if suffix == ".tsv":
        # In most TSV files quotes are plain characters, and two stray ones must not swallow the rows between them.
        readings = []
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            with suppress(InputError):
                readings.append(_parse(path, text, "\t", quoting))
        return max(readings, key=len) if readings else _parse(path, text, "\t", csv.QUOTE_NONE)
    lines = enumerate(text.split("\n"), start=1)
    return {f"line {number}": _json_object(line, f"{path}, line {number}") for number, line in lines if line.strip()}


def read_text(path: Path) -> str:
    try:
        decoded = UnicodeDammit(path.read_bytes(), user_encodings=_ENCODINGS[:2])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding
    if text and ("\0" in text or encoding not in _ENCODINGS or decoded.contains_replacement_characters):
        fault = "holds NUL bytes, as UTF-16 without its mark does" if "\0" in text else "is damaged or not UTF-8"
        raise InputError(f"{path} {fault}. Save it as UTF-8 text.")
    if encoding == "windows-1252":
        line = next((line for line in text.splitlines() if not line.isascii()), "")
        log.warning("%s is not sound UTF-8, and is read as Windows-1252, which gives: %.60s", path.name, line)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _delimiter(text: str) -> str:
    """That of the header, with its words blanked: texts and names are full of punctuation that misleads a sniffer."""
    from clevercsv import Detector  # Only CSV files should wait for this import.

    lines = text.lstrip().split("\n", _TITLE_LINES)[:_TITLE_LINES]
    header = next((line for line in lines if _is_header(re.split('[,;\t"]', line))), lines[0])
    dialect = Detector().detect(re.sub('("[^"]*"|[^,;\t])+', "a", header), [",", ";", "\t"], method="consistency")
    return (dialect and dialect.delimiter) or ","


def _parse(path: Path, text: str, delimiter: str, quoting: Literal[0, 3]) -> Table:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**24)))
    try:
        rows = [(f"line {reader.line_num}", cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    start = next((n for n, (_, cells) in enumerate(rows[:_TITLE_LINES]) if _is_header(cells)), 0)
    # Only a title has one cell, and only a known name tells a header from a text with a comma in it.
    if start and all(sum(map(bool, map(str.strip, cells))) == 1 for _, cells in rows[:start]):
        log.info("The header of %s is in %s, and what stands above is taken for a title.", path.name, rows[start][0])
        rows = rows[start:]
    (place, header), *rows = rows or [("", [])]
    if repeated := [name for name, count in Counter(map(simplify, header)).items() if name and count > 1]:
        raise InputError(f"{path}, {place}: the column {repeated[0]} is named twice.")
    for place, cells in rows:
        if len(cells) != len(header):
            raise InputError(f"{path}, {place}: {len(cells)} values stand under {len(header)} column names.")
    return {place: dict(zip(header, cells, strict=True)) for place, cells in rows}


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and not KNOWN_COLUMNS.isdisjoint(map(simplify, cells))


def _json_object(line: str, where: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    raise InputError(f"{where}: this is not one JSON object.")


def parquet_rows(path: Path, labels: ModelLabels = None) -> Iterator[dict[str, Any]]:
    """Hugging Face stores a class as a number, with the names in the schema, and -1 for none."""
    import pyarrow.parquet  # Only Parquet files should wait for this import.

    try:
        file = pyarrow.parquet.ParquetFile(path)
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
    except (IndexError, OSError, TypeError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
