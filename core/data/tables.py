"""Read the rows of CSV, TSV, Excel, JSON and Parquet files, one at a time."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.classes import ModelLabels, goes_by_number
from slimgate.core.data.lines import kind_of, read_lines
from slimgate.core.data.sheets import Rows, csv_rows, excel_rows, tsv_rows

Table = dict[str, dict[str, Any]]  # Each row's values by column, under its place in the file.
Spare = Callable[[tuple[str, ...]], Collection[str]]  # Of these columns, those whose long values nothing reads.

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
RARER_SUFFIXES = (".xlsx", ".json", ".csv.gz", ".tsv.gz", ".json.gz", ".jsonl.gz", ".ndjson.gz")
_LARGEST_JSON = 2**25  # In characters. It has to be parsed whole.
_SHEETS = {".csv": csv_rows, ".tsv": tsv_rows, ".xlsx": excel_rows}


def read_table(path: Path) -> Table:
    return dict(table_rows(path))


def table_rows(path: Path, labels: ModelLabels = None, spare: Spare = lambda _: ()) -> Rows:
    if (kind := kind_of(path)) == ".parquet":
        return ((f"row {number}", row) for number, row in enumerate(parquet_rows(path, labels, spare), start=1))
    if kind in _SHEETS:
        return _SHEETS[kind](path)
    if kind == ".json" and not is_json_lines(path):
        return ((f"row {number}", row) for number, row in enumerate(_json_rows(path), start=1))
    lines = enumerate(read_lines(path), start=1)
    return ((f"line {number}", _json_object(line, path, number)) for number, line in lines if line.strip())


def _json_object(line: str, path: Path, number: int) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    raise InputError(f"{path}, line {number}: this is not one JSON object.")


def is_json_lines(path: Path) -> bool:
    """The datasets library writes those under the suffix .json."""
    opening = [line.strip() for line in islice(filter(str.strip, read_lines(path, quiet=True)), 2)]
    return len(opening) == 2 and opening[0].startswith("{") and opening[0].endswith("}")


def _json_rows(path: Path) -> list[dict[str, Any]]:
    """A list of rows, alone or under a key, or one of the layouts of pandas."""
    lines, size = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) >= _LARGEST_JSON:
            raise InputError(f"{path} is one JSON value of over {_LARGEST_JSON >> 20} MB. Save it as JSON Lines.")
    try:
        content = json.loads("".join(lines))
        if isinstance(content, dict) and "columns" in content and "data" in content:
            content = [dict(zip(content["columns"], values, strict=True)) for values in content["data"]]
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


def parquet_rows(path: Path, labels: ModelLabels = None, spare: Spare = lambda _: ()) -> Iterator[dict[str, Any]]:
    """Hugging Face stores a class as a number, with the names in the schema, and -1 for none."""
    import pyarrow.parquet  # Only Parquet files should wait for this import.

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        schema = file.schema_arrow
        unread = {x for x in spare(tuple(schema.names)) if not pyarrow.types.is_primitive(schema.field(x).type)}
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = {column: x for column, x in (info.get("features") or {}).items() if isinstance(x, dict)}
        names = {column: x["names"] for column, x in features.items() if "names" in x}
        in_lists = {column: x["feature"]["names"] for column, x in features.items() if "names" in x.get("feature", ())}
        for column in [column for column in names if goes_by_number(names[column], labels)]:
            log.warning("In %s, %s are taken for the model's outputs in that order.", path.name, names[column][:5])
            names[column] = range(len(names[column]))
        blank, read = dict.fromkeys(schema.names), [x for x in schema.names if x not in unread] if unread else None
        for row in (blank | row for batch in file.iter_batches(64, columns=read) for row in batch.to_pylist()):
            row |= {x: [in_lists[x][n] for n in row[x]] for x in in_lists if row.get(x) and min(row[x]) >= 0}
            yield row | {x: None if row[x] in (None, -1) else names[x][row[x]] for x in names if x in row}
    except (IndexError, KeyError, OSError, TypeError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
