"""Tiny detectors and segmenters of each library, and photos of coloured boxes in each layout of labels."""

import json

import numpy as np
import torch
import torchvision
import transformers
import yaml
from PIL import Image
from torch import nn

from tests.tasks import open_run

CLASSES = ["red thing", "green thing", "blue thing"]
SIZES = [(96, 64), (60, 90), (96, 64), (101, 67)]
NAMED = {"id2label": dict(enumerate(CLASSES)), "label2id": {name: number for number, name in enumerate(CLASSES)}}
UNSCALED = {"model.mean": [0, 0, 0], "model.std": [1, 1, 1]}
_TRANSFORMER = {f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")} | {"d_model": 32, "encoder_layers": 1}
_TRANSFORMER |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")} | {"decoder_layers": 3}
_BY_SIDES = {"shortest_edge": 64, "longest_edge": 100}


def scene(number):
    """A photo, and each of its boxes as a class with x0, y0, x1 and y1."""
    rng, (width, height) = np.random.default_rng(number), SIZES[number % len(SIZES)]
    pixels, boxes = rng.integers(40, size=(height, width, 3), dtype=np.uint8), []
    for half in range(2):
        x0, y0 = half * width // 2 + int(rng.integers(8)), int(rng.integers(height // 2))
        boxes.append((int(rng.integers(3)), x0, y0, x0 + 20, y0 + 24))
        pixels[y0 : y0 + 24, x0 : x0 + 20, boxes[-1][0]] += 200
    return Image.fromarray(pixels), boxes


def mask_of(number):
    photo, boxes = scene(number)
    mask = np.full(photo.size[::-1], 255, np.uint8)
    for label, x0, y0, x1, y1 in boxes:
        mask[y0:y1, x0:x1] = label
    return mask


def _each_photo(root, folder, counts):
    """The splits repeat each other's file names."""
    for place, (split, count) in enumerate(counts.items()):
        (root / folder.format(split)).mkdir(parents=True, exist_ok=True)
        for number in range(100 * place, 100 * place + count):
            scene(number)[0].save(root / folder.format(split) / f"{number % 100:02}.png")
            yield split, f"{number % 100:02}", number


def write_photos(root, layout="plain", train=12, test=4):
    counts = {"train": train, "test": test}
    folder = {"yolo": "images/{}", "masks": "{}/images"}.get(layout, "{}")
    coco = {split: {"images": [], "annotations": []} for split in counts}
    for split, stem, number in _each_photo(root, folder, counts):
        (width, height), boxes = scene(number)[0].size, scene(number)[1]
        coco[split]["images"].append({"id": number, "file_name": f"{stem}.png", "width": width, "height": height})
        for label, x0, y0, x1, y1 in boxes:
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": 480, "iscrowd": 0, "category_id": label + 1}
            coco[split]["annotations"].append(box | {"image_id": number, "id": len(coco[split]["annotations"]) + 1})
        if layout == "yolo":
            rows = (
                f"{x} {(a + c) / 2 / width} {(b + d) / 2 / height} {20 / width} {24 / height}"
                for x, a, b, c, d in boxes
            )
            _write(root / "labels" / split / f"{stem}.txt", "\n".join(rows))
        elif layout == "voc":
            corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
            objects = (
                f"<object><name>{CLASSES[x]}</name><bndbox>{corners.format(*box)}</bndbox></object>"
                for x, *box in boxes
            )
            _write(root / split / f"{stem}.xml", f"<annotation>{''.join(objects)}</annotation>")
        elif layout == "masks":
            _write(root / "classes.txt", "\n".join(CLASSES))
            (root / split / "masks").mkdir(exist_ok=True)
            Image.fromarray(mask_of(number)).save(root / split / "masks" / f"{stem}.png")
    if layout == "yolo":
        described = {"path": "/elsewhere", "train": "images/train", "val": "images/test", "names": CLASSES}
        _write(root / "data.yaml", yaml.safe_dump(described))
    for split in counts if layout == "coco" else ():
        categories = [{"id": number + 1, "name": name} for number, name in enumerate(CLASSES)]
        _write(root / f"annotations/instances_{split}.json", json.dumps(coco[split] | {"categories": categories}))
    return root


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@torch.no_grad()
def lively(model):
    """Random weights that pass their input on, so that the outputs differ from place to place."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)
    return model.eval()


def save_transformers(folder, kind):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 32], "depths": [1, 1, 1], "layer_type": "basic"}
    square = {"height": 64, "width": 64}
    if kind in ("detr", "conditional_detr"):
        backbone = transformers.ResNetConfig(**sizes, out_indices=[3])
        settings, size = {"backbone_config": backbone, "num_queries": 6} | _TRANSFORMER, _BY_SIDES
    elif kind == "rt_detr":
        backbone = transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3])
        settings = {"backbone_config": backbone, "num_queries": 12, "encoder_hidden_dim": 32, "encode_proj_layers": [1]}
        settings |= {"encoder_in_channels": [32, 32], "decoder_in_channels": [32, 32], "feat_strides": [8, 16]}
        settings, size = settings | {"num_feature_levels": 2} | _TRANSFORMER, square
    elif kind == "yolos":
        settings = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        settings, size = settings | {"image_size": [64, 96], "num_detection_tokens": 6}, _BY_SIDES
    else:
        settings = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]}
        settings |= {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
        settings, size = settings | {"decoder_hidden_size": 32}, square
    auto = (
        transformers.AutoModelForSemanticSegmentation
        if kind == "segformer"
        else transformers.AutoModelForObjectDetection
    )
    torch.manual_seed(0)
    model = lively(auto.from_config(transformers.AutoConfig.for_model(kind, **settings, **NAMED)))
    model.save_pretrained(folder)
    processor = type(model).__name__.partition("For")[0] + "ImageProcessor"
    getattr(transformers, processor)(size=size).save_pretrained(folder)
    return model


class UNet(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.coarse = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU())
        self.up = nn.ConvTranspose2d(32, 16, 2, 2)
        self.head = nn.Sequential(nn.Conv2d(32, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, classes, 1))

    def forward(self, images):
        fine = self.fine(images)
        return self.head(torch.cat([fine, self.up(self.coarse(fine))], 1))


@torch.no_grad()
def trained_unet():
    """Three of its channels pass the colours on, and the others add a little noise."""
    torch.manual_seed(0)
    model = UNet().eval()
    for layer, gain in ((model.fine[0], 1), (model.head[0], 1), (model.head[2], 4)):
        layer.weight[:3] *= 0.3
        layer.weight[:3, :3, layer.padding[0], layer.padding[1]] += gain * torch.eye(3)
    return model


class Grid(nn.Module):
    """A dense head, which writes its candidates in any of the usual ways."""

    def __init__(self, layout="yolov8"):
        super().__init__()
        torch.manual_seed(0)
        self.layout, self.body = (
            layout,
            nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 2, 2), nn.ReLU()),
        )
        self.head = nn.Conv2d(32, 4 + len(CLASSES), 3, 1, 1)
        lively(self)

    def forward(self, images):
        cells = self.head(self.body(images))
        rows, columns = torch.meshgrid(*(torch.arange(x, device=cells.device) for x in cells.shape[2:]), indexing="ij")
        centres = 8 * (torch.stack([columns, rows]) + cells[:, :2].sigmoid()).flatten(2).transpose(1, 2)
        sizes, logits = 30 * cells[:, 2:4].sigmoid().flatten(2).transpose(1, 2), cells[:, 4:].flatten(2).transpose(1, 2)
        if self.layout == "yolov8":
            return torch.cat([centres, sizes, logits.sigmoid()], 2).transpose(1, 2)
        if self.layout == "yolov5":
            objectness = logits.sigmoid().amax(2, keepdim=True)
            return torch.cat([centres, sizes, objectness, logits.sigmoid() / objectness], 2), cells
        return {"scores": logits, "boxes": torch.cat([centres - sizes / 2, centres + sizes / 2], 2) / images.shape[3]}


def save_torchvision(folder, name, **args):
    torch.manual_seed(0)
    model = lively(torchvision.models.get_model(name, weights_backbone=None, **args))
    torch.save(model.state_dict(), folder / "model.pt")
    return folder / "model.pt", {"model.architecture": f"torchvision:{name}", "model.args": args}


def small_detector(kind):
    """torchvision's own heads, on a backbone that is quick to trace."""
    detection = torchvision.models.detection
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 2, 2), nn.ReLU())
    backbone.out_channels, sides = 32, {"min_size": 64, "max_size": 100}
    if kind == "ssd":
        backbone.out_channels = [32]
        return lively(
            detection.ssd.SSD(_OneMap(backbone), detection.anchor_utils.DefaultBoxGenerator([[2]]), (64, 64), 3)
        )
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),) if kind == "fcos" else ((0.5, 1.0),))
    model = (detection.FCOS if kind == "fcos" else detection.RetinaNet)(backbone, 3, anchor_generator=anchors, **sides)
    for name, tensor in lively(model).named_parameters():
        if name.endswith("cls_logits.bias"):
            nn.init.constant_(tensor, -1)
    return model


