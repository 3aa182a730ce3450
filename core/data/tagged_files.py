"""Sentences with a tag for each word: a word or a sentence in each row, or plain text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, groupby, islice, pairwise, takewhile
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
# These are searched for in the words of a column's name.
_SENTENCE_ID = re.compile(r"\b(sent(ence)?(id)?|sid)\b")
_DOCUMENT_ID = re.compile(r"^(doc(ument)?|article|paragraph|file) ?(id|idx|index|no|number|name)?$")
_POSITION = re.compile(r"\b(position|pos|word|token|offset|start|end|(with)?in sent(ence)?)\b")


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
    rows_of_words = [row for row in rows if len(row) > 1 and " " not in "".join(row[-2:])]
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
    has_header = _is_header(list(rows.values()), columns)
    names = rows.pop(min(rows)) if has_header else [str(place + 1) for place in range(width)]
    table = Table(
        path, columns.without_ignored((f"line {n}", dict(zip(names, x, strict=True))) for n, x in rows.items())
    )
    after_gaps = {f"line {b}" for a, b in pairwise(rows) if not all(lines[number] for number in range(a, b))}
    word, tag = _word_and_tag(table, columns)
    return _sentences(table, word, tag, _sentence_starts(table, word, after_gaps), columns)


def _is_header(rows: list[list[str]], columns: Columns) -> bool:
    """The first row is one if it has two known names, or stands above a column of entity tags and has none there."""
    known = find_columns(rows[0] if rows else [], [*USUAL_TAGS, *columns.known, "pos", "upos"])
    for name, *below in zip(*rows, strict=True):
        are_tags = below and all(map(ENTITY_TAG.fullmatch, below)) and (known or set(below) != {"O"})
        if are_tags and not any(map(ENTITY_TAG.fullmatch, rows[0])) and len(name) > 1:
            return True
    return len(known) > 1


def _word_and_tag(table: Table, columns: Columns) -> tuple[str, str | None]:
    """A column that is not named is told by its values."""
    word, tag = columns.choose("text_column", table, USUAL_WORDS), columns.choose("label_column", table, USUAL_TAGS)
    values = {column: table.distinct(column) - {"-", "_"} for column in table.columns}
    entities = [x for x in values if 2 * sum(bool(ENTITY_TAG.fullmatch(y)) for y in values[x]) > len(values[x])]
    words = [x for x in values if x not in (tag, *entities) and not all(map(_COUNTER.fullmatch, values[x]))]
    if len(words) > 1 and len(values) > 2 and _are_ids([table.text(place, words[0]) for place in table]):
        del words[0]
    if not word:
        word = words[0] if words else "1"
        if rival := next((x for x in words[1:] if _are_likelier_words(values[x], values[word])), None):
            raise InputError(f"{table.path} may have its words in column {word} or {rival}. Set data.text_column.")
    others = [x for x in values if x != word and values[x] and (x in words or x != table.columns[0])]
    # CoNLL's own files have phrase chunks before the entities, and without entities the word first and its tag last.
    tags = [x for x in entities if not {"B-NP", "I-NP"} & values[x]] or entities
    if not tags:
        tags = others[-1:] if table.columns[:1] == [word] else others
    if not tag and len(tags) > 1:
        raise InputError(f"{table.path} may have its tags in column {' or '.join(tags)}. Set data.label_column.")
    return word, tag or next(iter(tags), None)


def _are_likelier_words(values: set[str], first: set[str]) -> bool:
    """Words vary more than tags and sentence ids do, and are not in capitals throughout as parts of speech are."""
    return len(values) > 2 * len(first) or ("".join(first).isupper() and not "".join(values).isupper())


def _table(path: Path, columns: Columns) -> Iterator[Sample]:
    table = Table(path, islice(columns.without_ignored(table_rows(path, columns.known)), _LOOKED_AT))
    tag = columns.choose("label_column", table, USUAL_TAGS)
    word = columns.choose("text_column", table, USUAL_WORDS) or columns.texts(table, tag, pairs=False)[0]
    if _has_a_word_in_each_row(table, word, tag):
        table = Table(path, columns.without_ignored(table_rows(path, columns.known)))  # A sample would lose words.
        if not (starts := _sentence_starts(table, word, set())):
            raise InputError(f"{table.path} has one word in each row. Add a column sentence_id that groups them.")
        yield from _sentences(table, word, tag, starts, columns)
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


def _has_a_word_in_each_row(table: Table, word: str, tag: str | None) -> bool:
    """Where the rows are grouped into sentences, a few words may hold a space, as `New York` does."""

    def singles(column: str) -> int:
        return sum(table.entries(x, column) is None and len(table.text(x, column).split()) < 2 for x in table)

    if singles(word) == len(table):
        return len(table) > 1
    has_single_tags = not tag or singles(tag) == len(table)
    return (
        2 * singles(word) >= len(table)
        and has_single_tags
        and 0 < len(_sentence_starts(table, word, set())) < len(table)
    )


def _sentence_starts(table: Table, word: str, after_gaps: set[str]) -> set[str]:
    """The rows that begin a sentence, or none if nothing shows them."""
    names = {column: " ".join(words_of(column)) for column in table.columns if column != word}

    def cells(column: str) -> list[str]:
        return [table.text(place, column).strip() for place in table]

    def changes(column: str) -> set[str]:
        """Some files give an id only beside its sentence's first word."""
        given = ((place, cell) for place, cell in zip(table, cells(column), strict=True) if cell)
        return {next(run)[0] for _, run in groupby(given, lambda entry: entry[1])}

    ids = [column for column, name in names.items() if _SENTENCE_ID.search(name) and not _POSITION.search(name)]
    starts = after_gaps.union(*map(changes, ids))
    # Failing those, a column before the words may count them from the start of each sentence, or hold ids.
    for column in [] if starts else takewhile(lambda column: column != word, table.columns):
        if names[column] in ("", "id") or _POSITION.search(names[column]):
            if _are_positions(values := cells(column)):
                starts |= {place for place, value in zip(table, values, strict=True) if value == values[0]}
            elif _are_ids(values):
                starts |= changes(column)
    documents = [column for column, name in names.items() if starts and _DOCUMENT_ID.search(name)]
    return starts.union(*map(changes, documents))


def _are_positions(cells: list[str]) -> bool:
    """They count up, and start again at least once."""
    steps = list(pairwise(map(int, cells))) if all(map(str.isdecimal, cells)) else []
    return any(b < a for a, b in steps) and all(b in (a + 1, int(cells[0])) for a, b in steps)


def _are_ids(cells: list[str]) -> bool:
    """Each has a digit, and they stand in runs."""
    return all(re.search(r"\d", cell) for cell in cells) and 4 * len(list(groupby(cells))) <= 3 * len(cells)


def _sentences(table: Table, word: str, tag: str | None, starts: set[str], columns: Columns) -> Iterator[Sample]:
    columns.settle(table, [word], [tag], lambda values: not tag)
    sentence_of = dict(zip(table, accumulate(place in starts for place in table), strict=True))
    for _, group in groupby((place for place in table if table.text(place, word).strip()), sentence_of.get):
        places = list(group)
        words, tags = (tuple(table.text(x, column).strip() for x in places) if column else () for column in (word, tag))
        if "" in tags:
            raise table.error(places[tags.index("")], "this word has no tag.")
        yield Sample(f"{table.path.name}, {places[0]}", None, words, truth=tags)


def _entries(table: Table, place: str, column: str) -> tuple[str, ...]:
    entries = table.entries(place, column)
    return tuple(table.text(place, column).split() if entries is None else entries)
