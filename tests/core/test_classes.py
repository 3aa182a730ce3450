"""Labels as people write them, in every kind of source."""

import io
import json
import shutil
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from slimgate.core import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.sources import index_for_scoring
from tests.support import index_data, write_images

TEXT, IMAGE = "text-classification", "image-classification"


def picture(number):
    Image.new("RGB", (4, 4), (number % 256, number // 256, 0)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


class Source:
    """Sample n is the same text or picture in whichever split it stands."""

    def __init__(self, folder, kind):
        self.folder, self.kind, self.task = folder, kind, TEXT if kind == "texts" else IMAGE

    def write(self, split, labels, first=0, column="label"):
        rows = [f"{'text' if self.kind == 'texts' else 'path'};{column}"]
        for number, label in enumerate(labels, first):
            path = self.folder / (f"{split}/{label}" if self.kind == "folders" else "") / f"{number}.png"
            rows.append(f"{number}.png;{label}")
            if self.kind != "texts":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(picture(number))
        if self.kind != "folders":
            (self.folder / f"{split}.csv").write_text("\n".join(rows))

    def index(self, model=None, **settings):
        return [self._classes(x) for x in index_data(DataConfig(path=str(self.folder), **settings), self.task, model)]

    def scored(self):
        return self._classes(index_for_scoring(DataConfig(path=str(self.folder)), TASKS[self.task]))

    def classes(self, labels, model=None, column="label", **settings):
        self.write("train", labels * 3, column=column)
        found = {number: name for split in self.index(model, **settings) for number, name in split.items()}
        return [found[number] for number in range(len(labels))]

    def _classes(self, split):
        return {int((x.texts or [x.name])[0].rpartition("/")[2][:-4]): x.label for x in split.samples}


@pytest.fixture(params=["texts", "listing", "folders"])
def source(request, tmp_path):
    return Source(tmp_path, request.param)


@pytest.fixture(params=["texts", "listing"])
def table(request, tmp_path):
    return Source(tmp_path, request.param)


@pytest.mark.parametrize(
    ("written", "model", "expected"),
    [
        (["spam", "spam", "Spam", "ham"], None, ["spam", "spam", "spam", "ham"]),
        (["TRUE", "True", "True", "False"], None, ["True", "True", "True", "False"]),
        (["café", unicodedata.normalize("NFD", "café"), "tea"], None, ["café", "café", "tea"]),
        (["1E+00", "1.0", "1,0", "1", "0,00", "0.0e+00"], ["bad", "good"], ["1", "1", "1", "1", "0", "0"]),
        (["-1", "-1.0", "+1", "1"], ["bad", "good"], ["-1", "-1", "1", "1"]),
        (["1,5", "2,0"], None, ["1,5", "2"]),
        (["a", "A"], None, ["a", "A"]),
        (["us", "US"], ["us", "US"], ["us", "US"]),
        (["nan", "eng"], ["eng", "nan"], ["nan", "eng"]),
        (["None", "mild"], None, ["None", "mild"]),
    ],
)
def test_spellings_of_a_class_are_one_class(source, written, model, expected):
    assert source.classes(written, model) == expected


@pytest.mark.parametrize("missing", ["", "NaN", "n/a", "#N/A", "#DIV/0!", "#NAME?", "NULL", "<NA>", "NA", "None"])
def test_a_missing_label_is_no_class(table, missing):
    with pytest.raises(InputError, match=r"train\.csv, line 4: the column label is .*, which is no class"):
        table.classes(["0", "1", missing])


def test_a_folder_of_missing_labels_is_no_class(tmp_path):
    with pytest.raises(InputError, match="train/NaN is NaN, which is no class"):
        Source(tmp_path, "folders").classes(["cat", "dog", "NaN"])


def test_a_comma_that_may_mark_thousands_is_not_guessed(table):
    with pytest.raises(InputError, match=r"line 3: the column label is 1,000"):
        table.classes(["0", "1,000"])


def test_of_two_label_columns_the_model_or_the_user_chooses(table):
    rows, columns = ["books;Positive", "toys;negative"], "category;sentiment"
    assert table.classes(rows, ["NEGATIVE", "POSITIVE"], columns) == ["Positive", "negative"]
    assert table.classes(rows, ["books", "toys"], columns) == ["books", "toys"]
    with pytest.raises(InputError, match="category or sentiment"):
        table.classes(["books;1", "toys;0"], ["bad", "good"], columns)
    assert table.classes(rows, None, columns, label_column="sentiment") == ["Positive", "negative"]
    for model in (None, ["ham", "spam"]):
        with pytest.raises(InputError, match=r"category or sentiment\. Name one in data\.label_column"):
            table.classes(rows, model, columns)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (["NEGATIVE", "POSITIVE"], ["positive", "negative"]),
        (None, ["positive", "negative"]),
        (["good", "bad"], ["0", "1"]),
    ],
)
def test_parquet_texts_take_the_names_of_their_classes_unless_only_numbers_fit(tmp_path, model, expected):
    features = {"label": {"names": ["positive", "negative"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for split, numbers in {"train": range(8), "validation": (8, 9), "test": (10, 11)}.items():
        rows = [{"text": f"{n}.png", "label": -1 if split == "test" else n % 2} for n in numbers]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), tmp_path / f"{split}.parquet")
    assert Source(tmp_path, "texts").index(model)[2] == {8: expected[0], 9: expected[1]}


@pytest.mark.parametrize("classes", [["0", "1"], ["-1", "1"]])
@pytest.mark.parametrize(("filler", "column"), [("", "id"), ("", "label"), ("-1", "label"), ("unknown", "label")])
def test_an_unlabelled_test_split_yields_to_dev(source, messages, classes, filler, column):
    source.write("train", classes * 4)
    source.write("dev", classes, first=10)
    source.write("test", [filler] * 3, first=20, column=column)
    assert source.index()[2] == source.scored() == dict(enumerate(classes, 10))
    assert "has no labels, so the report is on the validation split" in messages.text


def test_a_stored_model_is_not_scored_on_the_train_split_in_place_of_an_unlabelled_one(tmp_path):
    (tmp_path / "train.csv").write_text("text,label\nfine,good\ndull,bad\n")
    (tmp_path / "test.csv").write_text("text\nwitty\nweak\n")
    with pytest.raises(InputError, match="Only the train split"):
        index_for_scoring(DataConfig(path=str(tmp_path)), TASKS["text-classification"])


@pytest.mark.parametrize("filler", ["-1", "NaN"])
def test_data_that_holds_only_a_filler_has_no_labels(source, filler):
    assert source.classes([filler] * 2, ["bad", "good"]) == [None, None]


def test_no_sample_is_scored_that_an_earlier_use_has_seen(source, messages):
    source.write("train", ["cat", "dog"] * 4)
    source.write("val", ["cat", "dog"] * 3, first=6)
    source.write("test", ["cat", "dog"] * 2, first=10)
    assert [sorted(split) for split in source.index()] == [list(range(8)), [8, 9], [10, 11, 12, 13]]
    assert "4 of 6 samples are not scored, as another split has them" in messages.text
    source.write("test", ["cat", "dog"] * 4, first=6)
    train, holdout, reporting = source.index()
    assert sorted(train | holdout) == list(range(8))
    assert sorted(reporting) == sorted(source.scored()) == list(range(8, 14))


def test_copies_do_not_straddle_the_splits_that_are_made(tmp_path):
    for path in sorted(write_images(tmp_path, count=30).glob("*/1*.png")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    splits = [{(tmp_path / x.name).read_bytes() for x in y.samples} for y in index_data(DataConfig(path=str(tmp_path)))]
    assert sum(map(len, splits)) == len(set.union(*splits)) == 90


def test_many_small_classes_keep_most_of_their_samples_for_training(tmp_path):
    source = Source(tmp_path, "texts")
    source.write("train", list(range(1000)) * 3)
    source.write("val", range(1000), first=3000)
    assert [len(split) for split in source.index()] == [2700, 300, 1000]
