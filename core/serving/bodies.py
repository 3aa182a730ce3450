"""The body of a POST to /invocations, in the forms that MLflow's clients send."""

import csv
import io
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from slimgate.core.serving.requests import BadRequest, Request

JSON, CSV = "application/json", "text/csv"
# Where all fields are text, these are spelled in JSON.
IN_JSON = ("max_new_tokens", "messages", "threshold", "timestamps", "words")
_KEYS = ("inputs", "instances", "dataframe_records", "dataframe_split")
_LARGEST_CELL = 2**31 - 1  # A cell may hold an image in base64.


class Body(NamedTuple):
    data: Any
    shared: Request | None = None  # The request's `params`.


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def read_json(content: bytes | str) -> Any:
    try:
        return json.loads(content)
    except (RecursionError, ValueError) as error:
        raise BadRequest(f"The request is no JSON: {error}.") from error


def is_wrapped(document: Any) -> bool:
    return isinstance(document, dict) and sum(key in document for key in _KEYS) == 1


def unwrap(document: Any) -> Body:
    """Texts stay texts, whatever types the model's tensors have."""
    if not is_wrapped(document):
        raise BadRequest(f"The request must be an object with one of {', '.join(_KEYS)}.")
    (key,) = (key for key in _KEYS if key in document)
    data, shared = document[key], document.get("params")
    if not isinstance(shared, dict | None):
        raise BadRequest("params must be an object.")
    return Body(_records_of(data) if key == "dataframe_split" else data, shared)


def _records_of(table: Any) -> Any:
    try:
        if "columns" not in table:
            return table["data"]
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    except (KeyError, TypeError, ValueError) as error:
        raise BadRequest("dataframe_split must have columns, and data whose rows are as long.") from error


def read_csv(content: bytes | str, first_field: str) -> Body:
    """Each cell is a text, so 007 and null stay as they are. An empty one is a gap, except in the first field."""
    csv.field_size_limit(_LARGEST_CELL)
    try:
        text = content.decode("utf-8-sig") if isinstance(content, bytes) else content
        header, *rows = (row for row in csv.reader(io.StringIO(text, newline=""), strict=True) if row)
    except (csv.Error, ValueError) as error:
        raise BadRequest(f"The request is no CSV in UTF-8 with a header: {error}.") from error
    records = []
    for number, row in enumerate(rows, start=1):
        if len(row) != len(header):
            raise BadRequest(f"Sample {number} has {len(row)} cells, and the header {len(header)}. Quote its commas.")
        # pandas writes its index as a column with no name.
        cells = {name: cell for name, cell in zip(header, row, strict=True) if name and (cell or name == first_field)}
        records.append({name: read_json(cell) if name in IN_JSON else cell for name, cell in cells.items()})
    return Body(records)


def are_tensors(data: Any, input_names: Collection[str]) -> bool:
    """Whether this is meant for the model's file as it is, and is no raw image or text."""
    if hasattr(data, "to_list"):  # A column of a frame.
        return are_tensors(data.to_list(), input_names)
    if hasattr(data, "keys"):
        # An embedder's tensors may have a `prompt`, but never that alone. A frame may number its columns.
        names = list(data.keys())
        return any(not isinstance(name, str) or (name in input_names and name != "prompt") for name in names)
    if isinstance(data, list | tuple) and data:
        return are_tensors(data[0], input_names)
    return data.dtype.kind in "biuf" if isinstance(data, np.ndarray) else isinstance(data, int | float)


def as_tensors(data: Any, types: Mapping[str, np.dtype]) -> dict[str, np.ndarray]:
    """Takes nested lists by name, one record for each sample, or bare lists for a model with one input."""
    if isinstance(data, list) and data and all(isinstance(record, Mapping) for record in data):
        data = {name: [record.get(name) for record in data] for name in data[0]}
    named = data if isinstance(data, Mapping) else {next(iter(types)): data}
    if named.keys() != types.keys():
        raise BadRequest(f"This model takes the tensors {', '.join(types)}, and was sent {', '.join(map(str, named))}.")
    return {name: _as_tensor(name, named[name], kind) for name, kind in types.items()}


def _as_tensor(name: str, lists: Any, kind: np.dtype) -> np.ndarray:
    try:
        given = np.array(lists)  # With no type named, a null or a text shows, which a cast would make a number of.
    except ValueError as error:
        raise BadRequest(f"{name} must be evenly nested lists.") from error
    if given.dtype.kind not in "biuf" or (kind.kind != "f" and (given.astype(kind) != given).any()):
        raise BadRequest(f"{name} must hold only numbers of the type {kind}.")
    return given.astype(kind)
