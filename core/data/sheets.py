"""Tables that are rows of cells under a header, which a title may precede: CSV, TSV and Excel files."""

import csv
import re
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from slimgate.core.base.errors import InputError
from slimgate.core.data.column_names import USUAL_LABELS, find_columns
from slimgate.core.data.lines import LONGEST_LINE, kind_of, read_lines
from slimgate.core.data.split_names import split_of

Cells = Iterator[tuple[str, list[str]]]  # The header and then each row, with its place in the file, such as "line 3".

_TITLE_LINES, _OPENING_LINES, _OPENING_CHARACTERS = 10, 30, 100_000
_NO_SEPARATOR = "\x1f"  # That of a CSV file with one column, whose texts may hold all the others.
# The sniffer is off, since it takes the rows above an uneven one for a title and drops them.
_READ_CSV = """FROM read_csv($path, auto_detect = false, header = false, columns = $columns, delim = $separator,
    quote = $quote, escape = $quote, null_padding = true, nullstr = $never, parallel = false,
    max_line_size = $longest)"""
_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}


class Header(NamedTuple):
    names: list[str]
    line: int
    separator: str
    is_steady: bool = False  # Most of the next rows are split too, and into no more cells.


def find_header(path: Path, known: Collection[str]) -> Header:
    """Split by the separator that sets a known name apart or, failing that, gives the most columns."""
    opening = "".join(line[:_OPENING_CHARACTERS] for line in islice(read_lines(path), _OPENING_LINES))
    lines, readings = opening[:_OPENING_CHARACTERS].split("\n"), []
    for separator in ("\t" if kind_of(path) == ".tsv" else _NO_SEPARATOR, "\t", ",", ";", "|"):
        # A space before a quote moves into the cell, where it still shows how the line is spaced.
        spaced = (line.replace(f'{separator} "', f'{separator}" ') + "\n" for line in lines)
        reader = csv.reader(spaced, delimiter=separator)
        if rows := [Header(cells, reader.line_num, separator) for cells in reader if any(map(str.strip, cells))]:
            header, *below = rows[_header_place([row.names for row in rows], known) :]
            fitting = sum(len(row.names) > 1 and _filled(row.names) <= len(header.names) for row in below)
            readings.append(header._replace(is_steady=2 * fitting > len(below)))

    def merit(header: Header) -> tuple[bool, bool, int, int]:
        return bool(find_columns(header.names, known)), not _is_prose(header.names), -header.line, len(header.names)

    header = max(readings, key=merit, default=Header([], 0, _NO_SEPARATOR))
    if len(opening) >= _OPENING_CHARACTERS and header.line in (0, len(lines)):
        raise InputError(f"{path} has no header that ends within its first {_OPENING_CHARACTERS:,} characters.")
    return header


def csv_cells(path: Path, known: Collection[str]) -> Cells:
    import duckdb  # Only CSV files should wait for this import.

    header = find_header(path, known)
    # DuckDB reads a copy in UTF-8 of what follows the header. Blank lines stay in it, so that lines can be counted.
    with tempfile.NamedTemporaryFile("w+", encoding="utf-8") as body, duckdb.connect(config=_OFFLINE) as database:
        body.writelines(chain("\n" * header.line, islice(read_lines(path), header.line, None)))
        body.seek(0)
        quote = "" if header.separator != "," and _has_plain_quotes(body, header.separator, len(header.names)) else '"'
        body.seek(0)
        numbers = (number for number, line in enumerate(body, start=1) if line != "\n")
        columns = {str(place): "VARCHAR" for place in range(len(header.names) + 2)}
        given = {"path": body.name, "separator": header.separator, "quote": quote, "longest": LONGEST_LINE}
        # A header may have a space after each comma, as in `text, label`.
        is_spaced = any(header.names[1:]) and _is_prose(header.names)
        yield f"line {header.line}", header.names
        shortest, longest, cut = _filled(header.names), 0, ""
        try:
            database.execute(_READ_CSV, given | {"columns": columns, "never": "\0"})
            for row in chain.from_iterable(iter(lambda: database.fetchmany(256), [])):
                cells = [cell for cell in row if cell is not None]
                line_breaks = len(re.findall("\n+", " ".join(cells)))
                place = f"line {next(islice(numbers, line_breaks, None), '?')}"
                if is_spaced:
                    cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
                elif header.separator in ",;" and longest < _cut_length(cells) <= len(header.names):
                    longest, cut = _cut_length(cells), place
                # Where rows may end early, one that a text's own comma has cut still fits under the header.
                if any(map(str.strip, cells)) and longest > (shortest := min(shortest, len(cells))):
                    raise InputError(
                        f"{path}, {cut} may have more cells than other rows, or a text with `{header.separator}` "
                        "in it. Quote such texts, or give all rows as many cells."
                    )
                yield place, cells
        except duckdb.Error as error:
            told = [line for line in str(error).partition("Possible ")[0].splitlines() if line.strip()]
            raise InputError(f"{path}, line {told[0].rpartition(' ')[2]}: {told[-1][:200]}") from error
        if unread := next(numbers, None):
            raise InputError(f"{path}, line {unread}: a quote opens a cell, and none closes it.")


