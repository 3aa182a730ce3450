"""Questions with a context that holds the answer: SQuAD's JSON, or a table with one question in each row."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.data.cells import Table, literal
from slimgate.core.data.column_names import USUAL_ANSWERS, USUAL_PASSAGES, USUAL_QUERIES
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.tables import TABLE_SUFFIXES, is_one_json_value, json_rows
from slimgate.core.data.text_files import check_truths, files_by_split

NO_ANSWER = ""


def list_questions(root: Path, columns: Columns) -> list[list[Sample]]:
    groups = files_by_split(root, columns, (".json", *TABLE_SUFFIXES))
    splits = [[sample for path in files for sample in _read(path, columns)] for files in groups]
    # Among answered questions an empty list says that the context has no answer. Alone, it is no label.
    splits = [x if any(any(y.truth) for y in x) else [y._replace(truth=()) for y in x] for x in splits]
    return check_truths(root, splits, "answers")


def _read(path: Path, columns: Columns) -> Iterator[Sample]:
    table = _json_table(path, columns) if is_one_json_value(path) else columns.read(path, plain_texts=False)
    asked = columns.choose("text_column", table, USUAL_QUERIES[::-1])
    searched = columns.choose("pair_column", table, ("context", *USUAL_PASSAGES))
    if not (asked and searched):
        raise InputError(f"Name the question and the context of {path} in data.text_column and data.pair_column.")
    answered = columns.choose("label_column", table, USUAL_ANSWERS)
    columns.settle(table, [asked, searched], [answered], lambda values: True)
    for place, row in table.items():
        question, context = table.text(place, asked), table.text(place, searched)
        if not (question.strip() and context.strip()):
            raise InputError(f"{path}, {place} lacks its question or its context.")
        truth = (_answers(row.get(answered)) or (NO_ANSWER,)) if answered else ()
        yield Sample(f"{path.name}, {place}", None, (question.strip(), context), truth=truth)


def _json_table(path: Path, columns: Columns) -> Table:
    """SQuAD nests the questions in paragraphs, and those in articles."""
    rows = []
    try:
        for entry in json_rows(path, largest=math.inf):
            if "paragraphs" in entry:
                rows += [asked | {"context": x["context"]} for x in entry["paragraphs"] for asked in x["qas"]]
            else:
                rows.append(entry)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is neither in SQuAD's layout nor a list of questions ({error!r}).") from error
    return Table(path, columns.without_ignored((f"question {number}", row) for number, row in enumerate(rows, 1)))


def _answers(value: Any) -> tuple[str, ...]:
    """Reads `{"text": [...]}`, `[{"text": ...}]`, a list of texts or one text."""
    value = literal(value)
    if isinstance(value, Mapping):
        value = value.get("text")
    found = [x.get("text") if isinstance(x, Mapping) else x for x in (value if isinstance(value, list) else [value])]
    return tuple(dict.fromkeys(str(x) for x in found if x is not None and str(x).strip()))
