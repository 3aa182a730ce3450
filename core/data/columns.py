"""Give each column of a table its role, and leave none unused that may be the truth or a second text."""

import functools
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data import column_names as usual
from slimgate.core.data.cells import Table, literal, number
from slimgate.core.data.classes import ModelLabels, fold, name_classes
from slimgate.core.data.column_names import find_columns, is_metadata, names_truth, query_columns, simplify
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_lines
from slimgate.core.data.split_names import SPLIT_NAMES, split_of
from slimgate.core.data.tables import Rows, table_rows
from slimgate.core.data.thinning import thinned

Fits = Callable[[set[str]], bool]  # Whether a column with these values could be a task's truth.

_LONGEST_UNREAD = 64  # So much of an unread value is kept, to tell what its column may be.
_JUDGING = (*usual.USUAL_LABELS, *usual.USUAL_SCORES, *usual.USUAL_SETS, *usual.USUAL_NUMBERS)
_SENTENCE = re.compile(r"[^\W\d]\S* \S+ \S*[^\W\d]|[\u3040-\u9fff]{6}")
_FEW_CLASSES, _BEST_GRADE = 20, 4


@dataclass
class Columns:
    """What is chosen in the first table holds for the others, as a test file may lack the labels that decided it."""

    scores: ClassVar[tuple[str, ...]] = (*usual.USUAL_SCORES, "label", "labels")

    config: DataConfig
    labels: ModelLabels
    roles: dict[str, str] = field(default_factory=dict)  # Of every column that was met.
    files: list[list[str]] = field(default_factory=list)  # Of each split.
    marked: dict[str, str] = field(default_factory=dict)  # By a sample's name, the split that its row names.
    ignored: set[str] = field(default_factory=set)  # The entries of `data.ignore` that were met.
    _label: str | None = None
    _texts: list[str] = field(default_factory=list)
    _most_rows: dict[Path, int] = field(default_factory=dict)

    @property
    def known(self) -> list[str]:
        """The names that tell a header."""
        named = (self.config.text_column, self.config.pair_column, self.config.label_column)
        return [*usual.KNOWN_COLUMNS, *filter(None, named)]

    def ignores(self, name: str) -> bool:
        """Of a column, or of a path inside the data."""
        entries = {x for x in self.config.ignore if f"{simplify(name)}/".startswith(simplify(x).rstrip("/") + "/")}
        self.ignored |= entries
        return bool(entries)

    def share_rows(self, files: list[Path]) -> None:
        """The files of a split that has too many rows share them by their sizes."""
        counted = (".csv", ".parquet", ".xlsx")  # Other files have a row in each line.
        rows = (table_rows(path, self.known) if kind_of(path) in counted else read_lines(path) for path in files)
        if files[1:] and any(islice(chain.from_iterable(rows), self.config.max_rows, None)):
            sizes = {path: path.stat().st_size + 1 for path in files}
            for path, size in sizes.items():
                self._most_rows[path] = math.ceil(self.config.max_rows * size / sum(sizes.values()))

    def most_rows(self, path: Path) -> int:
        return self._most_rows.get(path, self.config.max_rows)

    def read(self, path: Path, labels: ModelLabels = None, plain_texts: bool = True) -> Table:
        """Of a table of `plain_texts`, it is known beforehand which columns nothing will read."""
        unread = functools.cache(self._unread if plain_texts else lambda _: ())
        rows = self.without_ignored(table_rows(path, self.known, labels))
        if not (first := next(rows, None)):
            raise InputError(f"{path} holds no rows.")
        named = [self.config.label_column] if self.config.label_column else usual.USUAL_LABELS
        label, query = find_columns(first[1], named)[:1], query_columns(first[1])[:1]

        def lighten(entry: tuple[str, dict[str, Any]]) -> int:
            row = entry[1]
            long = {column: text for column in unread(tuple(row)) if len(text := str(row[column])) > _LONGEST_UNREAD}
            row.update({column: text[:_LONGEST_UNREAD] for column, text in long.items()})
            return sum(len(str(None if column in long else value)) for column, value in row.items())

        class_of = (lambda entry: str(entry[1].get(label[0]))[:_LONGEST_UNREAD]) if label and not query else None
        group_of = (lambda entry: str(entry[1].get(query[0])).strip()) if query else None
        return Table(path, thinned(path, chain([first], rows), self.most_rows(path), lighten, class_of, group_of))

    def without_ignored(self, rows: Rows) -> Rows:
        ignores = functools.cache(self.ignores)
        return ((place, {name: value for name, value in row.items() if not ignores(name)}) for place, row in rows)

    def _unread(self, columns: tuple[str, ...]) -> list[str]:
        config = self.config
        named = find_columns(columns, (config.pair_column, config.label_column))
        others = [column for column in columns if column not in named]
        names = [config.text_column] if config.text_column else [*query_columns(columns), *usual.TEXT_COLUMNS]
        texts = find_columns(others, names)
        read = find_columns(columns, (*_JUDGING, *(self.labels or ()), *self._texts, "messages"))
        return [column for column in others if texts and column not in (*texts, *read)]

    def named(self, key: str, table: Table) -> str | None:
        if (name := getattr(self.config, key)) and not find_columns(table.columns, [name]):
            raise InputError(f"data.{key} is {name}, but the columns of {table.path} are {table.columns}.")
        return find_columns(table.columns, [name])[0] if name else None

    def choose(self, key: str, table: Table, names: Collection[str]) -> str | None:
        """The column that the recipe names under `key`, or else the first of the usual names."""
        return self.named(key, table) or next(iter(find_columns(table.columns, names)), None)

    def texts(self, table: Table, label: str | None, pairs: bool) -> list[str]:
        text, pair = self.named("text_column", table), self.named("pair_column", table)
        others = [column for column in table.columns if column not in (label, pair)]
        choices = [*(usual.USUAL_PAIRS if pairs and not pair else ()), *((name,) for name in usual.USUAL_TEXTS)]
        for names in [[text]] if text else [*choices, others if label and len(others) == 1 else self._texts]:
            if names and len(found := find_columns(table.columns, names)) == len(names):
                self._texts = found
                return found + ([pair] if pair else [])
        raise InputError(
            f"Name the text column of {table.path} in data.text_column. Its first row names {table.columns}."
        )

    def label(self, table: Table, names: tuple[str, ...] = usual.USUAL_LABELS) -> str | None:
        """Of several columns of classes, the one with the model's names or else with its numbers."""
        self._label = self._label or self.named("label_column", table)
        if len(found := find_columns(table.columns, [self._label] if self._label else names)) < 2:
            return next(iter(found), None)
        values = {x: {re.sub(r"[.,]0+$", "", fold(str(row.get(x)))) for row in table.values()} for x in found}
        known = set(map(fold, self.labels or ()))
        outputs = {"-1", *map(str, range(len(known) or len(table)))} if self.labels is not None else set()
        named = [column for column in found if 2 * len(values[column] & known) > len(values[column])]
        numbered = [column for column in found if values[column] <= outputs]
        plain = find_columns(found, ("cls", "label", "labels"))[:1]  # It yields only if it fits neither.
        self._label = _only(table, [x for x in plain if x in named + numbered] or named or numbered or plain or found)
        return self._label

    def score(self, table: Table) -> str | None:
        """Of several columns of numbers, one may be another model's output, so none is preferred."""
        found = find_columns(table.columns, self.scores)
        numeric = [column for column in found if are_numbers(table.distinct(column))]
        return self.named("label_column", table) or _only(table, numeric or found[:1])

    def judged(self, samples: list[Sample], table: Table, label: str | None, inputs: list[str]) -> list[Sample]:
        """The sample of each row, with its class."""

        def fits(values: set[str]) -> bool:
            are_classes = len(values) <= max(_FEW_CLASSES, len(table) // 2) and not _are_sentences(values)
            return are_classes or (not self.labels and are_numbers(values))  # A lone output may give a score.

        self.settle(table, inputs, [label], fits)
        if not label:
            return samples
        written = {f"{table.path}, {place}: the column {label}": table.text(place, label).strip() for place in table}
        names = name_classes(written, self.labels)
        return [sample._replace(label=name) for sample, name in zip(samples, names, strict=True)]

    def settle(self, table: Table, inputs: list[str], truths: Collection[str | None], fits: Fits | None) -> None:
        """Note the roles, and stop at any other column that may have one. Without `fits`, no truth is needed."""
        truths = [column for column in truths if column]
        roles = dict(zip(inputs, ("input", "second input"), strict=False)) | dict.fromkeys(truths, "truth")
        is_lone_text = len(inputs) == 1 and inputs == self._texts and not self.config.text_column
        for column in table.columns:
            if column not in roles and self._marks_splits(table, column):
                roles[column] = "split"
        outputs = {fold(label) for label in self.labels or () if not label.isdecimal()}
        for column in [column for column in table.columns if column not in roles and column not in self.roles]:
            values = table.distinct(column)
            if is_metadata(column) and not all(fold(value) in outputs for value in values or [""]):
                continue
            if is_lone_text and _may_be_text(column, values, inputs[0]):
                raise InputError(
                    f"In {table.path}, the text may be {inputs[0]} alone, or a pair of it and {column}. "
                    f"Name {column} in data.pair_column, or list it in data.ignore."
                )
            if (
                fits
                and not self.config.label_column
                and (len(values) > 1 or names_truth(column))
                and values
                and fits(values)
            ):
                if not truths:
                    raise InputError(
                        f"{table.path} may have its truth in {column}, or have none. "
                        f"Name {column} in data.label_column, or list it in data.ignore."
                    )
                # A plain score may be a retriever's, and any column of grades beside it the judgements.
                are_grades = usual.names_class(column) or {*map(number, values)} <= {*range(_BEST_GRADE + 1)}
                if names_truth(column) or (simplify(truths[0]) == "score" and are_grades):
                    _only(table, [truths[0], column])
        self.roles = dict.fromkeys(table.columns, "not used") | self.roles | roles

    def _marks_splits(self, table: Table, column: str) -> bool:
        values = {value.lower() for value in table.distinct(column)}
        if split_of(column) and len(values) == 2 and {*map(number, values)} == {0, 1}:
            raise InputError(
                f"In {table.path}, {column} may tell the splits apart, or be a flag like any other. "
                "Write train or test in it, or list it in data.ignore."
            )
        if marks := len(values & {*SPLIT_NAMES}) > max(1, len(values) // 2):
            self.marked |= {f"{table.path.name}, {x}": table.text(x, column).strip() or "train" for x in table}
        return marks


def _only(table: Table, found: list[str]) -> str | None:
    """Columns with the same values are no two readings."""
    if any(row.get(column) != row.get(found[0]) for column in found[1:] for row in table.values()):
        raise InputError(f"{table.path} may have its truth in {' or '.join(found)}. Name one in data.label_column.")
    return next(iter(found), None)


def are_numbers(values: set[str]) -> bool:
    """Mostly, since a slip in one row must not hide a column."""
    return 2 * sum(number(value) is not None or isinstance(literal(value), list) for value in values) > len(values)


def _are_sentences(values: set[str]) -> bool:
    prose = [value for value in values if _SENTENCE.search(value) and not value.startswith(("[", "{"))]
    return 2 * len(prose) > len(values)


def _may_be_text(column: str, values: set[str], first: str) -> bool:
    """By a name such as `text2`, or by what it holds. `label_text` spells out a class."""
    if usual.names_class(column) or (values and are_numbers(values)):
        return False
    is_sibling = re.fullmatch(rf"{re.escape(simplify(first))}(\d|_?b)", simplify(column))
    return bool(is_sibling or find_columns([column], (*usual.TEXT_COLUMNS, "passage", "context"))) or _are_sentences(
        values
    )
