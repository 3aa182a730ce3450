"""Columns that give each text or image several labels, or numbers."""

import re

from slimgate.core.base.errors import InputError
from slimgate.core.data.cells import Table, number
from slimgate.core.data.classes import is_missing
from slimgate.core.data.column_names import (
    PLAIN_LABELS,
    USUAL_LABELS,
    USUAL_NUMBERS,
    USUAL_SCORES,
    USUAL_SETS,
    find_columns,
    is_metadata,
    names_splits,
)
from slimgate.core.data.columns import Columns, are_numbers
from slimgate.core.data.dataset import Sample
from slimgate.core.data.split_names import SPLIT_NAMES, split_of

LABELLED = ""  # In the truth of each labelled sample, since it may rightly have no label at all.
_SEPARATOR = re.compile(r"[,;|]")
_FLAG_WORDS = ("x", "y", "n", "yes", "no")
_HIGHEST_GRADE = 5
_AMOUNT = re.compile(r"(\W*|[A-Z]{3} )\d[\d.,: ]*\D{0,10}")  # This matches $19, EUR 19 and 19 kg.
_TOTAL = re.compile(r"(?i)\s*(grand )?(total|sum|average|mean)\W*")


class _Values(Columns):
    clear_names = PLAIN_LABELS

    def label(self, table: Table, names: tuple[str, ...] = ()) -> str | None:
        """The one column that holds them all, unless the table has columns that are named as the outputs are."""
        by_output = not self.config.label_column and find_columns(table.columns, self.labels or ())
        return None if by_output else super().label(table)


class LabelSets(_Values):
    truth_names = (*USUAL_SETS, *USUAL_LABELS)

    def judged(self, samples: list[Sample], table: Table, label: str | None, inputs: list[str]) -> list[Sample]:
        chosen = [label] if label else self._flag_columns(table, inputs)
        self.settle(table, inputs, chosen, lambda values: True)
        if not chosen:
            return samples
        if label:
            sets = self._listed(table, label)
        else:
            raised = {column: _raised(table, column) for column in chosen}
            sets = [[column for column in chosen if place in raised[column]] for place in table]
        return [x._replace(truth=(LABELLED, *sorted({*names} - {""}))) for x, names in zip(samples, sets, strict=True)]

    def _flag_columns(self, table: Table, inputs: list[str]) -> list[str]:
        """Those that are named as the outputs, or an earlier table's, or else all that look like flags."""
        if earlier := [column for column, role in self.roles.items() if role == "truth"]:
            return find_columns(table.columns, earlier)
        others = [column for column in table.columns if column not in inputs]
        named = find_columns(others, self.labels or ())
        flags = [x for x in others if x in named or _holds_flags(table, x)]
        if 2 * len(named) < len(flags):
            return flags if len(flags) > 1 else []
        if odd := [column for column in flags if column not in named and not is_metadata(column)]:
            raise InputError(f"In {table.path}, {odd[0]} may be a label that the model lacks. List it in data.ignore.")
        return named

    def _listed(self, table: Table, label: str) -> list[list[str]]:
        lists, outputs = [table.entries(place, label) for place in table], self.labels or ()
        texts = [table.text(x, label).strip() if y is None else "" for x, y in zip(table, lists, strict=True)]
        separate = _SEPARATOR.split if any(map(_SEPARATOR.search, texts)) else str.split
        lists = [x or ([text] if text in outputs else separate(text)) for x, text in zip(lists, texts, strict=True)]
        sets = [[name.strip() for name in entries or []] for entries in lists]
        is_square = len({len(x) for x in sets}) == 1 and len(sets[0]) > 1
        if is_square and all(number(flag) in (0, 1) for x in sets for flag in x):  # A flag for each output.
            return [[str(place) for place, flag in enumerate(x) if number(flag)] for x in sets]
        return [[name for name in names if name in outputs or not is_missing(name.strip("-"))] for names in sets]


class Numbers(_Values):
    truth_names = scores = (*USUAL_SCORES, *USUAL_NUMBERS)

    def judged(self, samples: list[Sample], table: Table, label: str | None, inputs: list[str]) -> list[Sample]:
        chosen = [label] if label else find_columns(table.columns, self.labels or ())
        self.settle(table, inputs, chosen, _are_amounts)
        if chosen and samples and _TOTAL.fullmatch("".join(samples[-1].texts)):
            raise InputError(f"{samples[-1].name} may be a sample, or the sum of the others. Remove it, or move it up.")
        for column in chosen:
            numbers = table.numbers(column)
            if blank := [place for place in table if not numbers[place]]:
                raise table.error(blank[0], f"the column {column} must hold a number, and is empty.")
            samples = [x._replace(scores=x.scores + numbers[place]) for x, place in zip(samples, table, strict=True)]
        return samples


def _are_amounts(values: set[str]) -> bool:
    return are_numbers(values) or 2 * sum(bool(_AMOUNT.fullmatch(value)) for value in values) > len(values)


def _holds_flags(table: Table, column: str) -> bool:
    """Shares and grades count too, so that such a label is refused and does not vanish."""
    if names_splits(column) or (split_of(column) and column.lower() not in SPLIT_NAMES):  # A `train` is a thing too.
        return False
    written = [str(row.get(column)).strip() for row in table.values()]
    values = [1 if text.lower() in _FLAG_WORDS else number(text) for text in written if not is_missing(text)]
    if is_metadata(column):
        return len(table) > 2 and bool(values) and {*values} <= {0, 1}
    return 2 * sum(value is not None and abs(value) <= _HIGHEST_GRADE for value in values) > len(values)


def _raised(table: Table, column: str) -> set[str]:
    """The rows that have this label. A blank stands for 0 only where no 0 is written, and may else be unknown."""
    written = {place: table.text(place, column).strip() for place in table}
    values = {place: number(text) for place, text in written.items()}
    has_zeros = 0 in values.values()
    for place, text in written.items():
        if values[place] not in (0, 1) and (text or has_zeros):
            raise table.error(
                place, f"the column {column} must hold 0 or 1, not {text[:40]!r}, or be listed in data.ignore."
            )
    return {place for place, value in values.items() if value}
