"""Columns that give each text or image several labels, or numbers."""

import re

from slimgate.core.base.errors import InputError
from slimgate.core.data.cells import Table, number
from slimgate.core.data.classes import is_missing
from slimgate.core.data.column_names import (
    USUAL_LABELS,
    USUAL_NUMBERS,
    USUAL_SCORES,
    USUAL_SETS,
    find_columns,
    is_metadata,
)
from slimgate.core.data.columns import Columns, are_numbers
from slimgate.core.data.dataset import Sample

LABELLED = ""  # In the truth of each labelled sample, since it may rightly have no label at all.
_SEPARATOR = re.compile(r"[,;|]")
_FLAG_WORDS = ("x", "y", "n", "yes", "no")
_TOTAL = re.compile(r"(?i)\s*(grand )?(total|sum|average|mean)\W*")


class LabelSets(Columns):
    def label(self, table: Table, names: tuple[str, ...] = ()) -> str | None:
        """The one column that holds them all, unless the table has columns that are named as the outputs are."""
        found = [] if find_columns(table.columns, self.labels or ()) else [*USUAL_SETS, *USUAL_LABELS]
        return self.choose("label_column", table, found)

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
        """Those that are named as the outputs, or an earlier table's, or else all that mostly hold 0 and 1."""
        if earlier := [column for column, role in self.roles.items() if role == "truth"]:
            return find_columns(table.columns, earlier)
        others = [column for column in table.columns if column not in inputs]
        named = find_columns(others, self.labels or ())
        flags = [x for x in others if x in named or _holds_flags(table, x)]
        if 2 * len(named) < len(flags):
            return flags if flags[1:] else []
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


class Numbers(Columns):
    scores = (*USUAL_SCORES, *USUAL_NUMBERS)

    def label(self, table: Table, names: tuple[str, ...] = ()) -> str | None:
        """The one column that holds them all, unless the table has columns that are named as the outputs are."""
        by_output = not self.config.label_column and find_columns(table.columns, self.labels or ())
        return None if by_output else self.score(table)

    def judged(self, samples: list[Sample], table: Table, label: str | None, inputs: list[str]) -> list[Sample]:
        chosen = [label] if label else find_columns(table.columns, self.labels or ())
        self.settle(table, inputs, chosen, are_numbers)
        if chosen and samples and _TOTAL.fullmatch("".join(samples[-1].texts)):
            raise InputError(f"{samples[-1].name} may be a sample, or the sum of the others. Remove it, or move it up.")
        for column in chosen:
            numbers = table.numbers(column)
            if blank := [place for place in table if not numbers[place]]:
                raise table.error(blank[0], f"the column {column} must hold a number, and is empty.")
            samples = [x._replace(scores=x.scores + numbers[place]) for x, place in zip(samples, table, strict=True)]
        return samples


def _holds_flags(table: Table, column: str) -> bool:
    written = [str(row.get(column)).strip() for row in table.values()]
    filled = [text.lower() for text in written if not is_missing(text)]
    share = sum(number(text) in (0, 1) or text in _FLAG_WORDS for text in filled) / max(1, len(filled))
    return share == 1 and len(table) > 2 if is_metadata(column) else share > 0.5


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
