"""A table in memory, and its cells as texts, lists and numbers."""

import ast
import functools
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError

_TRUTH = {"true": "1", "false": "0"}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{others} '\u2019\xa0\u202f]\d{{3}})+([{mark}]\d*)?")
    for mark, others in (".,", ",.")
}
# NumPy puts no commas between items, and `array(..., dtype=...)` around an inner list.
_PRINTED = re.compile(
    r"""array(?=\()|,\s*dtype=[^)]*|(?P<item>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+)(?P<gap>\s+(?=['"\w.+-]))?"""
)


class Table(dict[str, dict[str, Any]]):
    """Each row's values by column, under its place in the file."""

    def __init__(self, path: Path, rows: Iterable[tuple[str, dict[str, Any]]]) -> None:
        super().__init__(rows)
        self.path = path

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.values() for column in row))

    def error(self, place: str, fault: str) -> InputError:
        return InputError(f"{self.path}, {place}: {fault}")

    def distinct(self, column: str) -> set[str]:
        """What is written in a column of any kind, without blanks."""
        return {str(row[column]).strip() for row in self.values() if row.get(column) is not None} - {""}

    def text(self, place: str, column: str) -> str:
        return self._as_text(self[place].get(column), place, column)

    def entries(self, place: str, column: str) -> list[str] | None:
        """Gives the entries of a cell that holds a list."""
        if not isinstance(value := literal(self[place].get(column)), list):
            return None
        if ... in value:
            raise self.error(place, f"the list in {column} was shortened when it was saved. Save it as JSONL.")
        return [self._as_text(entry, place, column) for entry in value]

    def numbers(self, column: str) -> dict[str, tuple[float, ...]]:
        """Reads the numbers of each row.

        Whether `1,250` has decimals or thousands is shown by the rest of its column.
        """
        written = {place: self.entries(place, column) or [self.text(place, column)] for place in self}
        readings = {text: number_readings(text) for texts in written.values() for text in texts if text.strip()}
        shown = {mark for found in readings.values() if len(found) == 1 for mark in found}
        # Where nothing shows it, 1.250 has decimals beside 5, and may have thousands beside 980.
        wholes = [abs(found["."]) for text, found in readings.items() if found and not re.search("[.,]", text)]
        points = [abs(found["."]) for text, found in readings.items() if "." in text and len(found) == 2]
        doubts_points = not shown and points and max(wholes, default=0) >= min(100, 10 * min(points))

        def read(text: str, place: str) -> float:
            if not (found := readings[text]):
                raise self.error(place, f"the column {column} must hold a number, not {text[:40]!r}.")
            if len(shown) != 1 and len(set(found.values())) > 1:
                both = f"{text} may be {found['.']:g} or {found[',']:g}."
                if "," in text:
                    raise self.error(place, f"{both} Write it without a comma.")
                if doubts_points and isinstance(self[place][column], str):
                    raise self.error(place, f"{both} Write thousands without a point, or decimals with a fourth digit.")
            return found[","] if shown == {","} or "." not in found else found["."]

        return {place: tuple(read(text, place) for text in texts if text.strip()) for place, texts in written.items()}

    def _as_text(self, value: Any, place: str, column: str) -> str:
        if isinstance(value, list | dict | bytes):
            raise self.error(place, f"the column {column} must hold one text or number, not a {type(value).__name__}.")
        text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
        if re.search("[\ud800-\udfff]", text):
            raise self.error(place, f"the column {column} holds half of a Unicode surrogate pair.")
        return text


def literal(value: Any) -> Any:
    """Reads a list or a dict that stands in a CSV cell as Python, JSON or NumPy prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_PRINTED.sub(_as_python, value.strip()))
    return value


def _as_python(found: re.Match[str]) -> str:
    if not found["item"]:
        return ""
    return found["item"] + "," if found["gap"] else found["item"]


def number_readings(written: str) -> dict[str, float]:
    """Its value with a point as the decimal mark and with a comma, where it has one."""
    written, found = written.strip().lower().replace("\N{MINUS SIGN}", "-"), {}
    for mark, other in (".,", ",."):
        plain = re.sub(rf"[^-\d{mark}]", "", written) if _GROUPED[mark].fullmatch(written) else written
        with suppress(ValueError):
            if other not in plain and math.isfinite(value := float(_TRUTH.get(plain, plain).replace(mark, "."))):
                found[mark] = value
    return found


def number(written: str) -> float | None:
    """Reads a number, only to tell what kind of column this is. Of two readings, it is the one with decimals."""
    return min(number_readings(written).values(), key=abs, default=None)
