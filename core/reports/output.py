"""The folder that receives the bundle and the report."""

import fcntl
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.models.bundle import MANIFEST, OPTIONAL_FILES, WEIGHTS, Bundle
from slimgate.core.models.generation_files import STOCK_FILES
from slimgate.core.reports.report import Report
from slimgate.core.reports.report_page import GENERATOR, render_report

REPORT, REPORT_PAGE = "report.json", "report.html"
# The manifest goes first: it marks the folder as ours, and its hashes expose a mix of old and new.
_FILES = (MANIFEST, WEIGHTS, *OPTIONAL_FILES, REPORT, REPORT_PAGE)


def check_output(folder: Path, stock: bool = False) -> None:
    """Refuse now what would fail, or destroy somebody's files, at the end of the run."""
    check_writable(folder)
    ours = _our_files(folder)
    if foreign := [name for name in _FILES + STOCK_FILES * stock if (folder / name).exists() and name not in ours]:
        raise InputError(f"{folder / foreign[0]} is not from slimgate and would be overwritten. Choose another folder.")


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise InputError(f"Cannot write to the output folder {folder}: {error.strerror}.") from error


def write_output(folder: Path, shipped: Bundle | Path, report: Report | None) -> None:
    """`shipped` may be the folder of a stored bundle. Files move in once all are written; no other is touched."""
    (folder := folder.resolve()).mkdir(parents=True, exist_ok=True)
    staging = folder / ".slimgate-unfinished"
    with ExitStack() as cleanup:
        cleanup.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        fcntl.flock(handle, fcntl.LOCK_EX)  # On the folder itself, which leaves no lock file among the user's own.
        # Users have files of their own with the names of the stock ones.
        stock = shipped.spec.stock if isinstance(shipped, Bundle) else STOCK_FILES[0] in _our_files(shipped)
        check_output(folder, stock)
        files = _FILES + STOCK_FILES * (stock or STOCK_FILES[0] in _our_files(folder))
        shutil.rmtree(staging, ignore_errors=True)  # Left by a kill.
        staging.mkdir()
        cleanup.callback(shutil.rmtree, staging)
        if isinstance(shipped, Bundle):
            shipped.save(staging, report.history if report else ())
        else:
            for name in (name for name in _FILES + STOCK_FILES * stock if (shipped / name).exists()):
                shutil.copyfile(shipped / name, staging / name)
        if report:
            save_report(staging, report)
        written = [name for name in files if (staging / name).exists()]
        for name in written:
            with (staging / name).open("rb") as file:
                os.fsync(file.fileno())
        # The old report goes too, since no hash would expose it beside a new model.
        for name in {*files} - {*written} | {REPORT, REPORT_PAGE}:
            (folder / name).unlink(missing_ok=True)
        for name in written:
            (staging / name).replace(folder / name)


def save_report(folder: Path, report: Report) -> None:
    (folder / REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (folder / REPORT_PAGE).write_text(render_report(report), encoding="utf-8")


def read_report(folder: Path) -> Report:
    """Keys that a later release has added are passed over."""
    try:
        return Report.model_validate_json((folder / REPORT).read_bytes(), extra="ignore")
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / REPORT} is missing, or is not a report of slimgate.") from error


def _our_files(folder: Path) -> set[str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return set()
    if not isinstance(manifest, dict) or not {"format_version", "architecture", "plan", "files"} <= manifest.keys():
        return set()
    page = folder / REPORT_PAGE
    pages = [REPORT_PAGE] if page.is_file() and GENERATOR.encode() in page.read_bytes() else []
    return {MANIFEST, REPORT, *pages, *manifest["files"]}
