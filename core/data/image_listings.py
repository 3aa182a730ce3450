"""Images whose labels stand in a table of their paths, or beside them in an archive."""

from pathlib import Path

from slimgate.core.data.archives import IMAGE_SUFFIXES, is_archive, unpacked
from slimgate.core.data.column_names import USUAL_IMAGES, USUAL_LABELS, find_column
from slimgate.core.data.columns import as_label, cell
from slimgate.core.data.dataset import Sample
from slimgate.core.data.tables import Table, read_table
from slimgate.core.errors import InputError
from slimgate.core.progress import log
from slimgate.core.recipe import DataConfig

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl")
INSIDE = "::"  # Between an archive and the name of an image in it.


def lists_images(table: Path) -> bool:
    """Folders of images often have other tables beside them."""
    with table.open("rb") as file:
        opening = file.read(2**16).replace(b"\0", b"").lower()
    return any(suffix.encode() in opening for suffix in IMAGE_SUFFIXES)


def read_listing(root: Path, path: Path, config: DataConfig) -> list[Sample]:
    packed = is_archive(path)
    table: Table = {name: fields for name, (_, fields) in unpacked(path)[1].items()} if packed else read_table(path)
    if not table:
        raise InputError(f"{path} holds no images.")
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    image = None if packed else find_column(columns, USUAL_IMAGES)
    if not packed and not image:
        raise InputError(f"{path} has no column of image paths. Call it path. Its first row names {columns}.")
    label = find_column(columns, [config.label_column] if config.label_column else ("cls", *USUAL_LABELS))
    if config.label_column and not label:
        raise InputError(f"data.label_column is {config.label_column}, but {path} has {columns}.")
    if not label and (unread := [column for column in columns if column != image]):
        log.warning(
            "%s is read without labels. If one of %s holds them, name it in data.label_column.", path.name, unread
        )

    samples = []
    for place, row in table.items():
        where = f"{path}, {place}"
        name = (
            _listed_file(root, path, cell(row, image, where), where)
            if image
            else f"{path.relative_to(root).as_posix()}{INSIDE}{place}"
        )
        if label and not cell(row, label, where).strip():
            raise InputError(f"{where}: the column {label} is empty.")
        samples.append(Sample(name, as_label(cell(row, label, where).strip()) if label else None))
    return samples


def _listed_file(root: Path, table: Path, written: str, where: str) -> str:
    name = table.parent.relative_to(root) / written.strip().replace("\\", "/")
    if not (root / name).is_file():
        raise InputError(f"{where}: there is no file {root / name}.")
    return name.as_posix()
