"""The folder that receives the bundle and the report."""

import json
import tempfile
from pathlib import Path

from slimgate.core.errors import InputError
from slimgate.core.export.bundle import MANIFEST, ONNX, WEIGHTS, Bundle
from slimgate.core.report import Report

REPORT = "report.json"
_FILES = (ONNX, WEIGHTS, MANIFEST, REPORT)


def check_output(folder: Path) -> None:
    """Refuse now what would fail, or destroy somebody's files, at the end of the run."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise InputError(f"Cannot write to the output folder {folder}: {error.strerror}.") from error
    present = [name for name in _FILES if (folder / name).exists()]
    if present and not _holds_bundle(folder):
        raise InputError(f"{folder / present[0]} is not from slimgate and would be overwritten. Choose another folder.")


def write_output(folder: Path, shipped: Bundle, report: Report) -> None:
    """All files are written before any replaces an earlier one. Other files in the folder stay."""
    check_output(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished-") as staging:
        shipped.save(Path(staging))
        Path(staging, REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
        # The manifest goes first: it marks the folder as ours, and its hashes expose a mix of old and new.
        for name in (MANIFEST, ONNX, WEIGHTS, REPORT):
            Path(staging, name).replace(folder / name)


def _holds_bundle(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and {"format_version", "architecture", "plan"} <= manifest.keys()