class _OneMap(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.out_channels = body, body.out_channels

    def forward(self, images):
        return {"0": self.body(images)}


def subject(kind, folder):
    """The model, photos for it, and its settings."""
    detecting = {"model.task": "object-detection"}
    if kind == "unet":
        settings = {"model.task": "semantic-segmentation"} | UNSCALED
        return "tests.photos:trained_unet", write_photos(folder / "data", "masks"), settings
    data = write_photos(folder / "data")
    if kind in ("yolov8", "yolov5", "apart"):
        settings = {"model.args": {"layout": kind}, "model.labels": CLASSES, "workload.image_size": 64}
        return "tests.photos:Grid", data, detecting | UNSCALED | settings
    if kind in ("retinanet", "fcos", "ssd"):
        return "tests.photos:small_detector", data, detecting | {"model.args": {"kind": kind}}
    if kind == "lraspp":
        path, settings = save_torchvision(folder, "lraspp_mobilenet_v3_large", num_classes=3)
        return path, data, settings | {"workload.image_size": 64}
    if kind == "smp":
        import segmentation_models_pytorch as smp

        torch.manual_seed(0)
        sizes = {"encoder_depth": 3, "decoder_channels": (32, 16, 16), "activation": "sigmoid"}
        lively(smp.Unet("tu-test_resnet", encoder_weights=None, **sizes)).save_pretrained(folder / "model")
        return folder / "model", data, UNSCALED
    save_transformers(folder / "model", kind)
    return folder / "model", data, {}


def open_subject(kind, folder, **more):
    model, data, settings = subject(kind, folder)
    teacher, _, training, reporting = open_run(model, data, **settings | more)
    return teacher, training, reporting
