"""The tasks that take a whole photo of any size, and answer in its own pixels."""

import base64
from abc import abstractmethod
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from slimgate.core.serving import pixels
from slimgate.core.serving.boxes import Objects, find_objects
from slimgate.core.serving.masks import as_png, find_mask
from slimgate.core.serving.placement import Placement, on_canvas, place
from slimgate.core.serving.requests import BadRequest, Request, file_content
from slimgate.core.serving.served import Answer, Served
from slimgate.core.serving.whole_samples import check_normalised


class _Photo(NamedTuple):
    canvas: np.ndarray
    placement: Placement
    threshold: float = 0.0


class _OnPhotos(Served):
    prepared_together = 4  # A canvas takes megabytes.

    def prepare(self, request: Request) -> _Photo:
        content = file_content(request, "image")
        try:
            photo = pixels.decode(content, self.rules["bit_depth"])
        except ValueError as error:
            raise BadRequest(f"image cannot be read, as {error}") from error
        placement = place(photo.size, self.rules)
        return _Photo(on_canvas(photo, placement, self.rules), placement)

    def answer(self, prepared: list[_Photo]) -> list[Answer]:
        """Only canvases of one size share a batch, since padding would change their answers."""
        answers = []
        for _, group in groupby(prepared, key=lambda photo: photo.canvas.shape):
            photos = list(group)
            outputs = self.run([{"images": photo.canvas} for photo in photos])
            answers += [self._read(output, photo) for photo, (output,) in zip(photos, outputs, strict=True)]
        return answers

    @abstractmethod
    def _read(self, output: np.ndarray, photo: _Photo) -> Answer: ...

    def check_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:
        check_normalised(tensors["images"], self.rules)


class Detector(_OnPhotos):
    fields = ("image", "threshold")

    def prepare(self, request: Request) -> _Photo:
        threshold = request.get("threshold", self.rules["objects"]["threshold"])
        if type(threshold) not in (int, float) or not 0 <= threshold <= 1:
            raise BadRequest(f"threshold must be a number from 0 to 1, and is {threshold!r:.40}")
        return super().prepare(request)._replace(threshold=threshold)

    def _read(self, output: np.ndarray, photo: _Photo) -> Answer:
        objects = find_objects(output, photo.placement, self.rules["objects"], photo.threshold)
        return objects_as_answer(objects, self.labels)


class Segmenter(_OnPhotos):
    fields = ("image",)

    def _read(self, output: np.ndarray, photo: _Photo) -> Answer:
        return mask_as_answer(find_mask(output, photo.placement), self.labels)


def objects_as_answer(objects: Objects, labels: list[str]) -> Answer:
    found = zip(objects.classes.tolist(), objects.scores.tolist(), objects.boxes.tolist(), strict=True)
    return {"objects": [{"label": labels[number], "score": score, "box": box} for number, score, box in found]}


def mask_as_answer(mask: np.ndarray, labels: list[str]) -> Answer:
    shares = np.bincount(mask.ravel()) / mask.size
    largest_first = [number for number in np.argsort(-shares, kind="stable").tolist() if shares[number]]
    return {
        "mask": base64.b64encode(as_png(mask, len(labels))).decode(),
        "classes": [{"label": labels[x], "value": x, "share": float(shares[x])} for x in largest_first],
    }
