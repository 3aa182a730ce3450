"""Find a table's text and label columns, and read them."""

import ast
import functools
import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.classes import ModelLabels, fold, name_classes
from slimgate.core.data.column_names import (
    USUAL_LABELS,
    USUAL_NUMBERS,
    USUAL_PAIRS,
    USUAL_SCORES,
    USUAL_SETS,
    USUAL_TEXTS,
    find_columns,
    query_columns,
)
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_lines
from slimgate.core.data.tables import Table, table_rows
from slimgate.core.data.thinning import thinned

_LONGEST_SPARED = 64  # A spared column may still hold flags.
_COUNTED = (".csv", ".parquet", ".xlsx")  # Other files have a row in each line.
_TRUTH = {"true": 1.0, "false": 0.0}
# NumPy puts no commas between items, and `array(..., dtype=...)` around an inner list.
_PRINTED = re.compile(
    r"""array(?=\()|,\s*dtype=[^)]*|(?P<item>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+)(?P<gap>\s+(?=['"\w.+-]))?"""
)


@dataclass
class Columns:
    """What is chosen in the first table holds for the others, as a test file may lack the labels that decided it."""

    config: DataConfig
    labels: ModelLabels
    _label: str | None = None
    _texts: list[str] = field(default_factory=list)
    _most_rows: dict[Path, int] = field(default_factory=dict)

    def shared_out(self, splits: list[list[Path]]) -> list[list[Path]]:
        """The files of a split that has too many rows share them by their sizes."""
        for files in (files for files in splits if files[1:] and self._are_too_many(files)):
            sizes = {path: path.stat().st_size + 1 for path in files}
            for path, size in sizes.items():
                self._most_rows[path] = math.ceil(self.config.max_rows * size / sum(sizes.values()))
        return splits

    def _are_too_many(self, files: list[Path]) -> bool:
        rows = (
            table_rows(x, spare=lambda names: names[1:]) if kind_of(x) in _COUNTED else read_lines(x, quiet=True)
            for x in files
        )
        return any(islice(chain.from_iterable(rows), self.config.max_rows, None))

    def most_rows(self, path: Path) -> int:
        return self._most_rows.get(path, self.config.max_rows)

    def read(self, path: Path, labels: ModelLabels = None, plain_texts: bool = True) -> Table:
        """Of a table of `plain_texts`, it is known beforehand which columns nothing will read."""
        spare = functools.cache(self._spared if plain_texts else lambda _: ())
        rows = table_rows(path, labels, spare)
        if not (first := next(rows, None)):
            raise InputError(f"{path} holds no rows.")
        named = [self.config.label_column] if self.config.label_column else USUAL_LABELS
        label, query = find_columns(first[1], named)[:1], query_columns(first[1])[:1]

        def lighten(entry: tuple[str, dict[str, Any]]) -> int:
            row = entry[1]
            row.update({column: None for column in spare(tuple(row)) if len(str(row[column])) > _LONGEST_SPARED})
            return sum(len(str(value)) for value in row.values())

        class_of = (lambda entry: str(entry[1].get(label[0]))[:_LONGEST_SPARED]) if label and not query else None
        group_of = (lambda entry: str(entry[1].get(query[0])).strip()) if query else None
        return dict(thinned(path, chain([first], rows), self.most_rows(path), lighten, class_of, group_of))

    def _spared(self, columns: tuple[str, ...]) -> list[str]:
        config = self.config
        usual = [*query_columns(columns), *USUAL_TEXTS, *chain(*USUAL_PAIRS)]
        named = find_columns(columns, filter(None, (config.pair_column, config.label_column)))
        others = [column for column in columns if column not in named]
        if not (texts := find_columns(others, [config.text_column] if config.text_column else usual)):
            return []
        judging = (*USUAL_LABELS, *USUAL_SCORES, *USUAL_SETS, *USUAL_NUMBERS, *(self.labels or ()))
        read = find_columns(columns, filter(None, (*judging, *self._texts)))
        return [column for column in others if column not in (*texts, *read)]

    def label(self, path: Path, table: Table, usual: tuple[str, ...] = USUAL_LABELS) -> str | None:
        if self._label:
            return next(iter(find_columns(header(table), [self._label])), None)
        self._label = self.named("label_column", path, header(table))
        if not self._label and len(found := find_columns(header(table), usual)) > 1:
            self._label = self._best_label(path, table, found)
            log.info("Of the columns %s, %s is read as the label.", " and ".join(found), self._label)
        return self._label or next(iter(found), None)

    def score(self, path: Path, columns: list[str], usual: tuple[str, ...]) -> str | None:
        return self.named("label_column", path, columns) or next(iter(find_columns(columns, usual)), None)

    def texts(self, path: Path, columns: list[str], label: str | None, pairs: bool) -> list[str]:
        text, pair = self.named("text_column", path, columns), self.named("pair_column", path, columns)
        others = [column for column in columns if column not in (label, pair)]
        usual = [*(USUAL_PAIRS if pairs and not pair else ()), *((name,) for name in USUAL_TEXTS)]
        for names in [[text]] if text else [*usual, others if label and len(others) == 1 else self._texts]:
            if names and len(found := find_columns(columns, names)) == len(names):
                self._texts = found
                return found + ([pair] if pair else [])
        raise InputError(f"Name the text column of {path} in data.text_column. Its first row names {columns}.")

    def judged(
        self, samples: list[Sample], path: Path, table: Table, label: str | None, unread: Collection[str]
    ) -> list[Sample]:
        """The sample of each row, with its class."""
        values = {f"{path}, {x}": cell(row, label, f"{path}, {x}") if label else "" for x, row in table.items()}
        written = {f"{where}: the column {label}": value.strip() for where, value in values.items()}
        if not any(names := name_classes(written, self.labels)) and unread:
            log.warning("%s has no labels. If one of %s holds them, name it in data.label_column.", path.name, unread)
        return [sample._replace(label=name) for sample, name in zip(samples, names, strict=True)]

    def named(self, key: str, path: Path, columns: list[str]) -> str | None:
        if (name := getattr(self.config, key)) and not find_columns(columns, [name]):
            raise InputError(f"data.{key} is {name}, but the columns of {path} are {columns}.")
        return find_columns(columns, [name])[0] if name else None

    def _best_label(self, path: Path, table: Table, found: list[str]) -> str:
        """The column of the model's names or else of its numbers. One called label yields only if it fits neither."""
        values = {x: {re.sub(r"[.,]0+$", "", fold(str(row.get(x)))) for row in table.values()} for x in found}
        known = set(map(fold, self.labels or ()))
        outputs = {"-1", *map(str, range(len(known) or len(table)))} if self.labels is not None else set()
        named = [column for column in found if 2 * len(values[column] & known) > len(values[column])]
        numbered = [column for column in found if values[column] <= outputs]
        plain = find_columns(found, ("cls", "label", "labels"))[:1]
        if len(best := [x for x in plain if x in named + numbered] or named or numbered or plain) != 1:
            raise InputError(f"{path} may have its labels in {' or '.join(found)}. Name one in data.label_column.")
        return best[0]


def header(table: Table) -> list[str]:
    return list(dict.fromkeys(column for row in table.values() for column in row))


def cell(row: dict[str, Any], column: str, where: str) -> str:
    value = row.get(column)
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{where}: the column {column} must hold one text or number, not a {type(value).__name__}.")
    text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where}: the column {column} holds half of a Unicode surrogate pair.")
    return text


def listed(row: dict[str, Any], column: str, where: str) -> list[str] | None:
    """The entries of a cell that holds a list."""
    if isinstance(value := literal(row.get(column)), list) and ... in value:
        raise InputError(f"{where}: the list in {column} was shortened when it was saved. Save it as JSONL.")
    return [cell({column: entry}, column, where) for entry in value] if isinstance(value, list) else None


def literal(value: Any) -> Any:
    """In a CSV file, a list or a dict stands as Python, JSON or NumPy prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_PRINTED.sub(_as_python, value.strip()))
    return value


def _as_python(found: re.Match[str]) -> str:
    return found["item"] + "," * bool(found["gap"]) if found["item"] else ""


def number(written: str) -> float | None:
    try:
        value = _TRUTH[written.lower()] if written.lower() in _TRUTH else float(written.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
