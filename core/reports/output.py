"""The folder that receives the bundle and the report."""

import hashlib
import json
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file
from slimgate.core.models.bundle import OPTIONAL_FILES, WEIGHTS, Bundle
from slimgate.core.models.generation_files import STOCK_FILES
from slimgate.core.models.manifest_file import MANIFEST
from slimgate.core.reports.report import Report
from slimgate.core.reports.report_page import GENERATOR, render_report
from slimgate.core.reports.swap import is_swap_link, staging_in, swap

REPORT, REPORT_PAGE = "report.json", "report.html"
# The manifest is first, as it says which of the others are slimgate's.
_FILES = (MANIFEST, WEIGHTS, *OPTIONAL_FILES, REPORT, REPORT_PAGE)
# The manifest has the hashes of the model's files. Those of the manifest and the reports are on the page's last line.
_SEAL = re.compile(rb"\n<!-- sha256 (\{[^\n]*\}) -->\n")
_EARLIER_STAGING = ".slimgate-unfinished"  # Earlier releases moved the files in from here, one by one.


def check_output(folder: Path, stock: bool = False) -> None:
    """Refuse now what would fail, or destroy somebody's files, at the end of the run."""
    check_writable(folder)
    _refuse_foreign_files(folder, _our_files(folder), stock)


def _refuse_foreign_files(folder: Path, ours: set[str], stock: bool) -> None:
    for name in _FILES + STOCK_FILES * stock:
        path = folder / name
        is_taken = path.exists() or (path.is_symlink() and not is_swap_link(path))
        if is_taken and name not in ours:
            raise InputError(
                f"{path} is not from slimgate, or has been changed since, and would be overwritten. "
                "Move it away, or choose another folder."
            )


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise InputError(f"Cannot write to the output folder {folder}: {error.strerror}.") from error


def write_output(folder: Path, shipped: Bundle | Path, report: Report | None) -> None:
    """`shipped` may be the folder of a stored bundle. At every moment the whole old bundle or the new one is there."""
    folder = folder.resolve()
    check_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with staging_in(folder) as staging:
        if isinstance(shipped, Bundle):
            shipped.save(staging, report.history if report else (), report.origin if report else None)
        else:
            _copy_bundle(shipped, staging)
        if report:
            save_report(staging, report)
            _seal_page(staging)

        # Only now, since the user may have put a file there while ours were written.
        ours, written = _our_files(folder), {path.name for path in staging.iterdir()}
        _refuse_foreign_files(folder, ours, stock=STOCK_FILES[0] in written)
        swap(folder, [name for name in _FILES + STOCK_FILES if name in ours | written])
        shutil.rmtree(folder / _EARLIER_STAGING, ignore_errors=True)


def _copy_bundle(source: Path, target: Path) -> None:
    # Users have files of their own with the names of the stock ones.
    listed = _listed_hashes(source) or {}
    for name in [*_FILES, *(name for name in STOCK_FILES if name in listed)]:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _seal_page(folder: Path) -> None:
    hashes = {name: hash_file(folder / name) for name in (MANIFEST, REPORT, REPORT_PAGE)}
    with (folder / REPORT_PAGE).open("a", encoding="utf-8") as page:
        page.write(f"\n<!-- sha256 {json.dumps(hashes)} -->\n")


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
    """Lists the files that slimgate has written and nobody has changed since."""
    listed = _listed_hashes(folder)
    if listed is None:
        return set()
    ours = _our_descriptions(folder)
    for name in set(_FILES + STOCK_FILES) & listed.keys():
        # An earlier release that was killed has left the listed file in its staging folder, and the one before here.
        if any(_has_hash(place / name, listed[name]) for place in (folder, folder / _EARLIER_STAGING)):
            ours.add(name)
    return ours


def _our_descriptions(folder: Path) -> set[str]:
    """Lists those of the manifest and the two reports that are slimgate's own."""
    page = (folder / REPORT_PAGE).read_bytes() if (folder / REPORT_PAGE).is_file() else b""
    if seal := _SEAL.search(page):
        sealed = seal[1].decode(errors="replace")
        found = {name: hash_file(folder / name) for name in (MANIFEST, REPORT) if (folder / name).is_file()}
        found[REPORT_PAGE] = hashlib.sha256(page.replace(seal[0], b"")).hexdigest()
        return {name for name, digest in found.items() if digest in sealed}

    # An earlier release wrote no seal, and a bundle may have no page. Then their form has to tell.
    ours = {MANIFEST, REPORT_PAGE} if GENERATOR.encode() in page else {MANIFEST}
    with suppress(InputError):
        read_report(folder)
        ours.add(REPORT)
    return ours


def _listed_hashes(folder: Path) -> dict[str, str] | None:
    """Gives the manifest's hashes, or None unless the folder has a manifest of slimgate, of whatever release."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    if not isinstance(manifest, dict) or not {"format_version", "architecture", "plan", "files"} <= manifest.keys():
        return None
    return manifest["files"] if isinstance(manifest["files"], dict) else None


def _has_hash(path: Path, digest: str) -> bool:
    return path.is_file() and hash_file(path) == digest
