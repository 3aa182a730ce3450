"""Questions with a context that holds the answer: SQuAD's JSON, or a table with one question in each row."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.data.column_names import USUAL_PASSAGES, USUAL_QUERIES, find_columns
from slimgate.core.data.columns import Columns, cell, header, literal
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_text
from slimgate.core.data.tables import TABLE_SUFFIXES, Table, is_json_lines
from slimgate.core.data.text_files import check_truths, files_by_split

NO_ANSWER = ""


def list_questions(root: Path, columns: Columns) -> list[list[Sample]]:
    groups = columns.shared_out(files_by_split(root, (".json", *TABLE_SUFFIXES)))
    splits = [[sample for path in files for sample in _read(path, columns)] for files in groups]
    # Among answered questions an empty list says that the context has no answer. Alone, it is no label.
    splits = [x if any(any(y.truth) for y in x) else [y._replace(truth=()) for y in x] for x in splits]
    return check_truths(root, splits, "answers")


def _read(path: Path, columns: Columns) -> Iterator[Sample]:
    is_nested = kind_of(path) == ".json" and not is_json_lines(path)
    if not (table := _json_table(path) if is_nested else columns.read(path, plain_texts=False)):
        raise InputError(f"{path} holds no questions.")
    names = header(table)
    asked = [columns.named("text_column", path, names), *find_columns(names, USUAL_QUERIES[::-1])]
    searched = [columns.named("pair_column", path, names), *find_columns(names, ("context", *USUAL_PASSAGES))]
    if not (any(asked) and any(searched)):
        raise InputError(f"Name the question and the context of {path} in data.text_column and data.pair_column.")
    chosen = [next(filter(None, found)) for found in (asked, searched)]
    answered = columns.score(path, names, ("answers", "answer", "answer_text"))
    for place, row in table.items():
        question, context = (cell(row, column, f"{path}, {place}") for column in chosen)
        if not (question.strip() and context.strip()):
            raise InputError(f"{path}, {place} lacks its question or its context.")
        truth = (_answers(row.get(answered)) or (NO_ANSWER,)) if answered else ()
        yield Sample(f"{path.name}, {place}", None, (question.strip(), context), truth=truth)


def _json_table(path: Path) -> Table:
    text = read_text(path)
    try:
        content = json.loads(text)
        entries = content.get("data", [content]) if isinstance(content, dict) else content
        rows = [row for entry in entries for row in _flattened(entry)]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is neither in SQuAD's layout nor a list of questions ({error!r}).") from error
    return {f"question {number}": row for number, row in enumerate(rows, start=1)}


def _flattened(entry: dict[str, Any]) -> list[dict[str, Any]]:
    if "paragraphs" not in entry.keys():  # noqa: SIM118  Anything but an object must fail.
        return [entry]
    return [asked | {"context": x["context"]} for x in entry["paragraphs"] for asked in x["qas"]]


def _answers(value: Any) -> tuple[str, ...]:
    """From `{"text": [...]}`, `[{"text": ...}]`, a list of texts or one text."""
    value = literal(value)
    if isinstance(value, Mapping):
        value = value.get("text")
    found = [x.get("text") if isinstance(x, Mapping) else x for x in (value if isinstance(value, list) else [value])]
    return tuple(dict.fromkeys(str(x) for x in found if x is not None and str(x).strip()))
