"""Columns that give each text or image several labels, or numbers."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.column_names import USUAL_LABELS, USUAL_NUMBERS, USUAL_SCORES, USUAL_SETS, find_columns
from slimgate.core.data.columns import Columns, cell, header, listed, number
from slimgate.core.data.dataset import Sample
from slimgate.core.data.tables import Table

LABELLED = ""  # In the truth of each labelled sample, since it may rightly have no label at all.
_SEPARATOR = re.compile(r"[,;|]")


class _Values(Columns):
    usual: tuple[str, ...]

    def label(self, path: Path, table: Table, usual: tuple[str, ...] = ()) -> str | None:
        """The one column that holds them all, unless the table has columns that are named as the outputs are."""
        names = header(table)
        return self.score(path, names, self.usual) if self.config.label_column or not self._of_outputs(names) else None

    def _of_outputs(self, names: Collection[str]) -> list[str]:
        return find_columns(names, self.labels or ())


@dataclass
class LabelSets(_Values):
    usual = (*USUAL_SETS, *USUAL_LABELS)
    _flags: list[str] = field(default_factory=list)

    def judged(
        self, samples: list[Sample], path: Path, table: Table, label: str | None, unread: Collection[str]
    ) -> list[Sample]:
        if label:
            sets = self._listed(path, table, label)
        else:
            ones = [x for x in unread if all(number(str(row.get(x))) in (0, 1) for row in table.values())]
            named = self._of_outputs(unread)
            self._flags = self._flags or (named if 2 * len(named) >= len(ones) else ones * (len(ones) > 1))
            if not (flags := find_columns(unread, self._flags)):
                return _unlabelled(samples, path, unread)
            if others := [x for x in ones if x not in flags]:
                log.warning("The model has no output for %s of %s, so they are not read.", others, path.name)
            sets = [[x for x in flags if _flag(row, x, f"{path}, {place}")] for place, row in table.items()]
        return [x._replace(truth=(LABELLED, *sorted({*names} - {""}))) for x, names in zip(samples, sets, strict=True)]

    def _listed(self, path: Path, table: Table, label: str) -> list[list[str]]:
        lists = [listed(row, label, f"{path}, {place}") for place, row in table.items()]
        if all(x is None for x in lists):
            texts = [cell(row, label, f"{path}, {place}").strip() for place, row in table.items()]
            separate = _SEPARATOR.split if any(map(_SEPARATOR.search, texts)) else str.split
            lists = [[text] if text in (self.labels or ()) else separate(text) for text in texts]
        sets = [[name.strip() for name in x or []] for x in lists]
        is_square = len({len(x) for x in sets}) == 1 and len(sets[0]) > 1
        if is_square and all(number(flag) in (0, 1) for x in sets for flag in x):  # A flag for each output.
            return [[str(place) for place, flag in enumerate(x) if number(flag)] for x in sets]
        return sets


class Numbers(_Values):
    usual = (*USUAL_SCORES, *USUAL_NUMBERS)

    def judged(
        self, samples: list[Sample], path: Path, table: Table, label: str | None, unread: Collection[str]
    ) -> list[Sample]:
        if not (chosen := [label] if label else self._of_outputs(unread)):
            return _unlabelled(samples, path, unread)
        judged = []
        for sample, (place, row) in zip(samples, table.items(), strict=True):
            where = f"{path}, {place}"
            written = [(x, y) for x in chosen for y in listed(row, x, where) or [cell(row, x, where).strip()]]
            if odd := next(((column, text) for column, text in written if number(text) is None), None):
                raise InputError(f"{where}: the column {odd[0]} must hold a number, not {odd[1][:40]!r}.")
            judged.append(sample._replace(scores=tuple(number(text) or 0.0 for _, text in written)))
        return judged


def _flag(row: dict[str, object], column: str, where: str) -> bool:
    if (value := number(written := cell(row, column, where).strip())) not in (0, 1):
        raise InputError(f"{where}: the column {column} must hold 0 or 1, not {written[:40]!r}.")
    return bool(value)


def _unlabelled(samples: list[Sample], path: Path, unread: Collection[str]) -> list[Sample]:
    if unread:
        log.warning("%s has no labels. If one of %s holds them, name it in data.label_column.", path.name, unread)
    return samples
