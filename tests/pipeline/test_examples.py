"""The examples, and with them a module, a dataset and a task that a recipe names."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.pipeline.project import SLIMGATE, Project, files_holding, ran
from tests.tasks import GATED, PLAIN

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow

# It knows its secrets only backwards, so that the search for them can cover the whole folder.
GUARDED = """
import detection

WORD = "2retnuh"[::-1]

def detector(token, name):
    assert token == f"{WORD}-of-the-model"
    return detection.Detector(name)

def coco(api_key, url, other, **sizes):
    print("Logging in with", api_key, "at", url, "and", other)
    assert (api_key, other) == (f"{WORD}-written-out", f"{WORD}-in-the-environment")
    assert url == f"https://me:{WORD}-in-a-url@host"
    return detection.coco(**sizes)
"""


def test_the_segmentation_model_keeps_its_mean_iou():
    settings = GATED | {"probes.enabled": False, "workload.batch_size": 4}
    report = runpy.run_path(EXAMPLES / "segmentation.py")["main"](
        60, speedup=1.3, precision="fp32", settings=settings
    ).report
    assert report.metric == "mean IoU"
    assert report.student.macs < 0.9 * report.teacher.macs
    assert report.student.score > report.teacher.score - 5 > 45


def test_coco_map_is_whole_for_the_right_boxes_and_halves_with_one_class_wrong():
    task = runpy.run_path(EXAMPLES / "detection.py")["Detection"]()
    objects = [{"id": n, "category_id": n, "bbox": [20 * n, 10, 20, 30], "area": 600, "iscrowd": 0} for n in (1, 2)]
    boxes = torch.tensor([[[0.15, 0.25, 0.1, 0.3], [0.25, 0.25, 0.1, 0.3]]])
    for classes, points in (([1, 2], 100), ([1, 0], 50)):
        found = task.decode({"logits": 9 * torch.eye(4)[classes][None], "boxes": boxes})
        assert task.score(found, [{"size": (200, 100), "annotations": objects}]) == pytest.approx(points)


def write_coco(root):
    (root / "annotations").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for split, count in {"train2017": 30, "val2017": 8}.items():
        (root / split).mkdir()
        for n in range(count):
            Image.fromarray(rng.integers(256, size=(5, 6, 3), dtype=np.uint8)).resize((60, 50)).save(
                root / split / f"{n}.png"
            )
        box = {"category_id": 1, "bbox": [15, 12, 30, 25], "area": 750, "iscrowd": 0}
        content = {"images": [{"id": n, "file_name": f"{n}.png"} for n in range(count)]}
        content["annotations"] = [box | {"id": n + 1, "image_id": n} for n in range(count)]
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def test_the_detection_recipe_is_cached_until_its_code_changes_and_stores_no_secret(tmp_path):
    project = Project(tmp_path, "basic")
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    write_coco(tmp_path / "coco")
    backbone = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], out_indices=[2])
    sizes = {f"{x}_{key}": size for x in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 64))}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, num_labels=2, **sizes)
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[1] = 3
    model.save_pretrained(tmp_path / "detr")
    (tmp_path / "guarded.py").write_text(GUARDED)
    project.environment["FROM_OUTSIDE"] = "hunter2-in-the-environment"
    logins = {"api_key": "hunter2-written-out", "url": "https://me:hunter2-in-a-url@host", "other": "${FROM_OUTSIDE}"}
    named = {"model.id": "guarded:detector", "model.args": {"name": "detr", "token": "hunter2-of-the-model"}}
    named |= {"data.path": "guarded:coco", "data.args": {"root": "coco", "height": 32, "width": 48, **logins}}

    def run(**more):
        settings = PLAIN | named | {"target.speedup": 1, "precision": "fp32", "promotion.max_drop": 100} | more
        status = project.call(
            [SLIMGATE, "run", "detection.yaml", "--set", *(f"{x}={json.dumps(y)}" for x, y in settings.items())]
        )
        assert status in (0, 3), project.output  # So small a model may be no faster.
        return json.loads((tmp_path / "out/report.json").read_text())

    first = run()
    assert (first["metric"], first["samples"]) == ("COCO mAP", 8)
    assert first["teacher"]["score"] > 20
    assert first["student"]["macs"] < first["teacher"]["macs"]
    assert "Logging in with *** at https://me:***@host" in project.output
    assert "hunter2" not in project.output
    assert files_holding("hunter2", tmp_path) == []
    assert ran(run()) == set()
    (tmp_path / "detection.py").write_text((EXAMPLES / "detection.py").read_text().replace("100 * prec", "50 * prec"))
    assert run()["teacher"]["score"] == pytest.approx(first["teacher"]["score"] / 2)
