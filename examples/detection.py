"""DETR on COCO, judged by COCO's mAP. detection.yaml names these three parts. It needs pycocotools."""

import contextlib
import io
from pathlib import Path

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.nn import functional
from torchvision.datasets import CocoDetection
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional as transforms
from transformers import DetrForObjectDetection

from slimgate.core import Task

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Detector(nn.Module):
    def __init__(self, name="facebook/detr-resnet-50"):
        super().__init__()
        self.detr = DetrForObjectDetection.from_pretrained(name)

    def forward(self, images):
        output = self.detr(pixel_values=images)
        return {"logits": output.logits, "boxes": output.pred_boxes}


def coco(root, height=288, width=384):
    def prepare(image, annotations):
        pixels = transforms.to_image(image.resize((width, height))) / 255
        return transforms.normalize(pixels, MEAN, STD), {"size": image.size, "annotations": annotations}

    def split(name):
        with contextlib.redirect_stdout(io.StringIO()):
            return CocoDetection(Path(root, name), Path(root, f"annotations/instances_{name}.json"), transforms=prepare)

    return {"train": split("train2017"), "test": split("val2017")}


class Detection(Task):
    metric = "COCO mAP"

    def collate(self, targets):
        return targets  # Each image has another number of objects.

    def divergence(self, student, teacher):
        """Summed over the queries. A box counts as far as the teacher sees an object there."""
        wanted = teacher["logits"].log_softmax(2)
        classes = functional.kl_div(student["logits"].log_softmax(2), wanted, reduction="none", log_target=True).sum(2)
        boxes = (1 - wanted[..., -1].exp()) * (student["boxes"] - teacher["boxes"]).square().sum(2)
        return 0.1 * (classes + 50 * boxes).sum(1).mean()

    def decode(self, outputs):
        scores, classes = outputs["logits"].softmax(2)[..., :-1].max(2)
        return torch.cat([box_convert(outputs["boxes"], "cxcywh", "xywh"), scores[..., None], classes[..., None]], 2)

    def score(self, predictions, targets):
        truth, rows = COCO(), []
        objects = [x | {"image_id": image} for image, target in enumerate(targets) for x in target["annotations"]]
        truth.dataset = {
            "images": [{"id": image} for image in range(len(targets))],
            "categories": [{"id": number} for number in {x["category_id"] for x in objects}],
            "annotations": objects,
        }
        for image, (found, target) in enumerate(zip(predictions, targets, strict=True)):
            rows.append(functional.pad(found * torch.tensor([*target["size"] * 2, 1, 1]), (1, 0), value=image))
        with contextlib.redirect_stdout(io.StringIO()):
            truth.createIndex()
            evaluation = COCOeval(truth, truth.loadRes(torch.cat(rows).numpy()), "bbox")
            evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
            evaluation.evaluate()
            evaluation.accumulate()
        precision = evaluation.eval["precision"]
        return 100 * precision[precision >= 0].mean() if objects else 0.0
