"""Images whose labels stand in a table of their paths, or beside them in an archive."""

from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.data.archives import IMAGE_SUFFIXES, is_archive, unpacked
from slimgate.core.data.cells import Table
from slimgate.core.data.column_names import USUAL_IMAGES, USUAL_LABELS, find_columns
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.tables import table_rows

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl")
INSIDE = "::"  # This stands between an archive and the name of an image in it.


def lists_images(table: Path) -> bool:
    """Folders of images often have other tables beside them."""
    with table.open("rb") as file:
        opening = file.read(2**16).replace(b"\0", b"").lower()
    return any(suffix.encode() in opening for suffix in IMAGE_SUFFIXES)


def read_listing(root: Path, path: Path, columns: Columns) -> list[Sample]:
    packed = is_archive(path)
    rows = ((name, row) for name, (_, row) in unpacked(path)[1].items()) if packed else table_rows(path, columns.known)
    if not (table := Table(path, columns.without_ignored(rows))):
        raise InputError(f"{path} holds no images.")
    image = [] if packed else find_columns(table.columns, USUAL_IMAGES)[:1]
    if not packed and not image:
        raise InputError(f"{path} has no column of image paths. Call it path. Its first row names {table.columns}.")
    archive = path.relative_to(root).as_posix() + INSIDE
    names = {place: _listed_file(root, table, place, image[0]) if image else archive + place for place in table}
    label = columns.label(table, ("cls", *USUAL_LABELS))
    samples = columns.judged([Sample(name, None) for name in names.values()], table, label, image)
    columns.marked |= {name: mark for x, name in names.items() if (mark := columns.marked.get(f"{path.name}, {x}"))}
    return samples


def _listed_file(root: Path, table: Table, place: str, column: str) -> str:
    name = table.path.parent.relative_to(root) / table.text(place, column).strip().replace("\\", "/")
    if not (root / name).is_file():
        raise table.error(place, f"there is no file {root / name}.")
    return name.as_posix()
