"""docs/results.md, which is the one store of the figures. A row replaces its own lines in the tables, and no others."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slimgate.core.base.hardware import identify_hardware

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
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
        for arguments in ("rev-parse --short HEAD", "status --porcelain -- . :!docs")
    )
    return {"row": row, "CPU": this_cpu(), "commit": commit + ("-dirty" if changes else "")}


def read_lines(title: str) -> list[Cells]:
    rows = [line.split("|")[1:-1] for line in _sections().get(title, "").splitlines() if line.startswith("|")]
    return [{name.strip(): cell.strip() for name, cell in zip(rows[0], row, strict=True)} for row in rows[2:]]


def write_lines(title: str, lines: list[Cells], summary: str | None = None) -> None:
    """The section's other paragraphs stay."""
    sections = _sections()
    prose = [text for text in sections.get(title, "").split("\n\n") if text and not text.startswith(("|", _SUMMARY))]
    sections[title] = "\n\n".join([*prose, *([_SUMMARY + summary] if summary else []), table(lines)])
    PAGE.write_text("\n\n## ".join(f"{name}\n\n{body}" for name, body in sections.items()) + "\n", encoding="utf-8")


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
