"""Ultralytics' detectors. slimgate does not depend on that package, so these run only where it is installed."""

import importlib.util
import logging

import numpy as np
import pytest
import torch
from PIL import ImageOps

from slimgate.core.models.libraries.ultralytics_checkpoints import library
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.structure.form import Form
from tests.photos import CLASSES, lively, scene, write_photos
from tests.tasks import open_run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="not installed")]


@pytest.mark.parametrize(("name", "end2end"), [("yolov8n", False), ("yolo26n", True)])
def test_a_checkpoint_answers_as_predict_does(name, end2end, tmp_path, caplog):
    torch.manual_seed(0)
    model = library().nn.tasks.DetectionModel(f"{name}.yaml", nc=3, verbose=False)
    model.names, model.end2end = dict(enumerate(CLASSES)), end2end
    for key, tensor in lively(model).named_parameters():
        if "cv3" in key and key.endswith(".2.bias"):
            torch.nn.init.constant_(tensor, -1)
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 1
    # Or its scores on these photos would all be 0 or 1, and tie.
    padded = [ImageOps.pad(scene(number)[0], (96, 96), color=(114,) * 3) for number in range(32)]
    model.train()(torch.from_numpy(np.stack(padded)).permute(0, 3, 1, 2) / 255)
    torch.save({"model": model.eval().half(), "train_args": {"imgsz": 96, "task": "detect"}}, tmp_path / "best.pt")

    with caplog.at_level(logging.INFO, "slimgate"):
        teacher = open_run(tmp_path / "best.pt", write_photos(tmp_path / "data", "yolo"))[0]
    assert "the served teacher gives what Ultralytics' predict does" in caplog.text
    assert teacher.spec.labels == CLASSES
    assert len(teacher.structure.sites) > 20
    check_parity(export_onnx(teacher.formed(Form(image_size=64))), teacher.example(1))
