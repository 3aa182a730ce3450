"""docs/results.md, which is the one store of the figures. A part rewrites its own rows or section, and no others."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"


class Page:
    def __init__(self) -> None:
        self._path = DOCS / "results.md"
        self._opening, *sections = self._path.read_text(encoding="utf-8").rstrip().split("\n\n## ")
        self._sections = {title: body for title, _, body in (section.partition("\n\n") for section in sections)}

    def rows(self, title: str) -> list[list[str]]:
        lines = [line for line in self._sections.get(title, "").splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]

    def set_row(self, title: str, row: dict[str, Any]) -> None:
        """In a section that is one table, whose rows are sorted by their first cell."""
        cells = list(map(str, row.values()))
        rows = {other[0]: other for other in [*self.rows(title), cells]}
        self.set_section(title, table(list(row), sorted(rows.values())))

    def set_section(self, title: str, body: str) -> None:
        self._sections[title] = body
        text = "".join(f"\n\n## {heading}\n\n{content}" for heading, content in self._sections.items())
        self._path.write_text(f"{self._opening}{text}\n", encoding="utf-8")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
