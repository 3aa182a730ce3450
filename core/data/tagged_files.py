"""Sentences with a tag for each word: a word or a sentence in each row, or plain text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.data.cells import Table
from slimgate.core.data.column_names import USUAL_TAGS, USUAL_WORDS, find_columns, words_of
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_lines
from slimgate.core.data.tables import TABLE_SUFFIXES, table_rows
from slimgate.core.data.text_files import check_truths, files_by_split, is_plain_text

ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")
_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_NO_WORD = re.compile(r"-DOCSTART-|# +\w[\w ]* = ")
_LOOKED_AT = 500  # Rows, which show whether a table has a word or a sentence in each.
_GLUED_TAG = re.compile(rf"[,;|/]({ENTITY_TAG.pattern})$")
_COUNTER = re.compile(r"\d+([-.]\d+)?")


def list_tagged(root: Path, columns: Columns) -> list[list[Sample]]:
    groups = files_by_split(root, columns, (*_CONLL_SUFFIXES, *TABLE_SUFFIXES, ".txt"))
    return check_truths(root, [[x for path in files for x in _read(path, columns)] for files in groups], "tags")


def _read(path: Path, columns: Columns) -> Iterator[Sample]:
    if (suffix := kind_of(path)) in (*_CONLL_SUFFIXES, ".txt", ".tsv"):
        lines = {number: line.strip() for number, line in enumerate(read_lines(path), start=1)}
        if suffix in _CONLL_SUFFIXES or _has_a_word_in_each_line(list(lines.values())):
            return _conll(path, lines, columns)
        if is_plain_text(path, columns):
            if 2 * sum(bool(_GLUED_TAG.search(line)) for line in lines.values()) > sum(map(bool, lines.values())):
                raise InputError(f"{path} has tags joined to its words. Put each word, a tab and its tag on a line.")
            return (Sample(f"{path.name}, line {n}", None, tuple(line.split())) for n, line in lines.items() if line)
    return _table(path, columns)


def _has_a_word_in_each_line(lines: list[str]) -> bool:
    """Most lines then hold an entity's tag, or as many fields with blank lines between the sentences."""
    rows = [_fields(line) for line in lines if line and not line.startswith("#")]
    rows_of_words = [row for row in rows if row[1:] and " " not in "".join(row[-2:])]
    _, alike = Counter(map(len, rows_of_words)).most_common(1)[0] if rows_of_words else (0, -1)
    tagged = sum(any(map(ENTITY_TAG.fullmatch, row)) for row in rows_of_words)
    has_gaps = 0 < lines.count("") < len(rows) - 1
    return 2 * tagged > len(rows) or (alike >= 0.8 * len(rows) and has_gaps)


def _fields(line: str) -> list[str]:
    return re.split(" *\t[\t ]*" if "\t" in line else " +", line)


def _conll(path: Path, lines: dict[int, str], columns: Columns) -> Iterator[Sample]:
    """A blank line ends a sentence. Without a header, the columns are called 1, 2 and so on."""
    rows = {number: _fields(line) for number, line in lines.items() if line and not _NO_WORD.match(line)}
    width = Counter(map(len, rows.values())).most_common(1)[0][0] if rows else 0
    rows = {number: cells for number, cells in rows.items() if len(cells) == width or not cells[0].startswith("#")}
    if odd := next((number for number, cells in rows.items() if len(cells) != width), None):
        raise InputError(f"{path}, line {odd} has {len(rows[odd])} columns, and most lines have {width}.")
    opening = iter(rows.values())
    first, second = next(opening, []), next(opening, [])
    is_untagged = any(map(ENTITY_TAG.fullmatch, second)) and not any(map(ENTITY_TAG.fullmatch, first))
    has_header = is_untagged or len(find_columns(first, [*USUAL_TAGS, *columns.known, "pos", "upos"])) > 1
    names = rows.pop(min(rows)) if has_header else [str(place + 1) for place in range(width)]
    table = Table(
        path, columns.without_ignored((f"line {n}", dict(zip(names, x, strict=True))) for n, x in rows.items())
    )
    gaps, sentence_of = 0, {}
    for number, line in lines.items():
        gaps += not line
        sentence_of[f"line {number}"] = str(gaps)
    word, tag = _word_and_tag(table, columns)
    return _sentences(table, word, tag, _sentence_ids(table) or sentence_of, columns)