def _has_plain_quotes(lines: Iterable[str], separator: str, width: int) -> bool:
    """So it is in most tab-separated files, where two stray quotes must not swallow the rows between them."""
    mark = re.escape(separator)
    text_after_quote = re.compile(rf'(?:^|{mark})"[^"{mark}]+" *[^"\s{mark}]')  # No writer that quotes gives this.
    half_quoted = re.compile(rf'(?:^|{mark}) ?"(?!(?:[^"{mark}]|"")*+" *(?:{mark}|$))')
    counts, quotes, is_half_quoted, hides_rows, all_fit = set(), 0, False, False, True
    for line in filter(str.strip, lines):
        if '"' in line and text_after_quote.search(line):
            return True
        is_half_quoted = is_half_quoted or ('"' in line and bool(half_quoted.search(line)))
        counts.add(line.count(separator))
        all_fit = all_fit and separator in line and line.rstrip().count(separator) < width
        # An odd number of quotes leaves a cell open across a line break.
        parts = line.split('"')
        hides_rows = hides_rows or (quotes % 2 == 1 and separator in parts[0])
        quotes += len(parts) - 1
        hides_rows = hides_rows or (quotes % 2 == 1 and separator in parts[-1])
    lines_are_rows = (len(counts) == 1 and max(counts) >= width - 1) or (all_fit and hides_rows)
    return quotes == 1 or (separator in "\t|" and is_half_quoted and lines_are_rows)


def _cut_length(cells: list[str]) -> int:
    """Of a row with a cell that begins with a space, as the rest of a sentence does. That of any other row is 0."""
    return _filled(cells) if any(cell.startswith(" ") and cell.strip() for cell in cells[1:]) else 0


def _filled(cells: list[str]) -> int:
    """How many there are up to the last that is not blank."""
    return max((place for place, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def excel_cells(path: Path, known: Collection[str]) -> Cells:
    import openpyxl  # Only Excel files should wait for this import.

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet, *others = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            if splits := [other.title for other in others if split_of(other.title)]:
                raise ValueError(f"its sheet {splits[0]} looks like a split. Save each split in a file of its own.")
            sheet.reset_dimensions()  # Some programs write wrong ones.
            texts = (["" if value is None else str(value) for value in row] for row in sheet.values)
            rows = ((f"row {number}", cells) for number, cells in enumerate(texts, 1) if any(map(str.strip, cells)))
            opening = list(islice(rows, _TITLE_LINES))
            yield from chain(opening[_header_place([cells for _, cells in opening], known) :], rows)
    except (KeyError, OSError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _header_place(rows: list[list[str]], known: Collection[str]) -> int:
    """The last of the opening rows above which there are only titles. Only known names tell it from a row of texts."""

    def is_title(cells: list[str], header: list[str]) -> bool:
        in_header, in_title = (len(find_columns(row, known)) * (len(row) > 1) for row in (header, cells))
        if sum(bool(cell.strip()) for cell in cells) == 1:
            return in_header > 0
        looks_different = len(cells) != len(header) or (_is_prose(cells) and not _is_prose(header))
        return in_header > in_title and (looks_different or in_header > 1 > in_title)

    if rows and _filled(rows[0]) == 1 and find_columns(rows[0], known) and not find_columns(rows[0], USUAL_LABELS):
        return int(any(len(find_columns(row, known)) > 1 for row in rows[1:2]))  # It heads a lone column of texts.
    places = range(min(len(rows), _TITLE_LINES))
    return max((place for place in places if all(is_title(above, rows[place]) for above in rows[:place])), default=0)


def _is_prose(cells: list[str]) -> bool:
    """Whether the cells look like a sentence that was split at its commas, after which come spaces."""
    return all(cell.startswith(" ") for cell in cells[1:] if cell.strip())
