"""Sentences with a tag for each word: CoNLL columns, tables of tokens and tags, or plain text."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.data.column_names import find_columns
from slimgate.core.data.columns import Columns, cell, header, listed
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_text
from slimgate.core.data.tables import TABLE_SUFFIXES
from slimgate.core.data.text_files import check_truths, files_by_split, refuse_named_columns

ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")
_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_EITHER_SUFFIXES = (".txt", ".tsv")
_USUAL_WORDS, _USUAL_TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels", "ner", "label")
_NO_WORD = re.compile(r"-DOCSTART-|# +\w[\w ]* = ")


def list_tagged(root: Path, columns: Columns) -> list[list[Sample]]:
    groups = columns.shared_out(files_by_split(root, (*_CONLL_SUFFIXES, *TABLE_SUFFIXES, ".txt")))
    return check_truths(root, [[x for path in files for x in _read(path, columns)] for files in groups], "tags")


def _read(path: Path, columns: Columns) -> Iterator[Sample]:
    if (suffix := kind_of(path)) in (*_CONLL_SUFFIXES, *_EITHER_SUFFIXES):
        lines = [(n, line.strip()) for n, line in enumerate(read_text(path).split("\n"), start=1)]
        tagged = [bool(ENTITY_TAG.fullmatch(line.split()[-1])) for _, line in lines if line]
        has_header = suffix == ".tsv" and find_columns(lines[0][1].split("\t"), _USUAL_WORDS)
        if suffix in _CONLL_SUFFIXES or (2 * sum(tagged) > len(tagged) and not has_header):
            refuse_named_columns(path, columns)
            return _conll(path, lines)
        if suffix == ".txt":
            refuse_named_columns(path, columns)
            return (Sample(f"{path.name}, line {n}", None, _words(line)) for n, line in lines if line)
    return _table(path, columns)


def _conll(path: Path, lines: list[tuple[int, str]]) -> Iterator[Sample]:
    """The word is in the first column and its tag in the last. A blank line ends a sentence."""
    rows = [
        (n, re.split(" *\t[\t ]*" if "\t" in x else " +", x) if x else []) for n, x in lines if not _NO_WORD.match(x)
    ]
    (width, _), *_ = Counter(len(cells) for _, cells in rows if cells).most_common(1) or [(0, 0)]
    rows = [(n, cells) for n, cells in rows if len(cells) in (0, width) or not cells[0].startswith("#")]
    for _, group in itertools.groupby(rows, lambda row: bool(row[1])):
        if sentence := [row for row in group if row[1]]:
            if odd := next(((n, cells) for n, cells in sentence if len(cells) != width), None):
                raise InputError(f"{path}, line {odd[0]} has {len(odd[1])} columns, and most lines have {width}.")
            words, tags = (tuple(cells[place] for _, cells in sentence) for place in (0, -1))
            yield Sample(f"{path.name}, line {sentence[0][0]}", None, words, truth=tags if width > 1 else ())


def _table(path: Path, columns: Columns) -> Iterator[Sample]:
    names = header(table := columns.read(path, plain_texts=False))
    tagged = columns.score(path, names, _USUAL_TAGS)
    usual = [] if columns.config.text_column else find_columns(names, _USUAL_WORDS)
    text, *_ = usual or columns.texts(path, names, tagged, pairs=False)
    for place, row in table.items():
        words, tags = (_entries(row, column, f"{path}, {place}") for column in (text, tagged))
        if tags and len(tags) != len(words):
            raise InputError(f"{path}, {place} has {len(words)} tokens and {len(tags)} tags.")
        if words:
            yield Sample(f"{path.name}, {place}", None, words, truth=tags)


def _entries(row: dict[str, Any], column: str | None, where: str) -> tuple[str, ...]:
    if column is None:
        return ()
    entries = listed(row, column, where)
    return _words(cell(row, column, where)) if entries is None else tuple(entries)


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())
