"""Pascal VOC's XML, with one file for each photo."""

from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from slimgate.core.base.errors import InputError
from slimgate.core.data.annotations.boxes import Box, annotated_size
from slimgate.core.data.annotations.folders import PhotoFolder
from slimgate.core.data.dataset import Sample

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(root: Path, others: list[str], photos: PhotoFolder) -> list[Sample]:
    samples = []
    for name in (name for name in others if name.lower().endswith(".xml")):
        try:
            annotation = ElementTree.parse(root / name).getroot()
            if annotation.tag == "annotation":
                samples.append(_sample(root, name, annotation, photos))
        except InputError:
            raise
        except (ElementTree.ParseError, ValueError) as error:
            raise InputError(f"{root / name} is not in VOC's format: {error}.") from error
    return samples


def _sample(root: Path, name: str, annotation: ElementTree.Element, photos: PhotoFolder) -> Sample:
    # Files are often renamed in pairs, which leaves the name inside the XML behind.
    where, stem = str(root / name), PurePosixPath(name).stem
    stem = stem if photos.has(stem) else PurePosixPath(annotation.findtext("filename") or stem).stem
    photo = photos.nearest(stem, name, where)
    stated = float(annotation.findtext("size/width") or 0), float(annotation.findtext("size/height") or 0)
    size, boxes = annotated_size(root / photo, stated, where), []
    for found in annotation.findall("object"):
        label, is_difficult = _text(found, "name"), (found.findtext("difficult") or "").strip() == "1"
        corners = tuple(float(_text(found, f"bndbox/{x}")) / side for x, side in zip(_CORNERS, size * 2, strict=True))
        boxes.append(Box.checked(label, corners, is_difficult, where))
    return Sample(photo, None, truth=tuple(map(str, boxes)))


def _text(element: ElementTree.Element, path: str) -> str:
    if not (text := (element.findtext(path) or "").strip()):
        raise ValueError(f"an object has no {path}")
    return text
