"""Boxes and masks, in the layouts that people keep them in."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import Augmentation, DataConfig
from slimgate.core.data.annotations.boxes import Box
from slimgate.core.data.annotations.classes import find_outputs, name_outputs
from slimgate.core.data.dataset import Split
from slimgate.core.data.photo_reader import PhotoReader
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.data.sources import index_data, index_for_scoring
from tests.photos import CLASSES, mask_of, scene, write_photos


def boxes_in(path, **config):
    return index_data(DataConfig(path=str(path), **config), TASKS["object-detection"])


def masks_in(path, **config):
    return index_data(DataConfig(path=str(path), **config), TASKS["semantic-segmentation"])


def assert_has_the_scenes_boxes(split):
    assert len(split.samples) == 4
    for number, sample in enumerate(split.samples, start=100):
        photo, boxes = scene(number)
        found = list(map(Box.parse, sample.truth))
        assert [box.label for box in found] == [CLASSES[box[0]] for box in boxes]
        in_pixels = np.multiply([box.corners for box in found], photo.size * 2)
        np.testing.assert_allclose(in_pixels, [box[1:] for box in boxes], atol=0.01)


@pytest.mark.parametrize("layout", ["coco", "yolo", "voc"])
def test_each_layout_gives_the_same_boxes_and_splits(layout, tmp_path):
    train, holdout, reporting = boxes_in(write_photos(tmp_path, layout))
    assert len(train.samples) + len(holdout.samples) == 12
    assert_has_the_scenes_boxes(reporting)


def test_one_description_may_be_named(tmp_path):
    assert_has_the_scenes_boxes(boxes_in(write_photos(tmp_path / "yolo", "yolo") / "data.yaml")[2])
    path = write_photos(tmp_path / "coco", "coco") / "annotations/instances_test.json"
    assert_has_the_scenes_boxes(index_for_scoring(DataConfig(path=str(path)), TASKS["object-detection"]))


def test_roboflows_exports_are_read(tmp_path):
    coco, yolo = write_photos(tmp_path / "coco", "coco"), write_photos(tmp_path / "yolo", "yolo")
    for old, new in {"train": "train", "test": "valid"}.items():
        (coco / old).rename(coco / new)
        (coco / f"annotations/instances_{old}.json").rename(coco / new / "_annotations.coco.json")
        for kind in ("images", "labels"):
            (yolo / new).mkdir(exist_ok=True)
            (yolo / kind / old).rename(yolo / new / kind)
    (yolo / "data.yaml").write_text(f"train: ../train/images\nval: ../valid/images\nnc: 3\nnames: {CLASSES}\n")
    assert_has_the_scenes_boxes(boxes_in(coco)[2])
    assert_has_the_scenes_boxes(boxes_in(yolo)[2])


def test_vocs_own_folders_are_split_by_its_lists(tmp_path):
    written, root = write_photos(tmp_path / "written", "voc"), tmp_path / "VOC"
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for split, listed in {"train": "train", "test": "val"}.items():
        for path in (written / split).iterdir():
            shutil.copy(
                path, root / ("Annotations" if path.suffix == ".xml" else "JPEGImages") / f"{split[1]}{path.name}"
            )
        names = sorted(f"{split[1]}{path.stem}" for path in (written / split).glob("*.png"))
        (root / f"ImageSets/Main/{listed}.txt").write_text("\r\n".join(names))
    assert_has_the_scenes_boxes(boxes_in(root)[2])


def test_a_test_split_with_no_boxes_gives_way_to_the_validation_split(tmp_path):
    (write_photos(tmp_path, "yolo") / "labels/train/00.txt").unlink()
    (tmp_path / "images/secret").mkdir()
    scene(300)[0].save(tmp_path / "images/secret/00.png")
    (tmp_path / "data.yaml").write_text((tmp_path / "data.yaml").read_text() + "test: images/secret\n")
    assert_has_the_scenes_boxes(boxes_in(tmp_path)[2])


def test_an_outline_stands_for_its_box_and_a_photo_without_labels_for_none(tmp_path):
    write_photos(tmp_path, "yolo")
    (tmp_path / "labels/test/00.txt").write_text("\ufeff1 0.1 0.2 0.5 0.1 0.3 0.6\r\n\r\n")
    (tmp_path / "labels/test/01.txt").unlink()
    first, second, *_ = boxes_in(tmp_path)[2].samples
    assert (first.truth, second.truth) == (("green thing (0.1, 0.1, 0.5, 0.6)",), ())


@pytest.mark.parametrize(
    ("layout", "name", "content", "cause"),
    [
        ("yolo", "labels/train/03.txt", "0 40 30 20 24", "Line 1 of .*03.txt .* far outside"),
        ("yolo", "labels/train/03.txt", "0 .5 .5 .1 .1\n7 .5 .5 .1 .1", "Line 2 .* class 7"),
        ("yolo", "labels/train/03.txt", "0 .5 .5 .1", "centre, width and height"),
        ("voc", "train/03.xml", "<annotation><object>", "03.xml is not in VOC's format"),
        ("voc", "train/gone.xml", "<annotation/>", "photo gone, which is not in the data"),
        ("coco", "annotations/instances_train.json", '{"images": [', "instances_train.json is no JSON"),
        ("coco", "annotations/instances_train.json", '{"images": [], "annotations": []}', "categories"),
        ("plain", "train/03.txt", "0 .5 .5 .1 .1", "03.txt may hold labels"),
    ],
)
def test_a_faulty_file_is_named(layout, name, content, cause, tmp_path):
    (write_photos(tmp_path, layout) / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        boxes_in(tmp_path)


def test_boxes_for_a_photo_before_its_rotation_are_refused(tmp_path):
    write_photos(tmp_path, "coco")
    (exif := Image.Exif())[0x0112] = 6
    scene(0)[0].save(tmp_path / "train/00.png", exif=exif)
    with pytest.raises(InputError, match="96 by 64 pixels, and it is shown as 64 by 96"):
        boxes_in(tmp_path)


def test_a_class_can_be_ignored_and_a_changed_box_changes_the_digest(tmp_path):
    before = boxes_in(write_photos(tmp_path, "coco"))[2]
    assert not any("red" in box for x in boxes_in(tmp_path, ignore=["red thing"])[2].samples for box in x.truth)
    content = json.loads((path := tmp_path / "annotations/instances_test.json").read_text())
    content["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(content))
    after = boxes_in(tmp_path)[2]
    assert Box.parse(after.samples[0].truth[0]).is_ignored
    assert after.digest != before.digest


def test_cocos_numbers_may_be_saved_as_text(tmp_path):
    clean = boxes_in(write_photos(tmp_path, "coco"))[2]
    path = tmp_path / "annotations/instances_test.json"
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=str, parse_float=str)))
    assert '"iscrowd": "0"' in path.read_text()
    assert boxes_in(tmp_path)[2].samples == clean.samples


def test_classes_find_their_outputs_by_name_and_else_by_number():
    split = Split(root="data", samples=[], digest="")
    assert find_outputs(split, {"Traffic_Light"}, ["N/A", "traffic light"]) == {"Traffic_Light": 1}
    assert find_outputs(split, {"0", "1", "2"}, ["wall", "sky"], first_value=1) == {"1": 0, "2": 1}
    with pytest.raises(InputError, match="no class named sofa"):
        find_outputs(split, {"sofa"}, ["couch"])
    assert find_outputs(split, {"pothole"}, ["pothole", "pothole"]) == {"pothole": 1}
    assert find_outputs(split, {"1"}, ["0", "1"], first_value=1) == {"1": 0}
    assert name_outputs(3, {1: "cat", 2: "dog"}) == ["0", "cat", "dog"]
    assert name_outputs(2, {1: "cat", 2: "dog"}) == ["cat", "dog"]


def reader_of(split, **augment):
    rules = PhotoRules(resize="stretch", image_size=64, height=64, width=96, mean=[0] * 3, std=[1] * 3)
    outputs = find_outputs(split, split.classes.values(), CLASSES)
    return PhotoReader(split, torch.device("cpu"), rules, Augmentation(**augment), outputs)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_masks_are_read_by_their_values_in_any_mode(mode, tmp_path):
    for path in write_photos(tmp_path, "masks").glob("*/masks/*"):
        mask = Image.open(path).convert(mode)
        if mode == "P":
            mask.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
        path.unlink()
        mask.save(path.with_stem(f"{path.stem}_mask"))
    split = masks_in(tmp_path)[2]
    found = reader_of(split).mask(split.samples[1], scene(101)[0].size)
    np.testing.assert_array_equal(found, mask_of(101).astype(np.int8))


def test_white_is_a_class_where_masks_have_only_black_beside_it(tmp_path):
    (write_photos(tmp_path, "masks") / "classes.txt").unlink()
    assert masks_in(tmp_path, ignore_value=0)[0].classes == {1: "1", 2: "2", 255: "255"}
    for path in tmp_path.glob("*/masks/*"):
        Image.open(path).point(lambda value: 255 * (value < 255)).save(path)
    assert masks_in(tmp_path)[0].classes == {0: "0", 255: "1"}


@pytest.mark.parametrize(
    ("mask", "cause"),
    [(scene(3)[0], "03.png has colours"), (Image.new("L", (101, 67), 9), "value 9, and classes.txt names only 3")],
)
def test_a_faulty_mask_is_refused(mask, cause, tmp_path):
    mask.save(write_photos(tmp_path, "masks") / "train/masks/03.png")
    with pytest.raises(InputError, match=cause):
        masks_in(tmp_path)


def test_masks_in_a_folder_of_any_other_name_are_not_taken_for_photos(tmp_path):
    for folder in write_photos(tmp_path, "masks").glob("*/masks"):
        folder.rename(folder.with_name("answers"))
    with pytest.raises(InputError, match="looks like a mask"):
        masks_in(tmp_path)


def test_a_mask_follows_its_photo_through_crops_mosaics_and_flips(tmp_path):
    reader = reader_of(masks_in(write_photos(tmp_path, "masks"))[0])
    batch = reader.collate([0] * 30, [np.random.default_rng(seed) for seed in range(30)])
    pixels, masks = batch.inputs.arrays()["images"], np.stack([row.detail for row in batch.truth])
    shown = np.where(pixels.max(1) > 0.5, pixels.argmax(1), -1)
    assert (shown == masks).mean((1, 2)).min() > 0.97
    assert len({mask.tobytes() for mask in masks}) > 15
    assert len(np.unique(masks)) == 4 > len(np.unique(mask_of(0)))  # The mosaics bring in other photos.
