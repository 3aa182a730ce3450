"""Images whose labels stand in a table of their paths, or beside them in an archive."""

from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.data.archives import IMAGE_SUFFIXES, is_archive, unpacked
from slimgate.core.data.column_names import USUAL_IMAGES, USUAL_LABELS, find_columns
from slimgate.core.data.columns import Columns, cell, header
from slimgate.core.data.dataset import Sample
from slimgate.core.data.tables import Table, read_table

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl")
INSIDE = "::"  # Between an archive and the name of an image in it.


def lists_images(table: Path) -> bool:
    """Folders of images often have other tables beside them."""
    with table.open("rb") as file:
        opening = file.read(2**16).replace(b"\0", b"").lower()
    return any(suffix.encode() in opening for suffix in IMAGE_SUFFIXES)


def read_listing(root: Path, path: Path, columns: Columns) -> list[Sample]:
    packed = is_archive(path)
    table: Table = {name: fields for name, (_, fields) in unpacked(path)[1].items()} if packed else read_table(path)
    if not table:
        raise InputError(f"{path} holds no images.")
    image = [] if packed else find_columns(header(table), USUAL_IMAGES)[:1]
    if not packed and not image:
        raise InputError(f"{path} has no column of image paths. Call it path. Its first row names {header(table)}.")
    archive = path.relative_to(root).as_posix() + INSIDE
    names = [
        _listed_file(root, path, row, image[0], place) if image else archive + place for place, row in table.items()
    ]
    label = columns.label(path, table, ("cls", *USUAL_LABELS))
    unread = [column for column in header(table) if column not in image]
    return columns.judged([Sample(name, None) for name in names], path, table, label, unread)


def _listed_file(root: Path, table: Path, row: dict[str, object], column: str, place: str) -> str:
    name = table.parent.relative_to(root) / cell(row, column, f"{table}, {place}").strip().replace("\\", "/")
    if not (root / name).is_file():
        raise InputError(f"{table}, {place}: there is no file {root / name}.")
    return name.as_posix()
