"""Find a table's text and label columns, and turn its rows into samples."""

import math
import re
from pathlib import Path
from typing import Any

from slimgate.core.data.column_names import USUAL_LABELS, USUAL_PAIRS, USUAL_TEXTS, find_column, simplify
from slimgate.core.data.dataset import Sample
from slimgate.core.data.tables import read_table
from slimgate.core.errors import InputError
from slimgate.core.progress import log
from slimgate.core.recipe import DataConfig


def table_samples(path: Path, config: DataConfig, classifying: bool) -> list[Sample]:
    table = read_table(path)
    if not table:
        raise InputError(f"{path} holds no rows.")
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    texts, label = _choose_columns(path, columns, config, classifying)
    if classifying and label is None and len(columns) > len(texts):
        log.warning("%s is read without labels. If a column holds them, name it in data.label_column.", path.name)

    samples, empty = [], []
    for place, row in table.items():
        where = f"{path}, {place}"
        content = tuple(cell(row, column, where) for column in texts)
        name = None if label is None else as_label(cell(row, label, where).strip())
        if not "".join(content).strip():
            empty.append(place)
        elif name == "":
            raise InputError(f"{where}: the column {label} is empty.")
        else:
            samples.append(Sample(f"{path.name}, {place}", name, content))
    if empty:
        log.warning("Skipped %d rows of %s that have no text, such as %s.", len(empty), path.name, empty[0])
    return samples


def _choose_columns(
    path: Path, columns: list[str], config: DataConfig, classifying: bool
) -> tuple[list[str], str | None]:
    spelled = {simplify(column): column for column in columns}
    listed = ", ".join(repr(column[:30]) for column in columns)

    def named(key: str) -> str | None:
        name = getattr(config, key)
        if name is not None and simplify(name) not in spelled:
            raise InputError(f"data.{key} is {name}, but the columns of {path} are {listed}.")
        return None if name is None else spelled[simplify(name)]

    text, pair, label = named("text_column"), named("pair_column"), named("label_column")
    label = label or find_column(columns, USUAL_LABELS)
    texts = [text] if text else []
    if not texts:
        candidates = [*(USUAL_PAIRS if classifying and not pair else ()), *((name,) for name in USUAL_TEXTS)]
        usual = next((names for names in candidates if spelled.keys() >= set(names)), ())
        texts = [spelled[name] for name in usual]
    if not texts and label:
        others = [column for column in columns if column not in (label, pair)]
        texts = others if len(others) == 1 else []
    if not texts:
        raise InputError(f"Name the text column of {path} in data.text_column. Its first row names {listed}.")
    return texts + ([pair] if pair else []), label if classifying else None


def cell(row: dict[str, Any], column: str, where: str) -> str:
    value = row.get(column)
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{where}: the column {column} must hold one text or number, not a {type(value).__name__}.")
    text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where}: the column {column} holds half of a Unicode surrogate pair.")
    return text


def as_label(text: str) -> str:
    """pandas and NumPy write whole numbers as 1.0 or 1.0e+00."""
    is_whole = re.fullmatch(r"-?\d{1,15}\.\d+(e[-+]\d\d)?", text, re.IGNORECASE) and float(text).is_integer()
    return str(int(float(text))) if is_whole else text
