"""From a detector's candidates to the objects in a photo.

The file gives a row for each candidate: x0, y0, x1 and y1 as shares of its input, and then each class's score.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from slimgate.core.serving.placement import Placement

CORNERS = 4
_MOST_SUPPRESSED = 5000  # Only so many of the best candidates enter the suppression, whose time grows with them.


class Objects(NamedTuple):
    """The likeliest comes first."""

    boxes: np.ndarray  # Each has x0, y0, x1 and y1 in the photo's pixels.
    scores: np.ndarray
    classes: np.ndarray

    def above(self, threshold: float) -> "Objects":
        chosen = self.scores > threshold
        return Objects(self.boxes[chosen], self.scores[chosen], self.classes[chosen])


def find_objects(candidates: np.ndarray, placement: Placement, rules: Mapping[str, Any], threshold: float) -> Objects:
    """`rules` are the manifest's `objects`, which repeat what the teacher's own library does."""
    scores, overlap = candidates[:, CORNERS:], rules["nms_iou"]
    if rules["one_class_each"]:
        rows = np.flatnonzero(scores.max(1) > threshold)
        classes = scores[rows].argmax(1)
    else:
        rows, classes = np.nonzero(scores > threshold)
    best = np.argsort(-scores[rows, classes], kind="stable")[: _MOST_SUPPRESSED if overlap else rules["most"]]
    rows, classes = rows[best], classes[best]

    boxes, limits = _in_photo(candidates[rows, :CORNERS], placement), np.tile(placement.photo, 2)
    if rules["clipping"] == "before_nms":
        boxes = boxes.clip(0, limits)
    if overlap:
        kept = _non_maximum_suppression(boxes, classes, overlap, rules["most"])
        boxes, rows, classes = boxes[kept], rows[kept], classes[kept]
    if rules["clipping"] == "after_nms":
        boxes = boxes.clip(0, limits)
    return Objects(boxes, scores[rows, classes], classes)


def _in_photo(shares: np.ndarray, placement: Placement) -> np.ndarray:
    on_canvas = shares * np.tile(placement.canvas, 2) - np.tile([placement.left, placement.top], 2)
    return on_canvas * np.tile(np.divide(placement.photo, [placement.width, placement.height]), 2)


def _non_maximum_suppression(boxes: np.ndarray, classes: np.ndarray, most_overlap: float, most: int) -> list[int]:
    """The boxes come from the best. Each that is kept removes the later ones of its class that overlap it."""
    areas, left, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), np.arange(len(boxes)), list[int]()
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(boxes[best, 2:], boxes[left, 2:]) - np.maximum(boxes[best, :2], boxes[left, :2])
        shared = sides.clip(0).prod(1)
        overlaps = shared > most_overlap * (areas[best] + areas[left] - shared)
        left = left[~(overlaps & (classes[left] == classes[best]))]
    return kept
