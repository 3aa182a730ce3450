import shutil

import pytest
import timm
import torch
from PIL import Image

from slimgate.core import InputError
from slimgate.core.config.recipe import Augmentation, DataConfig
from slimgate.core.data.images import ImageReader, Preprocessing
from slimgate.core.feeding.feed import open_reader
from tests.support import COLOURS, index_data, make_feed, write_images


def index(folder):
    return index_data(DataConfig(path=str(folder)))


def test_without_split_folders_the_split_is_stratified_and_disjoint(images):
    splits = index(images)
    assert [len(split.samples) for split in splits] == [87, 9, 24]
    assert len({sample.name for split in splits for sample in split.samples}) == 120
    assert all({sample.label for sample in split.samples} == set(COLOURS) for split in splits)


def test_the_last_split_folder_is_only_reported_on(tmp_path):
    for seed, name in enumerate(("train", "val")):
        write_images(tmp_path / name, count=5, seed=seed)
    assert [split.samples[0].name.split("/")[0] for split in index(tmp_path)] == ["train", "train", "val"]
    write_images(tmp_path / "test", count=5, seed=2)
    assert [split.samples[0].name.split("/")[0] for split in index(tmp_path)] == ["train", "val", "test"]


def test_hidden_files_are_no_classes_and_no_images(tmp_path):
    clean = index(write_images(tmp_path, count=5))
    write_images(tmp_path, {".ipynb_checkpoints": (0, 0, 0), "red/.cache": (0, 0, 0), "__MACOSX": (0, 0, 0)}, 2)
    (tmp_path / "red" / "._0.png").write_bytes(b"resource fork")
    (tmp_path / ".DS_Store").write_bytes(b"")
    (tmp_path / "red" / "loop").symlink_to(tmp_path)
    assert index(tmp_path) == clean


def test_the_digest_follows_content_and_not_location(tmp_path):
    first = write_images(tmp_path / "first", count=5)
    second = shutil.copytree(first, tmp_path / "second")
    before = [split.digest for split in index(first)]
    assert [split.digest for split in index(second)] == before
    Image.new("RGB", (40, 32)).save(second / index(second)[2].samples[0].name)
    assert [split.digest == old for split, old in zip(index(second), before, strict=True)] == [True, True, False]


def test_a_flat_folder_has_no_labels(tmp_path):
    train, _, _ = index(write_images(tmp_path) / "red")
    assert {sample.label for sample in train.samples} == {None}


def test_bad_folders_are_refused_with_the_cause(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        index(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no images"):
        index(tmp_path)
    write_images(tmp_path, count=2)
    with pytest.raises(InputError, match="too few samples"):
        index(tmp_path)
    shutil.copy(tmp_path / "red" / "0.png", tmp_path / "stray.png")
    with pytest.raises(InputError, match=r"no class, such as stray\.png"):
        index(tmp_path)


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_preprocessing_equals_timms(images, crop_mode):
    shared = {"crop_pct": 0.9, "crop_mode": crop_mode, "interpolation": "bicubic", "mean": [0.4] * 3, "std": [0.3] * 3}
    ours, image = Preprocessing(image_size=24, **shared), Image.open(images / "red" / "0.png")
    expected = timm.data.create_transform(24, **shared)(image)
    torch.testing.assert_close(ours.normalise(ours.center_crop(ours.resize(image))), expected)


def test_batches_depend_on_seed_and_number_alone(teacher, images, feed):
    feed.batch("x", 0, 8)
    assert torch.equal(*feed.batch("x", 20, 8).inputs, *make_feed(teacher, images).batch("x", 20, 8).inputs)
    assert not torch.equal(*feed.batch("x", 20, 8).inputs, *make_feed(teacher, images, seed=1).batch("x", 20, 8).inputs)


def test_an_epoch_sees_each_image_once(feed):
    assert feed.batch("x", 1, feed.size).labels.bincount().tolist() == [feed.size // 3] * 3


@pytest.mark.parametrize("channels", [1, 3])
def test_decoded_images_share_one_block_and_read_the_same_kept_or_not(images, monkeypatch, channels):
    monkeypatch.setattr("slimgate.core.data.images._DECODED_BYTES", 5 * channels * 16 * 16 + 1)
    shape = {"image_size": 16, "crop_pct": 1, "crop_mode": "squash", "interpolation": "bilinear"}
    preprocessing = Preprocessing(**shape, mean=[0] * channels, std=[1] * channels)
    split, cpu = index(images)[0], torch.device("cpu")
    reader = ImageReader(split, list(COLOURS), cpu, preprocessing, Augmentation(), reread=True)
    first, again = (reader.collate(range(8)).inputs.arrays()["images"] for _ in range(2))
    assert (first == again).all()
    kept = [reader._decoded.get(index) for index in range(8)]
    blocks = [pixels.untyped_storage().data_ptr() for pixels in kept if pixels is not None]
    assert blocks == [blocks[0]] * 5


def test_a_split_that_is_scored_once_keeps_no_images(teacher, images):
    reader = open_reader(index(images)[0], teacher.spec, torch.device("cpu"))
    assert sum(map(len, reader.batches())) == len(reader)
    assert not reader._decoded
