"""Tables that are rows of cells under a header, which a title may precede: CSV, TSV and Excel files."""

import csv
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.column_names import KNOWN_COLUMNS, simplify
from slimgate.core.data.lines import LONGEST_CELL, read_lines

Rows = Iterator[tuple[str, dict[str, Any]]]  # Each one's place in the file, such as "line 3", and its values by column.
_Cells = Iterator[tuple[str, list[str]]]

_TITLE_LINES = 10


def csv_rows(path: Path) -> Rows:
    lines = read_lines(path, quiet=True)
    delimiter = _delimiter(list(islice(filter(str.strip, lines), _TITLE_LINES)))
    return _under_header(path, _cells(path, delimiter, csv.QUOTE_MINIMAL))


def tsv_rows(path: Path) -> Rows:
    """In most TSV files quotes are plain characters, and two stray ones must not swallow the rows between them."""
    counts: dict[Literal[0, 3], int] = {}
    if any('"' in line for line in read_lines(path, quiet=True)):
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            with suppress(InputError):
                counts[quoting] = sum(1 for _ in _under_header(path, _cells(path, "\t", quoting, True), quiet=True))
    return _under_header(path, _cells(path, "\t", max(counts, key=counts.__getitem__, default=csv.QUOTE_NONE)))


def excel_rows(path: Path) -> Rows:
    return _under_header(path, _excel_cells(path), ragged=True)


def _delimiter(lines: list[str]) -> str:
    """That of the header, with its words blanked: texts and names are full of punctuation that misleads a sniffer."""
    from clevercsv import Detector  # Only CSV files should wait for this import.

    headers = [line for line in lines if _known(re.split('[,;\t"]', line))]
    # After a title's commas come spaces.
    header = next((line for line in headers if re.search(r"[,;\t](?! )", line)), (headers or lines or [""])[0])
    blanked = re.sub('("[^"]*"|[^,;\t])+', "a", header.rstrip("\n"))
    dialect = Detector().detect(blanked, [",", ";", "\t"], method="consistency")
    return (dialect and dialect.delimiter) or ","


def _cells(path: Path, delimiter: str, quoting: Literal[0, 3], quiet: bool = False) -> _Cells:
    reader = csv.reader(read_lines(path, quiet), delimiter=delimiter, quoting=quoting, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    try:
        yield from ((f"line {reader.line_num}", cells) for cells in reader if any(map(str.strip, cells)))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error


def _excel_cells(path: Path) -> _Cells:
    import openpyxl  # Only Excel files should wait for this import.

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet, *others = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            if others:
                log.info("Of the sheets of %s, the first is read: %s.", path.name, sheet.title)
            sheet.reset_dimensions()  # Some programs write wrong ones.
            for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                cells = ["" if value is None else str(value) for value in values]
                if filled := [place for place, text in enumerate(cells) if text.strip()]:
                    yield f"row {number}", cells[: filled[-1] + 1]
    except (KeyError, OSError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _under_header(path: Path, rows: _Cells, ragged: bool = False, quiet: bool = False) -> Rows:
    """In a `ragged` table, a row ends with its last value."""
    opening = list(islice(rows, _TITLE_LINES))
    starts = [n for n, (_, cells) in enumerate(opening) if all(_is_title(x, cells) for _, x in opening[:n])]
    if (start := max(starts, default=0)) and not quiet:
        log.info("The header of %s is in %s, and what stands above is taken for a title.", path.name, opening[start][0])
    (place, header), *first = opening[start:] or [("", [])]
    if repeated := [name for name, count in Counter(map(simplify, header)).items() if name and count > 1]:
        raise InputError(f"{path}, {place}: the column {repeated[0]} is named twice.")
    for place, cells in chain(first, rows):
        if len(cells) != len(header):
            if not ragged or len(cells) > len(header):
                raise InputError(f"{path}, {place}: {len(cells)} values stand under {len(header)} column names.")
            cells += [""] * (len(header) - len(cells))
        yield place, dict(zip(header, cells, strict=True))


def _is_title(cells: list[str], header: list[str]) -> bool:
    """Only known names tell a header from a row of texts."""
    filled = [cell for cell in cells if cell.strip()]
    if not _known(header) or len(filled) == 1:
        return bool(_known(header))
    is_prose = all(cell.startswith(" ") for cell in filled[1:]) and not header[1].startswith(" ")
    return _known(header) > _known(cells) and (
        is_prose or len(cells) != len(header) or _known(header) > 1 > _known(cells)
    )


def _known(cells: list[str]) -> int:
    return len(KNOWN_COLUMNS.intersection(map(simplify, cells))) if len(cells) > 1 else 0
