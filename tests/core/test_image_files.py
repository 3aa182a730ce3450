"""Images as people have them."""

import io
import json
import os
import shutil
import tarfile
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from slimgate.core import InputError
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data import file_checks
from slimgate.core.data.decoding import open_image
from slimgate.core.serving.pixels import decode
from tests.support import COLOURS, index_data, write_images

CLEAN = Image.fromarray(np.repeat(np.arange(0, 240, 10, np.uint8).reshape(4, 6, 1), 3, 2))


def index(path, **settings):
    return index_data(DataConfig(path=str(path), **settings))


def content(path):
    """What a model would be shown, in training and in reporting."""
    train, holdout, reporting = index(path)
    return [
        sorted((x.label, open_image(split.root, x.name).tobytes()) for split in splits for x in split.samples)
        for splits in ((train, holdout), (reporting,))
    ]


def saved(image, form, **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


@pytest.fixture
def clean(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write_images(tmp_path / "clean" / split, count=4, seed=seed)
    return tmp_path / "clean"


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(CLEAN.rotate(90, expand=True), "PNG", exif=exif)


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved(CLEAN, "WEBP", lossless=True),
        lambda: saved(CLEAN.convert("L"), "PNG"),
        lambda: saved(CLEAN.convert("CMYK"), "TIFF"),
        lambda: saved(CLEAN.quantize(), "PNG"),
        lambda: saved(CLEAN.convert("RGBA"), "PNG"),
        lambda: saved(CLEAN.convert("LA"), "PNG"),
        lambda: saved(Image.fromarray(np.asarray(CLEAN)[..., 0].astype(np.uint16) * 257), "PNG"),
        lambda: saved(Image.fromarray(np.asarray(CLEAN)[..., 0].astype(np.uint16) * 257), "PPM"),
        lambda: saved(
            Image.merge("LA", [Image.new("L", CLEAN.size), CLEAN.convert("L").point(lambda x: 255 - x)]), "PNG"
        ),
        turned,
    ],
    ids=["webp", "grey", "cmyk", "palette", "alpha", "grey alpha", "16-bit", "16-bit pgm", "drawn in alpha", "exif"],
)
def test_each_form_of_an_image_gives_the_same_pixels(make):
    assert decode(make()).convert("RGB").tobytes() == CLEAN.tobytes()


def test_an_image_over_the_limit_or_of_no_known_range_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="no known range"):
        decode(saved(CLEAN.convert("F"), "TIFF"))
    monkeypatch.setattr("slimgate.core.serving.pixels.MOST_PIXELS", 23)
    with pytest.raises(ValueError, match="over 23 pixels"):
        decode(saved(CLEAN, "PNG"))


@pytest.mark.parametrize("name", ["valid", "Validation", "dev", "TEST"])
def test_odd_names_nesting_and_links_give_the_same_data(clean, tmp_path, name):
    for number, path in enumerate(clean.rglob("*.png")):
        split = "Train" if path.parts[-3] == "train" else name
        target = tmp_path / "my dätä" / split / path.parts[-2] / "2026 été" / f"a b.{number}.PNG"
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(path)
    assert content(tmp_path / "my dätä") == content(clean)


def test_an_accent_in_a_class_is_one_class_however_it_is_spelled(tmp_path):
    for split, form in (("train", "NFC"), ("val", "NFD")):
        classes = {unicodedata.normalize(form, "café"): (0, 0, 0), "tea": (9, 9, 9)}
        write_images(tmp_path / split, classes, 3, seed=len(split))
    assert {sample.label for split in index(tmp_path) for sample in split.samples} == {"café", "tea"}


def test_tables_of_paths_give_the_same_data(clean, tmp_path):
    (folder := tmp_path / "listed" / "photos").mkdir(parents=True)
    for split in ("train", "val"):
        rows = ["File Name;Label"]
        for number, path in enumerate(clean.glob(f"{split}/*/*.png")):
            shutil.copy(path, folder / f"{split}{number}.png")
            rows.append(f"photos\\{split}{number}.png;{path.parent.name}")
        (folder.parent / f"{split}.csv").write_text("\n".join(rows))
    assert content(folder.parent) == content(clean)
    assert sum(len(split.samples) for split in index(folder.parent / "train.csv")) == 12
    (folder / "val1.png").unlink()
    with pytest.raises(InputError, match=r"val\.csv, line 3: there is no file"):
        index(folder.parent)


