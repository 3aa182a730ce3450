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
from slimgate.core.data.column_names import find_columns, query_columns, simplify
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_lines
from slimgate.core.data.split_names import SPLIT_NAMES, split_of
from slimgate.core.data.tables import Rows, table_rows
from slimgate.core.data.thinning import thinned

Fits = Callable[[set[str]], bool]  # Whether a column with these values could be a task's truth.

_LONGEST_UNREAD = 64  # So much of an unread value is kept, to tell what its column may be.
_JUDGING = (*usual.USUAL_LABELS, *usual.USUAL_SCORES, *usual.USUAL_SETS, *usual.USUAL_NUMBERS)
# Three words with no full stop may well be a name.
_SENTENCE = re.compile(r"[^\W\d]\S* \S+ (\S+ \S*[^\W\d]|\S*[^\W\d][.?!])|[\u3040-\u9fff]{6}")
_FEW_CLASSES, _FEW_SPLITS = 20, 4
_SPLIT_MARKS = {*SPLIT_NAMES, "tr", "trn", "te", "tst", ""}


@dataclass
class Columns:
    """What is chosen in the first table holds for the others, as a test file may lack the labels that decided it."""

    # The names under which the truth is found, and those of them that leave no doubt.
    truth_names: ClassVar[tuple[str, ...]] = usual.USUAL_LABELS
    clear_names: ClassVar[tuple[str, ...]] = (*usual.PLAIN_LABELS, *usual.USUAL_ANSWERS, *usual.USUAL_TAGS)

    config: DataConfig
    labels: ModelLabels
    roles: dict[str, str] = field(default_factory=dict)  # Every column that was met has its role here.
    files: list[list[str]] = field(default_factory=list)  # Each split has a list.
    marked: dict[str, str] = field(default_factory=dict)  # This maps a sample's name to the split in its row.
    ignored: set[str] = field(default_factory=set)  # The entries of `data.ignore` that were met.
    classes: dict[int, str] = field(default_factory=dict)  # This names the numbers in boxes and masks.
    _label: str | None = None
    _texts: list[str] = field(default_factory=list)
    _takes_pairs: bool = True
    _most_rows: dict[Path, int] = field(default_factory=dict)

    @property
    def known(self) -> list[str]:
        """The names that tell a header."""
        named = (self.config.text_column, self.config.pair_column, self.config.label_column)
        return [*usual.KNOWN_COLUMNS, *filter(None, named)]

    def ignores(self, name: str) -> bool:
        """Whether the user has said to ignore this column, or this path inside the data."""
        entries = {x for x in self.config.ignore if f"{simplify(name)}/".startswith(simplify(x).rstrip("/") + "/")}
        self.ignored |= entries
        return bool(entries)

    def share_rows(self, files: list[Path]) -> None:
        """The files of a split that has too many rows share them by their sizes."""
        counted = (".csv", ".parquet", ".xlsx")  # Other files have a row in each line.
        rows = (table_rows(path, self.known) if kind_of(path) in counted else read_lines(path) for path in files)
        if len(files) > 1 and any(islice(chain.from_iterable(rows), self.config.max_rows, None)):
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
                self._texts, self._takes_pairs = found, pairs
                return found + ([pair] if pair else [])
        raise InputError(
            f"Name the text column of {table.path} in data.text_column. Its first row names {table.columns}."
        )

    def label(self, table: Table, names: tuple[str, ...] = ()) -> str | None:
        """The column of the truth. Of several with usual names, `label` or the one with the model's names is read."""
        names, self._label = names or self.truth_names, self._label or self.named("label_column", table)
        if len(found := find_columns(table.columns, [self._label] if self._label else names)) < 2:
            return next(iter(found), None)
        numeric = [column for column in found if are_numbers(table.distinct(column))]
        if "score" in names:  # Of several columns of numbers, one may be another model's output, so none is preferred.
            self._label = _only(table, numeric or found[:1])
        else:
            named = [column for column in found if self._holds_outputs(table.distinct(column))]
            plain = find_columns(found, usual.PLAIN_LABELS)[:1]
            self._label = _only(table, [x for x in plain if x in named + numeric] or named or plain or found)
        return self._label

    def judged(self, samples: list[Sample], table: Table, label: str | None, inputs: list[str]) -> list[Sample]:
        """The sample of each row, with its class."""

        def fits(values: set[str]) -> bool:
            are_classes = len(values) <= max(0 if are_sentences(values) else _FEW_CLASSES, len(table) // 2)
            return are_classes or (not self.labels and are_numbers(values))  # A lone output may give a score.

        self.settle(table, inputs, [label], fits)
        if not label:
            return samples
        written = {f"{table.path}, {place}: the column {label}": table.text(place, label).strip() for place in table}
        names = name_classes(written, self.labels)
        return [sample._replace(label=name) for sample, name in zip(samples, names, strict=True)]

    def settle(self, table: Table, inputs: list[str], truths: Collection[str | None], fits: Fits | None) -> None:
        """Note the roles, and stop at any other column that may have one. Without `fits`, no truth is needed."""
        chosen = [column for column in truths if column]
        roles = dict(zip(inputs, ("input", "second input"), strict=False)) | dict.fromkeys(chosen, "truth")
        roles |= {column: "split" for column in table.columns if column not in roles and self._marks(table, column)}
        for column in [column for column in table.columns if column not in roles and column not in self.roles]:
            values = table.distinct(column)
            if len(inputs) == 1 and inputs == self._texts and not self.config.text_column:
                self._check_text(table, column, values, inputs[0])
            if not (fits and values) or self.config.label_column:
                continue
            if self._may_be_truth(table, column, values, chosen) and fits(values):
                if not chosen:
                    raise InputError(
                        f"{table.path} may have its truth in {column}, or have none. "
                        f"Name {column} in data.label_column, or list it in data.ignore."
                    )
                _only(table, [chosen[0], column])
        self.roles = dict.fromkeys(table.columns, "not used") | self.roles | roles

    def _check_text(self, table: Table, column: str, values: set[str], text: str) -> None:
        """Stop if the column may be a second text. `label_text` only spells out a class."""
        if usual.is_metadata(column) or usual.names_class(column) or are_numbers(values):
            return
        if usual.names_text(column, text) or (self._takes_pairs and are_sentences(values)):
            reading, key = ("a pair of it and", "pair") if self._takes_pairs else ("stand in", "text")
            raise InputError(
                f"In {table.path}, the text may be {text} alone, or {reading} {column}. "
                f"Name {column} in data.{key}_column, or list it in data.ignore."
            )

    def _may_be_truth(self, table: Table, column: str, values: set[str], chosen: list[str]) -> bool:
        """The clearer the truth that was chosen, the fewer columns are its rivals."""
        if usual.names_truth(column):
            return True
        if len(_states(table, column)) == 1:
            return False
        if not chosen:
            return not usual.is_bookkeeping(column, len(values) == len(table)) or self._holds_outputs(values)
        has_clear_name = find_columns(chosen, (*self.clear_names, *(self.labels or ())))
        if has_clear_name or self._holds_outputs(table.distinct(chosen[0])):
            return False
        spells_it_out = re.fullmatch(rf"{re.escape(simplify(chosen[0]))}_?(id|names?|text)", simplify(column))
        return self._holds_outputs(values) or not (usual.is_metadata(column) or spells_it_out)

    def _holds_outputs(self, values: set[str]) -> bool:
        """Whether most values are the model's own names, or lists of them."""
        outputs = {fold(label) for label in self.labels or () if not label.isdecimal()}
        parts = ([value, *re.split(r"[,;|'\"]", value)] for value in values)
        return bool(outputs) and 2 * sum(not outputs.isdisjoint(map(fold, x)) for x in parts) > len(values)

    def _marks(self, table: Table, column: str) -> bool:
        """Whether the column says which split each row is of. One that seems to and is not understood stops the run."""
        if len(states := _states(table, column)) > _FEW_CLASSES:
            return False
        splits = [split for value in states if len(usual.words_of(value)) <= 3 and (split := split_of(value))]
        # Files whose names tell of no split may each hold one.
        is_one_of_several = len(self.files) == 1 and len(self.files[0]) > 1 and usual.names_splits(column)
        has_several = len({*splits}) > 1
        if (has_several and len(splits) == len(states - {""})) or (is_one_of_several and len(splits) == len(states)):
            self.marked |= {f"{table.path.name}, {x}": table.text(x, column).strip() or "train" for x in table}
            return True
        is_flag = len(states) == 2 and split_of(column) and not usual.is_metadata(column)
        seems_to = is_flag or usual.names_splits(column) or {*map(str.lower, states)} <= _SPLIT_MARKS
        is_doubtful = seems_to and 1 < len(states) <= _FEW_SPLITS and len(splits) < len(states)
        if is_doubtful or (has_several and 2 * len(splits) >= len(states)):
            raise InputError(
                f"In {table.path}, {column} may tell the splits apart, or be a column like any other. "
                "Write train or test in each of its rows, or list it in data.ignore."
            )
        return False


def _states(table: Table, column: str) -> set[str]:
    """What is written in a column, where a blank counts too."""
    return {"" if row.get(column) is None else str(row[column]).strip() for row in table.values()}


def _only(table: Table, found: list[str]) -> str:
    """Columns with the same values are no two readings."""
    if any(row.get(column) != row.get(found[0]) for column in found[1:] for row in table.values()):
        raise InputError(
            f"{table.path} may have its truth in {' or '.join(found)}. "
            "Name one in data.label_column, or list what is not the truth in data.ignore."
        )
    return found[0]


def are_numbers(values: set[str]) -> bool:
    """Mostly, since a slip in one row must not hide a column."""
    return 2 * sum(number(value) is not None or isinstance(literal(value), list) for value in values) > len(values)


def are_sentences(values: set[str]) -> bool:
    prose = [value for value in values if _SENTENCE.search(value) and not value.startswith(("[", "{"))]
    return 2 * len(prose) > len(values)
