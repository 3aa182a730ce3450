"""Detectors and segmenters, through their library's own resizing, model and reading of its outputs."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.models.detection.image_list import ImageList
from torchvision.transforms.v2 import functional as transforms

from slimgate.core.data.batch import IMAGES
from slimgate.core.data.dataset import Split
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.models.libraries import hugging_face, processors, smp, ultralytics_checkpoints
from slimgate.core.models.weights import load_weights
from slimgate.core.reference import transformers_models
from slimgate.core.reference.comparison import LibraryCheck, Subject
from slimgate.core.reference.differences import Difference, compare_outputs, compare_pixels
from slimgate.core.reference.images import photo_requests
from slimgate.core.reference.served_path import Trace
from slimgate.core.serving import pixels
from slimgate.core.serving.requests import Request
from slimgate.core.structure.dense.models import SINGLE_STAGE, DenseModel

_THRESHOLD, _COMPARED = 0.05, 10  # So many of the likeliest objects above that score are compared,
_LEAST_MATCHED = 0.8  # and where two scores nearly tie, each side may keep another.
_SCORE_ERROR, _BOX_ERROR = 0.01, 0.005  # The second is a share of the photo's longer side.
_EQUAL_PIXELS = 0.995
# It takes a photo and slimgate's pixels, and gives objects or a mask.
_Library = Callable[[Image.Image, torch.Tensor], Any]


class PhotoCheck(LibraryCheck):
    """The pixels are compared first. Then the library's model takes slimgate's, whose rounding it would amplify."""

    fewest_differences = 2  # A tie among the candidates may change one photo's objects entirely.

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        assert isinstance(subject.teacher.spec.preprocessing, PhotoRules)
        self._rules, origin = subject.teacher.spec.preprocessing, self.source.origin
        self._has_own_pixels = origin.mean is not None or origin.resize is not None
        self._ask: _Library | None = None

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        for name, request in photo_requests(split):
            yield name, request | ({"threshold": _THRESHOLD} if self._rules.objects else {})

    def load_library(self) -> str:
        architecture, weights = self.source.architecture, Path(str(self.source.weights))
        self._model: Any
        if architecture.library == "ultralytics":
            self._model, self._ask = ultralytics_checkpoints.library().YOLO(weights), self._ask_ultralytics
            return "Ultralytics' predict"
        if architecture.library == "transformers":
            self._model = transformers_models.load_model(self.subject)
            folder = transformers_models.folder_with(self.source, *processors.FILES)
            self._processor = processors.load_image_processor(hugging_face.library(), folder)
            # The processor maps back from a canvas that the photo fills.
            self._ask = (
                self._ask_transformers if self._rules.padding is None and self._rules.resize != "letterbox" else None
            )
            return "transformers' processor and model"
        if architecture.library == "smp":
            with redirect_stdout(io.StringIO()):  # It prints where it reads from.
                self._model = smp.library().from_pretrained(str(weights.parent), encoder_weights=None).eval()
            return "segmentation_models_pytorch's model"
        self._model = architecture.as_written(seed=0).float()
        if self.source.weights:
            load_weights(self._model, architecture, [], self.source)
        if isinstance(self._model, SINGLE_STAGE) and self._rules.resize != "letterbox":
            self._ask = self._ask_torchvision_detector
        elif architecture.library == "torchvision" and not self._has_own_pixels:
            self._ask = self._ask_torchvision_segmenter
        return "torchvision's model" if architecture.library == "torchvision" else "the module itself"

    def compare(self, trace: Trace) -> None:
        (call,) = trace.calls
        photo = pixels.decode(trace.request["image"], self._rules.bit_depth)
        photo, ours = photo.convert("L" if len(self._rules.mean) == 1 else "RGB"), torch.tensor(call.inputs[IMAGES])
        if self._ask is None:  # No library says how its outputs become an answer.
            assert self.teacher.spec.architecture.dense is not None
            expected = DenseModel(self._model, self.teacher.spec.architecture.dense, None)(ours)
            actual = self.teacher.spec.task.in_order_of(torch.tensor(call.outputs[0]), expected)
            compare_outputs(actual.numpy(), expected.numpy(), self.subject.tolerance)
        elif self._rules.objects:
            self._compare_objects(trace.answer["objects"], self._ask(photo, ours), max(photo.size))
        else:
            mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(trace.answer["mask"]))))
            if (equal := np.mean(mask == self._ask(photo, ours).numpy())) < _EQUAL_PIXELS:
                raise Difference("answers", f"only {equal:.1%} of the mask's pixels have the library's class")

    def _compare_pixels(self, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        if not self._has_own_pixels:
            compare_pixels(ours.numpy(), theirs.numpy(), self._rules.std)

    def _compare_objects(self, objects: list[dict[str, Any]], found_there: Any, side: int) -> None:
        boxes, scores, classes = found_there
        labels, order = self.teacher.spec.labels, scores.argsort(descending=True).tolist()
        theirs = [
            {"label": labels[int(classes[x])], "score": float(scores[x]), "box": boxes[x].tolist()} for x in order
        ]

        def is_among(found: dict[str, Any], others: list[dict[str, Any]]) -> bool:
            return any(
                other["label"] == found["label"]
                and abs(other["score"] - found["score"]) <= _SCORE_ERROR
                and np.abs(np.subtract(other["box"], found["box"])).max() <= _BOX_ERROR * side
                for other in others
            )

        for whose, one, other in (("slimgate", objects, theirs), ("the library", theirs, objects)):
            sure = [found for found in one[:_COMPARED] if found["score"] > _THRESHOLD + _SCORE_ERROR]
            alone = [found for found in sure if not is_among(found, other)]
            if len(alone) > (1 - _LEAST_MATCHED) * len(sure):
                box = ", ".join(f"{corner:.0f}" for corner in alone[0]["box"])
                raise Difference("answers", f"only {whose} finds a {alone[0]['label']} at {box}")

    def _ask_transformers(self, photo: Image.Image, ours: torch.Tensor) -> Any:
        rules, processor, sizes = self._rules, self._processor, [photo.size[::-1]]
        by_sides = {"shortest_edge": rules.image_size, "longest_edge": rules.longest_side}
        size = by_sides if rules.size_varies else {"height": rules.height, "width": rules.width}
        options = {"size": size} if self.subject.resized and not self._has_own_pixels else {}
        self._compare_pixels(ours, processor(photo, return_tensors="pt", **options).pixel_values)
        outputs = self._model(pixel_values=ours)
        if not rules.objects:
            if outputs.logits.shape[1] == 1:  # The processor would take the best of one class.
                outputs.logits = torch.cat([0 * outputs.logits, outputs.logits], 1)
            return processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)[0]
        (found,) = processor.post_process_object_detection(outputs, threshold=_THRESHOLD, target_sizes=sizes)
        return found["boxes"], found["scores"], found["labels"]

    def _ask_torchvision_detector(self, photo: Image.Image, ours: torch.Tensor) -> Any:
        model, rules, placement = self._model, self._rules, self._rules.place(photo.size)
        if self.subject.resized and rules.size_varies:
            model.transform.min_size, model.transform.max_size = (rules.image_size,), rules.longest_side
        elif self.subject.resized:
            model.transform.fixed_size = rules.width, rules.height

        def with_our_pixels(_: object, __: object, result: Any) -> Any:
            self._compare_pixels(ours, result[0].tensors)
            return ImageList(ours, [(placement.height, placement.width)]), None

        model.score_thresh = _THRESHOLD
        with model.transform.register_forward_hook(with_our_pixels):
            (found,) = model([transforms.pil_to_tensor(photo) / 255])
        return found["boxes"], found["scores"], found["labels"]

    def _ask_torchvision_segmenter(self, photo: Image.Image, ours: torch.Tensor) -> torch.Tensor:
        preset = torchvision.models.get_model_weights(self.source.architecture.name)["DEFAULT"].transforms
        if max(self._rules.place(photo.size).canvas) < self._rules.longest_side:
            self._compare_pixels(ours, preset(resize_size=self._rules.image_size)(photo)[None])
        logits = torch.nn.functional.interpolate(self._model(ours)["out"], photo.size[::-1], mode="bilinear")
        return logits[0].argmax(0) if logits.shape[1] > 1 else logits[0, 0] > 0

    def _ask_ultralytics(self, photo: Image.Image, ours: torch.Tensor) -> Any:
        """Has Ultralytics predict on the whole square, as it does for a model that it has exported."""
        options = {"imgsz": self._rules.shape[1:], "conf": _THRESHOLD, "rect": False, "device": "cpu", "verbose": False}
        if self.source.architecture.args["end2end"]:
            options["nms"] = False
        if self._model.predictor is None:  # Its first call makes the predictor.
            self._model.predict(photo, **options)
        predictor = self._model.predictor

        def with_our_pixels(images: Any) -> torch.Tensor:
            self._compare_pixels(ours, type(predictor).preprocess(predictor, images))
            return ours

        predictor.preprocess = with_our_pixels
        found = self._model.predict(photo, **options)[0].boxes
        return found.xyxy, found.conf, found.cls
