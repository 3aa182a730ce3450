"""The folder that receives the bundle and the report."""

import json
import tempfile
from pathlib import Path

from slimgate.core.data.tokens import TOKENIZER_FILES
from slimgate.core.errors import InputError
from slimgate.core.export.bundle import MANIFEST, ONNX, WEIGHTS, Bundle
from slimgate.core.report import Report

REPORT = "report.json"
# The manifest goes first: it marks the folder as ours, and its hashes expose a mix of old and new.
_FILES = (MANIFEST, ONNX, WEIGHTS, *TOKENIZER_FILES, REPORT)


def check_output(folder: Path) -> None:
    """Refuse now what would fail, or destroy somebody's files, at the end of the run."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise InputError(f"Cannot write to the output folder {folder}: {error.strerror}.") from error
    ours = _our_files(folder)
    if foreign := [name for name in _FILES if (folder / name).exists() and name not in ours]:
        raise InputError(f"{folder / foreign[0]} is not from slimgate and would be overwritten. Choose another folder.")


def write_output(folder: Path, shipped: Bundle, report: Report) -> None:
    """All files are written before any replaces an earlier one. Other files in the folder stay."""
    check_output(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished-") as staging:
        shipped.save(Path(staging))
        Path(staging, REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
        for name in _FILES:
            if not Path(staging, name).exists():
                (folder / name).unlink(missing_ok=True)
        for name in _FILES:
            if Path(staging, name).exists():
                Path(staging, name).replace(folder / name)


def _our_files(folder: Path) -> set[str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return set()
    is_ours = isinstance(manifest, dict) and {"format_version", "architecture", "plan", "files"} <= manifest.keys()
    return {MANIFEST, REPORT, *manifest["files"]} if is_ours else set()
