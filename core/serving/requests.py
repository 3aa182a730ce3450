"""The forms in which raw inputs arrive, as one list of records."""

import base64
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

Request = dict[str, Any]
MOST_SAMPLES = 10_000  # One request takes so many.
_LISTS = ("words", "messages")  # One sample's value is itself a list.


class BadRequest(ValueError):
    """The message names the cause."""


def as_requests(data: Any, first_field: str) -> list[Request]:
    """Takes columns, records, a data frame, or bare values of the first field. A lone value holds for all samples."""
    _check_count(data, first_field)
    if hasattr(data, "to_dict"):
        data = data.to_dict("list") if hasattr(data, "columns") else data.to_list()
    data = _plain(data)
    if isinstance(data, list) and data and all(isinstance(record, Mapping) for record in data):
        return data
    columns = data if isinstance(data, Mapping) else {first_field: data}
    lists = {name: values for name, values in columns.items() if _holds_samples(name, values)}
    if len(counts := {len(values) for values in lists.values()}) > 1:
        raise BadRequest(f"The lists differ in length: {', '.join(f'{x} has {len(y)}' for x, y in lists.items())}.")
    if counts == {0}:
        raise BadRequest("The request holds no sample.")
    return [{**columns, **{name: values[n] for name, values in lists.items()}} for n in range(max(counts, default=1))]


def _check_count(data: Any, field: str) -> None:
    """Refuses too many samples before anything is copied, so that the refusal is quick."""
    if isinstance(data, Mapping):
        for name, values in data.items():
            if not isinstance(values, Mapping):
                _check_count(values, name)
        return
    is_sequence = isinstance(data, list | tuple) or getattr(data, "ndim", 0) > 0
    if not is_sequence or len(data) <= MOST_SAMPLES:
        return
    is_one_sample = field in _LISTS and not isinstance(next(iter(data)), list | tuple | np.ndarray)
    if not is_one_sample:
        raise BadRequest(f"The request has {len(data):,} samples, and the most is {MOST_SAMPLES:,}. Send it in parts.")


def _plain(value: Any) -> Any:
    """MLflow's server makes arrays of everything."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, float):  # A frame has NaN in its gaps, which turns the whole numbers beside them into floats.
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value


def _holds_samples(name: str, values: Any) -> bool:
    return isinstance(values, list) and (name not in _LISTS or all(isinstance(x, list) for x in values))


def text_of(request: Request, field: str) -> str:
    if not isinstance(value := request.get(field), str):
        raise BadRequest(f"{field} is missing" if value is None else f"{field} must be a text, and is {value!r:.40}")
    if re.search("[\ud800-\udfff]", value):
        raise BadRequest(f"{field} holds half of a Unicode surrogate pair")
    return value


def file_content(request: Request, field: str) -> bytes:
    content = request.get(field)
    try:
        if isinstance(content, str):  # It may be a data URL, or broken into lines.
            content = base64.b64decode("".join(content.rpartition("base64,")[2].split()), validate=True)
    except ValueError:
        raise BadRequest(f"{field} is a text, but not base64. Send the file's content, and not its name") from None
    if not isinstance(content, bytes | bytearray):
        raise BadRequest(f"{field} must be the bytes of a file, or those in base64")
    return bytes(content)
