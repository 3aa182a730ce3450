"""COCO's mean average precision, by pycocotools, for a whole split and for any part of it."""

from contextlib import redirect_stdout
from io import StringIO
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from slimgate.core.serving.boxes import Objects
from slimgate.core.tasks.measured import Measure

MOST_OBJECTS = 100  # COCO counts so many in a photo.


class Wanted(NamedTuple):
    """The right objects of one photo."""

    boxes: np.ndarray
    classes: np.ndarray
    are_ignored: np.ndarray


class MeanAveragePrecision:
    """Objects are matched once. Each part of the split then only has its matches counted."""

    def __init__(self, found: list[Objects], wanted: list[Wanted]) -> None:
        self._photos = len(found)
        with redirect_stdout(StringIO()):
            truth = _as_coco([(x.boxes, x.classes, x.are_ignored, np.ones(len(x.boxes))) for x in wanted])
            given = _as_coco([(x.boxes, x.classes, np.zeros(len(x.boxes)), x.scores) for x in found])
            self._evaluation = COCOeval(truth, given, "bbox")
            settings = self._evaluation.params
            settings.areaRng, settings.areaRngLbl, settings.maxDets = settings.areaRng[:1], ["all"], [MOST_OBJECTS]
            self._evaluation.evaluate()
        self._matches = self._evaluation.evalImgs

    def measure(self, name: str, overlaps: slice = slice(None)) -> Measure:
        """`overlaps` picks among the ten IoUs from 0.5 to 0.95."""
        return Measure(name, np.arange(self._photos), lambda photos: self._of(photos, overlaps))

    def _of(self, photos: np.ndarray, overlaps: slice) -> float:
        if not self._matches:
            return 0.0
        chosen = set(photos.tolist())
        self._evaluation.evalImgs = [x if x and x["image_id"] in chosen else None for x in self._matches]
        with redirect_stdout(StringIO()):
            self._evaluation.accumulate()
        precision = self._evaluation.eval["precision"][overlaps]
        return float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0


def _as_coco(photos: list[tuple[np.ndarray, ...]]) -> COCO:
    annotations: list[dict[str, Any]] = []
    for photo, columns in enumerate(photos):
        for (x0, y0, x1, y1), number, is_crowd, score in zip(*(column.tolist() for column in columns), strict=True):
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": abs((x1 - x0) * (y1 - y0)), "score": score}
            ids = {"id": len(annotations) + 1, "image_id": photo, "category_id": number}
            annotations.append(box | ids | {"iscrowd": int(is_crowd)})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": photo} for photo in range(len(photos))],
        "categories": [{"id": number} for number in sorted({x["category_id"] for x in annotations})],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
