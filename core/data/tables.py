"""Read the rows of CSV, TSV, JSON Lines and Parquet files."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from slimgate.core.data.column_names import KNOWN_COLUMNS, simplify
from slimgate.core.errors import InputError
from slimgate.core.progress import log

# Each row's values by column, under its place in the file, such as "line 3".
Table = dict[str, dict[str, Any]]

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
LONGEST_LINE = 2**24  # Characters, in a table. Running text may have no line ends at all.
_TITLE_LINES = 10
_NOT_1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")


def read_table(path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > LONGEST_LINE:
            raise InputError(f"{path}, line {number}: this is longer than {LONGEST_LINE:,} characters.")
    return _read_delimited(path, text) if suffix in (".csv", ".tsv") else _read_json_lines(path, text)


def read_text(path: Path) -> str:
    """UTF-8 or, as Windows saves them, UTF-16 with its mark or Windows-1252."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        # If most of its accents are sound UTF-8, the file is damaged, and not in another encoding.
        accents = re.findall(r"[^\0-\x7f]", content.decode("utf-8", "replace"))
        if encoding == "utf-16" or 2 * accents.count("\ufffd") <= len(accents) or _NOT_1252.search(content):
            raise InputError(
                f"{path}, line {line}: this is neither UTF-8 nor Windows-1252. Save it as UTF-8."
            ) from error
        text = content.decode("cp1252")
        log.warning(
            "%s is read as Windows-1252, which makes line %d: %.60s", path.name, line, text.split("\n")[line - 1]
        )
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: this is not text, or is UTF-16 without its mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_delimited(path: Path, text: str) -> Table:
    if path.suffix.lower() == ".csv":
        lines = text.lstrip().split("\n", _TITLE_LINES)[:_TITLE_LINES]
        header = next((line for line in lines if _has_known_column(re.split('[,;\t"]', line))), lines[0])
        return _parse(path, text, max(",;\t", key=header.count), csv.QUOTE_MINIMAL)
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
    limit, rows = csv.field_size_limit(LONGEST_LINE), {}
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[reader.line_num] = cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    finally:
        csv.field_size_limit(limit)
    return _under_header(path, rows) if rows else {}


def _under_header(path: Path, rows: dict[int, list[str]]) -> Table:
    lines = list(rows)
    start = next((n for n, line in enumerate(lines[:_TITLE_LINES]) if _has_known_column(rows[line])), 0)
    # Only a title has one cell, and only a known name tells a header from a text with a comma in it.
    if any(sum(map(bool, map(str.strip, rows[line]))) > 1 for line in lines[:start]):
        start = 0
    if start:
        log.info("The header of %s is in line %d, and what stands above is taken for a title.", path.name, lines[start])
    header = rows[lines[start]]
    if repeated := [name for name, count in Counter(map(simplify, header)).items() if name and count > 1]:
        raise InputError(f"{path}, line {lines[start]}: the column {repeated[0]} is named twice.")
    table = {}
    for line in lines[start + 1 :]:
        if len(rows[line]) != len(header):
            raise InputError(f"{path}, line {line}: {len(rows[line])} values stand under {len(header)} column names.")
        table[f"line {line}"] = dict(zip(header, rows[line], strict=True))
    return table


def _has_known_column(cells: list[str]) -> bool:
    return len(cells) > 1 and not KNOWN_COLUMNS.isdisjoint(map(simplify, cells))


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
