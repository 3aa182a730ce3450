"""The data of embedders and rerankers: plain texts, scored pairs, passages by query, and BEIR folders."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.column_names import USUAL_LABELS, USUAL_SCORES, find_columns, query_columns
from slimgate.core.data.columns import Columns, cell, header, number
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of
from slimgate.core.data.tables import Table, read_table, table_rows
from slimgate.core.data.text_files import files_by_split, line_samples, refuse_named_columns
from slimgate.core.data.thinning import thinned

QUERY, DOCUMENT = "query", "document"
INDEXED = "indexed"  # A document that is searched for the report. The student may have been trained on its text.
_CORPUS = "corpus.jsonl"
_LOOKED_AT, _KEPT = 200_000, 2000  # Rows, for the choice of the task.


def list_embedded(root: Path, columns: Columns) -> list[list[Sample]]:
    if (root / _CORPUS).is_file():
        return _beir(root)
    splits = columns.shared_out(files_by_split(root))
    return _checked(root, [[x for path in files for x in _embedded(path, columns)] for files in splits])


def list_reranked(root: Path, columns: Columns) -> list[list[Sample]]:
    """A sample is a query with all its passages, so that no query lies in two splits."""
    return _checked(root, [list(_by_query(files, columns)) for files in columns.shared_out(files_by_split(root))])


def first_table(root: Path) -> Table:
    """Some of its rows. Empty for a BEIR folder or plain text."""
    if (root / _CORPUS).is_file() or kind_of(path := files_by_split(root)[0][0]) == ".txt":
        return {}
    return dict(thinned(None, islice(table_rows(path), _LOOKED_AT), _KEPT, lambda row: len(str(row))))


def has_classes(table: Table, label_column: str | None) -> bool:
    columns = find_columns(header(table), [label_column] if label_column else USUAL_LABELS)
    return bool(columns) and not has_fractions(table, columns[0])


def has_fractions(table: Table, column: str) -> bool:
    """Such numbers are scores, and no classes."""
    return not all((number(str(row.get(column))) or 0.0).is_integer() for row in table.values())


def _checked(root: Path, splits: list[list[Sample]]) -> list[list[Sample]]:
    for split in splits:
        if not split:
            raise InputError(f"A split of {root} holds no text.")
    # Training reads no scores, so only the splits that are judged must have them throughout.
    for split in splits[1:] or splits:
        if 0 < len(loose := [x.name for x in split if not x.scores]) < len(split):
            raise InputError(f"{root} mixes scored texts with some that have no score, such as {loose[0]}.")
    return splits


def _embedded(path: Path, columns: Columns) -> list[Sample]:
    if kind_of(path) == ".txt":
        refuse_named_columns(path, columns)
        return line_samples(path, columns.most_rows(path))
    return [Sample(name, None, texts, score) for name, texts, score in _rows(path, columns, paired=False)]


def _by_query(files: list[Path], columns: Columns) -> Iterator[Sample]:
    rows = defaultdict(list)
    for path in files:
        if kind_of(path) == ".txt":
            raise InputError(f"A reranker needs a table of queries and passages, and {path} is plain text.")
        for name, (query, passage), score in _rows(path, columns, paired=True):
            if score and score[0] < 0:
                raise InputError(f"{name}: a relevance is 0 or more, not {score[0]:g}.")
            rows[query.strip()].append((name, passage, score))
    for query, found in rows.items():
        names, passages, scores = zip(*found, strict=True)
        if any(scores) and not all(scores):
            raise InputError(f"{names[scores.index(())]} has no label, and other passages of its query have.")
        yield Sample(names[0], None, (query, *passages), sum(scores, ()))


def _rows(path: Path, columns: Columns, paired: bool) -> Iterator[tuple[str, tuple[str, ...], tuple[float, ...]]]:
    """Each row's name, its texts, and its score if it has one."""
    names, config = header(table := columns.read(path)), columns.config
    scored = columns.score(path, names, (*USUAL_SCORES, "label", "labels"))
    named = config.text_column or config.pair_column
    chosen = (not named and query_columns(names)) or columns.texts(path, names, scored, pairs=True)
    if paired and len(chosen) < 2:
        raise InputError(f"Name the query and the passage of {path} in data.text_column and data.pair_column.")
    empty = []
    for place, row in table.items():
        texts = tuple(cell(row, column, f"{path}, {place}") for column in chosen)
        if all(map(str.strip, texts)):
            yield f"{path.name}, {place}", texts, _score(row, scored, f"{path}, {place}") if texts[1:] else ()
        else:
            empty.append(place)
    if empty:
        log.warning("Skipped %d rows of %s that lack a text, such as %s.", len(empty), path.name, empty[0])


def _score(row: dict[str, Any], column: str | None, where: str) -> tuple[float, ...]:
    if not column or not (written := cell(row, column, where).strip()):
        return ()
    if (score := number(written)) is None:
        raise InputError(f"{where}: the column {column} must hold a number, not {written[:40]!r}.")
    return (score,)


def _beir(root: Path) -> list[list[Sample]]:
    """The corpus and the queries of `train` are learnt from, as plain texts. Those of `test` or `dev` are reported."""
    documents, queries = _by_id(root / _CORPUS), _by_id(root / "queries.jsonl")
    judged = {path.stem: path for path in (root / "qrels").glob("*.tsv")}
    if not (reported := judged.get("test") or judged.get("dev")):
        raise InputError(f"{root} has a {_CORPUS}, but neither qrels/test.tsv nor qrels/dev.tsv.")
    asked = _qrels(reported, queries, documents)
    learnt = _qrels(judged["train"], queries, documents).keys() - asked.keys() if "train" in judged else set()
    train = [Sample(f"document {name}", None, (text,), role=DOCUMENT) for name, text in documents.items()]
    reporting = [sample._replace(role=INDEXED) for sample in train]
    train += [Sample(f"query {name}", None, (queries[name],), role=QUERY) for name in sorted(learnt)]
    for name, grades in asked.items():
        relevant = tuple(f"document {document}" for document in grades)
        reporting.append(Sample(f"query {name}", None, (queries[name],), tuple(grades.values()), QUERY, relevant))
    return [train, reporting]


def _by_id(path: Path) -> dict[str, str]:
    texts = {}
    for place, row in read_table(path).items():
        name, title, text = (cell(row, column, f"{path}, {place}") for column in ("_id", "title", "text"))
        if not name or name in texts:
            raise InputError(f"{path}, {place}: each row needs an _id of its own.")
        texts[name] = f"{title} {text}".strip()
    return texts


def _qrels(path: Path, queries: dict[str, str], documents: dict[str, str]) -> dict[str, dict[str, float]]:
    grades: dict[str, dict[str, float]] = defaultdict(dict)
    table, absent = read_table(path), 0
    if len(names := find_columns(header(table), ("query-id", "corpus-id", "score"))) < 3:
        raise InputError(f"{path} needs the columns query-id, corpus-id and score.")
    for place, row in table.items():
        query, document, grade = row[names[0]].strip(), row[names[1]].strip(), _score(row, names[2], f"{path}, {place}")
        if query not in queries or document not in documents:
            absent += 1
        elif grade and grade[0] > 0:
            grades[query][document] = grade[0]
    if absent:
        log.warning("Skipped %d rows of %s whose query or document is not in the folder.", absent, path.name)
    if not grades:
        raise InputError(f"{path} names no relevant document of the corpus.")
    return grades
