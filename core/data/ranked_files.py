"""The data of embedders and rerankers: plain texts, scored pairs, passages by query, and BEIR folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.cells import Table, number
from slimgate.core.data.column_names import (
    USUAL_LABELS,
    USUAL_PASSAGES,
    USUAL_QUERIES,
    USUAL_SCORES,
    find_columns,
    query_columns,
)
from slimgate.core.data.columns import Columns, are_sentences
from slimgate.core.data.dataset import Sample
from slimgate.core.data.sheets import csv_cells
from slimgate.core.data.tables import table_rows
from slimgate.core.data.text_files import check_truths, files_by_split, is_plain_text, line_samples, row_samples
from slimgate.core.data.thinning import thinned

QUERY, DOCUMENT = "query", "document"
INDEXED = "indexed"  # A document that is searched for the report. The student may have been trained on its text.
_CORPUS = "corpus.jsonl"
_BEIR_IDS = ("_id", "id", "docid", "doc_id", "qid", "query_id")
_BEIR_TEXTS = ("text", "contents", "content", "body", "abstract", *USUAL_QUERIES, *USUAL_PASSAGES)
_QRELS = ("query-id", "corpus-id", "score")
_SCORES = (*USUAL_SCORES, "label", "labels")
_LOOKED_AT, _KEPT = 200_000, 2000  # Rows, for the choice of the task.


def list_embedded(root: Path, columns: Columns) -> list[list[Sample]]:
    if (root / _CORPUS).is_file():
        return _beir(root, columns)

    def read(path: Path) -> list[Sample]:
        return line_samples(path, columns.most_rows(path)) if is_plain_text(path, columns) else _rows(path, columns)

    splits = [[sample for path in files for sample in read(path)] for files in files_by_split(root, columns)]
    return check_truths(root, splits, "scores", first_judged=1)  # Training reads no scores.


def list_reranked(root: Path, columns: Columns) -> list[list[Sample]]:
    """A sample is a query with all its passages, so that no query lies in two splits."""
    splits = [list(_by_query(files, columns)) for files in files_by_split(root, columns)]
    return check_truths(root, splits, "scores", first_judged=1)


def first_table(root: Path, config: DataConfig) -> Table:
    """Some of its rows. Empty for a BEIR folder or plain text."""
    columns = Columns(config, None)
    if (root / _CORPUS).is_file() or is_plain_text(path := files_by_split(root, columns)[0][0], columns):
        return Table(root, [])
    rows = islice(columns.without_ignored(table_rows(path, columns.known)), _LOOKED_AT)
    return Table(path, thinned(None, rows, _KEPT, lambda row: len(str(row))))


def has_classes(table: Table, label_column: str | None) -> bool:
    columns = find_columns(table.columns, [label_column] if label_column else USUAL_LABELS)
    return bool(columns) and not has_fractions(table, columns[0])


def has_fractions(table: Table, column: str) -> bool:
    """Such numbers are scores, and no classes."""
    return not all((number(value) or 0.0).is_integer() for value in table.distinct(column))


def _by_query(files: list[Path], columns: Columns) -> Iterator[Sample]:
    by_query = defaultdict(list)
    for path in files:
        if is_plain_text(path, columns):
            raise InputError(f"A reranker needs a table of queries and passages, and {path} is plain text.")
        for row in _rows(path, columns):
            if len(row.texts) < 2:
                raise InputError(f"Name the query and the passage of {path} in data.text_column and data.pair_column.")
            if row.scores and row.scores[0] < 0:
                raise InputError(f"{row.name}: a relevance is 0 or more, not {row.scores[0]:g}.")
            by_query[row.texts[0].strip()].append(row)
    for query, rows in by_query.items():
        if 0 < len(loose := [row.name for row in rows if not row.scores]) < len(rows):
            raise InputError(f"{loose[0]} has no label, and other passages of its query have.")
        scores = tuple(score for row in rows for score in row.scores)
        yield Sample(rows[0].name, None, (query, *(row.texts[1] for row in rows)), scores)


def _rows(path: Path, columns: Columns) -> list[Sample]:
    """A text for each row, or a pair with its score if it has one."""
    table = columns.read(path)
    scored, named = columns.label(table, _SCORES), columns.config.text_column or columns.config.pair_column
    chosen = (not named and query_columns(table.columns)) or columns.texts(table, scored, pairs=True)
    scored = scored if len(chosen) > 1 else None
    # A score may be a retriever's, and the judgement beside it may be written in words or marks.
    fits = (lambda values: not are_sentences(values)) if scored else bool
    columns.settle(table, chosen, [scored], fits if len(chosen) > 1 else None)
    table, samples = row_samples(table, chosen, all)
    scores = table.numbers(scored) if scored else dict.fromkeys(table, ())
    if several := [place for place in table if len(scores[place]) > 1]:
        raise table.error(several[0], f"the column {scored} must hold one number, not a list.")
    return [sample._replace(scores=scores[place]) for sample, place in zip(samples, table, strict=True)]


def _beir(root: Path, columns: Columns) -> list[list[Sample]]:
    """The corpus and the queries of `train` are learnt from, as plain texts. Those of `test` or `dev` are reported."""
    judged, most = {path.stem: path for path in (root / "qrels").glob("*.tsv")}, columns.config.max_rows
    if not (reported := judged.get("test") or judged.get("dev")):
        raise InputError(f"{root} has a {_CORPUS}, but neither qrels/test.tsv nor qrels/dev.tsv.")
    columns.files = [[_CORPUS, "queries.jsonl"], [_CORPUS, "queries.jsonl", f"qrels/{reported.name}"]]
    tested = _qrels(reported)
    learnt = _qrels(judged["train"]).keys() - tested.keys() if "train" in judged else set()
    # Each query that is asked keeps all its documents, so these count against the limit first.
    asked: dict[str, dict[str, float]] = {}
    relevant: set[str] = set()
    for name, grades in islice(tested.items(), most):
        if not asked or len(relevant) + len(grades.keys() - relevant) <= most:
            asked[name] = grades
            relevant.update(grades)
    documents = _by_id(root / _CORPUS, columns, relevant, most - len(relevant))
    queries = _by_id(root / "queries.jsonl", columns, asked, most, among=learnt)
    train = [Sample(f"document {name}", None, (text,), role=DOCUMENT) for name, text in documents.items()]
    reporting = [sample._replace(role=INDEXED) for sample in train]
    train += [Sample(f"query {name}", None, (queries[name],), role=QUERY) for name in sorted(learnt & queries.keys())]
    for name in (name for name in asked if name in queries):
        if found := {f"document {x}": grade for x, grade in asked[name].items() if x in documents}:
            reporting.append(
                Sample(f"query {name}", None, (queries[name],), tuple(found.values()), QUERY, tuple(found))
            )
    if len(reporting) == len(documents):
        raise InputError(f"{reported} names no relevant document of the corpus.")
    if absent := len(asked.keys() - queries.keys()) + len(relevant - documents.keys()):
        log.warning("Skipped %d queries and documents of %s that are not in the folder.", absent, reported.name)
    return [train, reporting]


def _by_id(
    path: Path, columns: Columns, needed: Collection[str], most: int, among: Collection[str] | None = None
) -> dict[str, str]:
    """The texts that are `needed` and an even sample of `most` others, in the order of the file."""
    kept = []

    def others() -> Iterator[tuple[int, str, str]]:
        for position, (place, row) in enumerate(columns.without_ignored(table_rows(path))):
            table = Table(path, [(place, row)])
            ids, texts = find_columns(row, _BEIR_IDS)[:1], find_columns(row, _BEIR_TEXTS)
            if not ids or len(texts) != 1:
                raise table.error(place, f"a row needs an _id and one text, and this has {list(row)}. See data.ignore.")
            texts = find_columns(row, ["title"]) + texts
            columns.roles |= {ids[0]: "id"} | dict.fromkeys(texts, "input")
            name, text = _plain_id(table.text(place, ids[0])), " ".join(table.text(place, x) for x in texts).strip()
            if name in needed:
                kept.append((position, name, text))
            elif among is None or name in among:
                yield position, name, text

    sampled = thinned(path, others(), max(most, 0), lambda entry: len(entry[2]))
    texts = {name: text for _, name, text in sorted(kept + sampled)}
    if len(texts) < len(kept + sampled) or "" in texts:
        raise InputError(f"Each row of {path} needs an _id of its own.")
    return texts


def _qrels(path: Path) -> dict[str, dict[str, float]]:
    """The grades of each query's relevant documents. Without a header, the score comes last."""
    (place, first), grades = next(rows := csv_cells(path, _QRELS)), defaultdict[str, dict[str, float]](dict)
    if len(names := find_columns(first, _QRELS)) < 3:
        if len(first) not in (3, 4):
            raise InputError(f"{path} needs the columns query-id, corpus-id and score.")
        rows = rows if number(first[-1]) is None else chain([(place, first)], rows)
    positions = [first.index(name) for name in names] if len(names) == 3 else [0, len(first) - 2, len(first) - 1]
    table = Table(path, ((x, {name: cells[n] for name, n in zip(_QRELS, positions, strict=True)}) for x, cells in rows))
    for place, grade in table.numbers("score").items():
        if grade and grade[0] > 0:
            grades[_plain_id(table[place]["query-id"])][_plain_id(table[place]["corpus-id"])] = grade[0]
    return grades


def _plain_id(written: str) -> str:
    """A spreadsheet or pandas may have made 1.0 of 1."""
    return re.sub(r"^(\d+)\.0$", r"\1", written.strip())