def _word_and_tag(table: Table, columns: Columns) -> tuple[str, str | None]:
    """A column that is not named is told by its values."""
    word, tag = columns.choose("text_column", table, USUAL_WORDS), columns.choose("label_column", table, USUAL_TAGS)
    values = {column: table.distinct(column) - {"-", "_"} for column in table.columns}
    entities = [x for x in values if 2 * sum(bool(ENTITY_TAG.fullmatch(y)) for y in values[x]) > len(values[x])]
    words = [x for x in values if x not in (tag, *entities) and not all(map(_COUNTER.fullmatch, values[x]))]
    if not word:
        word = words[0] if words else "1"
        if rival := next((x for x in words[1:] if _are_likelier_words(values[x], values[word])), None):
            raise InputError(f"{table.path} may have its words in column {word} or {rival}. Set data.text_column.")
    others = [x for x in values if x != word and values[x] and (x in words or x != table.columns[0])]
    # CoNLL's own files have phrase chunks before the entities, and without entities the word first and its tag last.
    tags = [x for x in entities if not {"B-NP", "I-NP"} & values[x]] or entities
    if not tags:
        tags = others[-1:] if table.columns[:1] == [word] else others
    if not tag and tags[1:]:
        raise InputError(f"{table.path} may have its tags in column {' or '.join(tags)}. Set data.label_column.")
    return word, tag or next(iter(tags), None)


def _are_likelier_words(values: set[str], first: set[str]) -> bool:
    """Words vary more than tags and sentence ids do, and are not in capitals throughout as parts of speech are."""
    return len(values) > 2 * len(first) or ("".join(first).isupper() and not "".join(values).isupper())


def _table(path: Path, columns: Columns) -> Iterator[Sample]:
    table = Table(path, islice(columns.without_ignored(table_rows(path, columns.known)), _LOOKED_AT))
    tag = columns.choose("label_column", table, USUAL_TAGS)
    word = columns.choose("text_column", table, USUAL_WORDS) or columns.texts(table, tag, pairs=False)[0]
    if len(table) > 1 and all(table.entries(x, word) is None and len(table.text(x, word).split()) < 2 for x in table):
        table = Table(path, columns.without_ignored(table_rows(path, columns.known)))  # A sample would lose words.
        if not (sentence_of := _sentence_ids(table)):
            raise InputError(f"{table.path} has one word in each row. Add a column sentence_id that groups them.")
        yield from _sentences(table, word, tag, sentence_of, columns)
        return
    table = columns.read(path, plain_texts=False)
    tag = columns.choose("label_column", table, USUAL_TAGS)
    columns.settle(table, [word], [tag], lambda values: True)
    for place in table:
        words, tags = (_entries(table, place, column) if column else () for column in (word, tag))
        if tags and len(tags) != len(words):
            raise InputError(f"{table.path}, {place} has {len(words)} tokens and {len(tags)} tags.")
        if words:
            yield Sample(f"{table.path.name}, {place}", None, words, truth=tags)


def _sentence_ids(table: Table) -> dict[str, str]:
    """Of each row, if a column has them. Some files give an id only beside its sentence's first word."""
    sentence_of, current = {}, ""
    for column in [column for column in table.columns if {"sentence", "sent"} & {*words_of(column)}][:1]:
        for place in table:
            sentence_of[place] = current = table.text(place, column).strip() or current
    return sentence_of


def _sentences(
    table: Table, word: str, tag: str | None, sentence_of: dict[str, str], columns: Columns
) -> Iterator[Sample]:
    columns.settle(table, [word], [tag], lambda values: not tag)
    for _, group in groupby((place for place in table if table.text(place, word).strip()), sentence_of.get):
        places = list(group)
        words, tags = (tuple(table.text(x, column).strip() for x in places) if column else () for column in (word, tag))
        if "" in tags:
            raise table.error(places[tags.index("")], "this word has no tag.")
        yield Sample(f"{table.path.name}, {places[0]}", None, words, truth=tags)


def _entries(table: Table, place: str, column: str) -> tuple[str, ...]:
    entries = table.entries(place, column)
    return tuple(table.text(place, column).split() if entries is None else entries)
