"""The figures, which lie in figures.jsonl, and the tables of docs/results.md that are rendered from them.

After editing the figures by hand, as to delete a row's lines, run `python -m benchmarks.page`.
"""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slimgate.core.base.hardware import identify_hardware

ROOT = Path(__file__).parents[1]
FIGURES, PAGE = ROOT / "benchmarks" / "figures.jsonl", ROOT / "docs" / "results.md"
_SUMMARY = "In all, "

Cells = dict[str, Any]
Lines = Iterator[tuple[str, Cells]]  # What a row gives: the title of a section, and a line for its table.


def this_cpu() -> str:
    hardware = identify_hardware()
    features = [name for name in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if name in hardware.features]
    return ", ".join([hardware.cpu.split()[0].removesuffix("(R)"), f"{hardware.cores} cores", *features[-1:]])


def stamp(row: str) -> Cells:
    """Take it before the work, since the tree may change meanwhile."""
    commit, changes = (
        subprocess.check_output(["git", *arguments.split()], cwd=ROOT, text=True).strip()
        for arguments in ("rev-parse --short HEAD", "status --porcelain -- . :!docs :!benchmarks/figures.jsonl")
    )
    return {"row": row, "CPU": this_cpu(), "commit": commit + ("-dirty" if changes else "")}


def read_lines(title: str) -> list[Cells]:
    """Each has all the columns of its section, some of them empty."""
    lines = _read_figures().get(title, [])
    columns = dict.fromkeys(name for line in lines for name in line)
    return [{name: line.get(name, "") for name in columns} for line in lines]


def write_lines(title: str, lines: list[Cells], summary: str | None = None) -> None:
    filled = [{name: str(cell) for name, cell in line.items() if cell != ""} for line in lines]
    figures = _read_figures() | {title: filled}
    records = [{"section": section} | line for section in figures for line in figures[section]]
    FIGURES.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    PAGE.write_text(render({title: summary} if summary else {}), encoding="utf-8")


def render(summaries: dict[str, str]) -> str:
    """The page with every table made anew. Its paragraphs stay, but for the summaries that are given."""
    sections = _sections()
    for title, lines in _read_figures().items():
        paragraphs = [text for text in sections.get(title, "").split("\n\n") if text and not text.startswith("|")]
        if title in summaries:
            paragraphs = [text for text in paragraphs if not text.startswith(_SUMMARY)] + [_SUMMARY + summaries[title]]
        sections[title] = "\n\n".join([*paragraphs, table(lines)])
    return "\n\n## ".join(f"{title}\n\n{body}" for title, body in sections.items()) + "\n"


def _read_figures() -> dict[str, list[Cells]]:
    figures: dict[str, list[Cells]] = {}
    for line in map(json.loads, FIGURES.read_text(encoding="utf-8").splitlines()):
        figures.setdefault(line.pop("section"), []).append(line)
    return figures


def table(lines: list[Cells]) -> str:
    names = dict.fromkeys(name for line in lines for name in line)
    header = sorted(names, key=lambda name: name in ("row", "CPU", "commit"))
    rows = [header, ["---"] * len(header), *([line.get(x, "") for x in header] for line in lines)]
    return "\n".join(f"| {' | '.join(' '.join(str(x).replace('|', '/').split()) for x in row)} |" for row in rows)


def _sections() -> dict[str, str]:
    sections = PAGE.read_text(encoding="utf-8").rstrip().split("\n\n## ")
    return {title: body for title, _, body in (section.partition("\n\n") for section in sections)}


def number(cell: str) -> float:
    return float(cell.split()[0].rstrip("×%"))


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


if __name__ == "__main__":
    PAGE.write_text(render({}), encoding="utf-8")
