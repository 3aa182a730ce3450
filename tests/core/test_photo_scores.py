"""The metrics and divergences of detection and segmentation, and the way back into a photo's pixels."""

import json

import numpy as np
import pytest
import torch
import torchvision
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import jaccard_score
from torch.nn import functional

from slimgate.core.base.errors import InputError
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.serving.boxes import find_objects
from slimgate.core.serving.masks import find_mask
from slimgate.core.serving.placement import Placement, place
from slimgate.core.serving.requests import BadRequest
from slimgate.core.structure.form import Form
from slimgate.core.tasks import box_matching
from tests.photos import CLASSES, open_subject, subject, write_photos
from tests.raw import mask_in
from tests.tasks import PLAIN, open_run, run_whole


def candidates(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    starts, sizes = (
        0.6 * torch.rand(count, 2, generator=generator),
        0.2 + 0.2 * torch.rand(count, 2, generator=generator),
    )
    return torch.cat([starts, starts + sizes, 0.05 + 0.9 * torch.rand(count, 3, generator=generator)], 1)


def served(teacher, folder, root, split):
    (shipped := export_onnx(teacher)).save(folder)
    return shipped, open_for_requests(folder), [(root / sample.name).read_bytes() for sample in split.samples]


def test_the_map_is_that_of_pycocotools_on_the_served_answers(tmp_path):
    model, _, settings = subject("yolov8", tmp_path)
    root = write_photos(tmp_path / "coco", "coco", test=8)
    teacher, _, _, reporting = open_run(model, root, **settings)
    shipped, server, files = served(teacher, tmp_path / "out", root, reporting)
    found = [
        {"image_id": number, "category_id": CLASSES.index(x["label"]) + 1, "score": x["score"]}
        | {"bbox": [*x["box"][:2], x["box"][2] - x["box"][0], x["box"][3] - x["box"][1]]}
        for number, answer in enumerate(server.predict(files, {"threshold": 0.001}), start=100)
        for x in answer["objects"]
    ]
    truth = COCO(root / "annotations/instances_test.json")
    truth.dataset["info"] = {}
    official = COCOeval(truth, truth.loadRes(found), "bbox")
    for step in (official.evaluate, official.accumulate, official.summarize):
        step()
    scores = evaluate(teacher, shipped, reporting, "cpu")
    assert list(scores.student.named_scores.values()) == pytest.approx(100 * official.stats[:2], abs=1e-3)
    assert scores.student.score > 0
    assert (scores.agreement, scores.drop_interval) == (pytest.approx(1), (0, 0))
    with pytest.raises(BadRequest, match="threshold must be a number from 0 to 1"):
        server.predict(files[:1], {"threshold": 50})


def test_the_miou_is_that_of_scikit_learn_on_the_served_masks(tmp_path):
    teacher, _, reporting = open_subject("unet", tmp_path)
    root = tmp_path / "data"
    small, server, files = served(teacher.formed(Form(image_size=16)), tmp_path / "out", root, reporting)
    given = np.concatenate([mask_in(answer).ravel() for answer in server.predict(files)])
    wanted = np.concatenate([torchvision.io.decode_image(root / x.truth[0]).numpy().ravel() for x in reporting.samples])
    expected = jaccard_score(wanted[wanted < 255], given[wanted < 255], average="macro")
    scores = evaluate(teacher, small, reporting, "cpu")
    assert scores.student.score == pytest.approx(100 * expected)
    assert scores.drop_interval[0] < scores.drop < scores.drop_interval[1]
    assert teacher.spec.labels == CLASSES


def test_suppression_keeps_what_torchvision_keeps():
    rows, whole = candidates(200), Placement((50, 80), (50, 80), 0, 0, 50, 80)
    rules = {"one_class_each": True, "nms_iou": 0.5, "clipping": "never", "most": 300}
    scores, classes = rows[:, 4:].max(1)
    kept = torchvision.ops.batched_nms(rows[:, :4], scores, classes, 0.5)
    found = find_objects(rows.numpy(), whole, rules, 0)
    np.testing.assert_allclose(found.boxes, rows[kept, :4] * torch.tensor([50, 80] * 2), rtol=1e-5)


def test_boxes_and_masks_leave_a_letterbox_in_the_photos_pixels():
    placement = place((400, 200), {"resize": "letterbox", "width": 64, "height": 64})
    rules = {"one_class_each": True, "nms_iou": None, "clipping": "never", "most": 1}
    found = find_objects(np.array([[0.25, 0.25, 0.5, 0.5, 0.9]]), placement, rules, 0.5)
    assert found.boxes.tolist() == [[100, 0, 200, 100]]
    logits = torch.randn(1, 5, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = functional.interpolate(logits[..., 4:12, :], (200, 400), mode="bilinear")[0].argmax(0)
    assert (find_mask(logits[0].numpy(), placement) == expected.numpy()).mean() > 0.9999


@pytest.mark.parametrize("suppresses", [False, True])
def test_the_divergence_ignores_order_and_background_and_sees_a_lost_object(suppresses):
    teacher = candidates(12)
    teacher[4:, 4:] *= 1e-3
    moved, lost = teacher.clone(), teacher[1:]
    moved[4:, :4] += 0.2
    found = [float(box_matching.divergence(x, teacher, suppresses)) for x in (teacher.flip(0), moved, lost)]
    assert found[0] == pytest.approx(0, abs=1e-6)
    assert found[1] < 0.01 < 0.05 < found[2]


@pytest.mark.parametrize("suppresses", [False, True])
def test_the_direction_has_the_divergences_curvature(suppresses):
    teacher, generator = candidates(3), torch.Generator().manual_seed(0)
    step = 0.003 * torch.randn(teacher.shape, generator=generator)
    effects = torch.stack([(box_matching.direction(teacher, suppresses, generator) * step).sum() for _ in range(800)])
    expected = box_matching.divergence(teacher + step, teacher, suppresses)
    assert float(effects.square().mean() / 2) == pytest.approx(float(expected), rel=0.15)


@pytest.mark.slow
def test_a_segmenter_is_cut_distilled_and_reported(tmp_path):
    model, data, settings = subject("unet", tmp_path)
    run_whole(model, data, tmp_path / "out", "mIoU", PLAIN | settings | {"refit.rounds": 0, "plain.ratio": 0.7})
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["kept"]["model.up.0"][0] < report["kept"]["model.up.0"][1]
    assert report["student"]["score"] > 80
    assert (
        (tmp_path / "out/report.html").read_text().count('<img class="drawn"') == 2 * len(report["disagreements"]) > 0
    )


def test_a_teacher_that_is_not_for_these_masks_is_refused(tmp_path):
    teacher, data, _ = open_subject(
        "unet", tmp_path, **{"model.labels": CLASSES[1:] + CLASSES[:1], "data.holdout": 0.4}
    )
    with pytest.raises(InputError, match="near chance"):
        teacher.spec.task.check_teacher(teacher, Feed(data, teacher), trained_here=False)