def write_shard(path, images, field):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for number, image in enumerate(images):
            label = json.dumps({"label": image.parent.name}) if field == "json" else image.parent.name + "\n"
            for suffix, data in {"png": image.read_bytes(), field: label.encode()}.items():
                member = tarfile.TarInfo(f"./{number:04}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(("suffix", "field"), [("tar", "cls"), ("tar.gz", "json")])
def test_webdataset_shards_give_the_same_data(clean, tmp_path, suffix, field):
    for split in ("train", "val"):
        images = sorted(clean.glob(f"{split}/*/*.png"))
        for number in range(2):
            write_shard(tmp_path / "shards" / f"{split}-{number:03}.{suffix}", images[number::2], field)
    assert content(tmp_path / "shards") == content(clean)


@pytest.mark.parametrize("members", [4, 4.5])
def test_a_shard_that_is_cut_short_is_refused(clean, tmp_path, members):
    write_shard(shard := tmp_path / "a.tar", clean.glob("train/*/*.png"), "cls")
    with tarfile.open(shard) as tar:
        end = tar.getmembers()[4].offset + int(2000 * (members - 4))
    os.truncate(shard, end)
    with pytest.raises(InputError, match=r"Cannot read .*a\.tar"):
        index(shard)


def test_hugging_face_parquet_gives_the_same_data(clean, tmp_path):
    names = list(COLOURS)[::-1]
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    (tmp_path / "hub" / "data").mkdir(parents=True)
    for split, stored in {"train": "train", "val": "validation"}.items():
        images = clean.glob(f"{split}/*/*.png")
        rows = [
            {"image": {"bytes": x.read_bytes(), "path": x.name}, "label": names.index(x.parent.name)} for x in images
        ]
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
        pyarrow.parquet.write_table(table, tmp_path / "hub" / "data" / f"{stored}-00000-of-00001.parquet")
    assert content(tmp_path / "hub") == content(clean)


def test_damaged_images_are_counted_and_named_and_fatal_above_a_share(clean, messages):
    os.truncate(clean / "train/red/0.png", 0)
    os.truncate(clean / "val/red/1.png", 100)
    with pytest.raises(InputError, match=r"2 of 24 .*train/red/0\.png \(it is empty\), val/red/1\.png \(.*truncated"):
        index(clean)
    assert sum(len(split.samples) for split in index(clean, max_damaged=0.1)) == 22
    assert "val/red/1.png" in messages.text


def test_a_leak_and_a_class_that_is_not_reported_on_are_announced(clean, messages):
    shutil.rmtree(clean / "val" / "blue")
    shutil.copy(clean / index(clean)[0].samples[-1].name, clean / "val" / "red" / "copy.png")
    assert len(index(clean)[2].samples) == 8
    assert "1 of 9 samples are not scored, as another split has them: val/red/copy.png is train/" in messages.text
    assert "no samples of blue" in messages.text
    shutil.rmtree(clean / "train" / "green")
    with pytest.raises(InputError, match=r"train split .* no samples of: green"):
        index(clean)


def test_only_a_changed_file_is_read_again_even_with_its_old_time_and_size(clean, monkeypatch):
    monkeypatch.setattr(file_checks, "_SETTLED_NANOSECONDS", 0)
    Image.new("RGB", (8, 8), "red").save(path := clean / "val/red/new.bmp")
    before, status, read, examine = index(clean), path.stat(), [], file_checks._examine
    monkeypatch.setattr(file_checks, "_examine", lambda kind, path: read.append(path) or examine(kind, path))
    assert (index(clean), read) == (before, [])
    Image.new("RGB", (8, 8), "blue").save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert index(clean)[2].digest != before[2].digest
    assert read == [str(path)]


def test_names_that_are_nearly_those_of_splits_are_understood_or_refused(clean):
    expected = content(clean)
    (clean / "train").rename(clean / "Training")
    (clean / "val").rename(clean / "Testing")
    assert content(clean) == expected
    (clean / "Training").rename(clean / "train_images")
    assert content(clean) == expected
    shutil.copy(clean / "train_images/red/0.png", clean / "train_images")
    with pytest.raises(InputError, match="look like splits"):
        index(clean)


def test_a_table_in_each_split_is_read_and_one_of_two_is_not_guessed(clean, tmp_path, messages):
    for split in ("train", "val"):
        (folder := tmp_path / "flat" / split).mkdir(parents=True)
        images = {f"{n}.png": path for n, path in enumerate(clean.glob(f"{split}/*/*.png"))}
        for name, path in images.items():
            shutil.copy(path, folder / name)
        rows = "".join(f"{name},{path.parent.name}\n" for name, path in images.items())
        (folder / "metadata.csv").write_text("file_name,label\n" + rows)
    shutil.copy(folder / "0.png", folder / "forgotten.png")
    assert content(folder.parent) == content(clean)
    assert "Skipped 1 images that are not listed" in messages.text
    shutil.copy(folder / "metadata.csv", folder / "sample_submission.csv")
    with pytest.raises(InputError, match="several tables"):
        index(folder)


def test_a_link_to_an_archive_keeps_its_suffix_and_a_new_one_replaces_the_old_copy(clean, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "all.tar").symlink_to(tmp_path / "blob")
    for split in ("train", "val"):
        write_shard(tmp_path / "blob", clean.glob(f"{split}/*/*.png"), "cls")
        assert sum(len(found.samples) for found in index(tmp_path / "all.tar")) == 12
    assert len(list(tmp_path.glob("cache/slimgate/unpacked/*/*/"))) == 1
