"""Tables in more forms and of any size, very long texts, and images of odd shapes and depths."""

import gzip
import json
from collections import Counter

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from slimgate.core import InputError
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data import lines, text_files
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.tokens import TextReader
from slimgate.core.feeding.feed import open_reader
from tests.core.test_text_data import EXPECTED, ROWS, index, read
from tests.support import IMAGE_TASK, index_data, make_data
from tests.texts import WORDS, text_teacher, write_passages, write_table

FRAME = pandas.DataFrame(ROWS)
BODY = '"""fine"" is, it; ""é""",1\nNA,0\n'
WRITERS = {
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "indexed.xlsx": lambda path: FRAME.to_excel(path, startrow=2),
    "a.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "windows.CSV.GZ": lambda path: path.write_bytes(gzip.compress(f"text,label\n{BODY}".encode("cp1252"))),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"), indent=1)),
    **{
        f"{layout}.json": lambda path, layout=layout: FRAME.to_json(path, orient=layout)
        for layout in ("records", "columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_form_gives_the_same_samples(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("title", ["Reviews, 2026", "Export of 3 May,final", "Films, review, 2026", "Films, review"])
def test_a_title_may_have_commas(title, tmp_path):
    assert read(tmp_path / "a.csv", f"{title}\ntext,label\n{BODY}") == EXPECTED
    assert read(tmp_path / "a.csv", f"{title}\ntext;label\nfine;1\n") == [(("fine",), "1")]


def test_plain_ascii_brings_no_warning(tmp_path, caplog):
    assert (read(tmp_path / "a.csv", "text,label\nfine,1\n"), caplog.text) == ([(("fine",), "1")], "")


def test_a_row_that_holds_a_known_name_is_no_header(tmp_path):
    assert read(tmp_path / "a.csv", "text,label\nfine,review\nx,y\n") == [(("fine",), "review"), (("x",), "y")]
    assert read(tmp_path / "a.csv", "text,kind,format\nhi,review,text\n") == [(("hi",), None)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", "text,label\n", "Cannot read"),
        ("a.csv.gz", gzip.compress(b"text,label\n" + b"fine,1\n" * 99, mtime=0)[:-9], "Cannot read"),
        ("a.json", '[{"text": "a"}', "Cannot read"),
        ("a.json", "[1, 2]", "list of objects"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists"),
    ],
)
def test_a_bad_one_is_refused(name, content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_an_accent_beyond_the_first_block_is_read_right(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK", 64)
    content = "text\n" + "a plain line\n" * 40 + "éé€\n" * 40
    assert read(tmp_path / "a.csv", content.encode(encoding))[-1] == (("éé€",), None)


def numbered(path, count, start=0):
    rows = [(f"text {n}", "rare" if n == count - 1 else n % 2) for n in range(start, count)]
    return write_table(path, ["text", "label"], rows)


def test_metadata_beside_the_tables_is_not_read_and_a_packed_split_is(tmp_path):
    numbered(tmp_path / "train.csv", 50)
    (tmp_path / "dataset_info.json").write_text('{"rows": 50}')
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress((tmp_path / "train.csv").read_bytes()))
    (tmp_path / "test.csv.gz").write_bytes(gzip.compress(b"text,label\nnew,0\nother,1\n"))
    train, holdout, reporting = (len(split.samples) for split in index(tmp_path))
    assert (train + holdout, reporting) == (50, 2)


def test_a_large_table_gives_an_even_sample_that_has_each_class(tmp_path, messages):
    found = read(numbered(tmp_path / "a.csv", 10_000), max_rows=200)
    numbers, classes = [int(text.split()[1]) for (text,), _ in found], Counter(label for _, label in found)
    assert (len(found), numbers, classes["rare"]) == (200, sorted(numbers), 1)
    assert abs(classes["0"] - classes["1"]) < 10
    assert np.diff(numbers).max() < 150
    assert "10,000 rows or passages, of which an even sample of 200" in messages.text
    assert len({*found} & {*read(numbered(tmp_path / "a.csv", 10_500), max_rows=200)}) > 180


def test_shards_share_the_rows_and_long_texts_leave_room_for_fewer(tmp_path, monkeypatch):
    numbered(tmp_path / "train-0.csv", 4000, 1000), numbered(tmp_path / "train-1.csv", 6000, 5000)
    names = Counter(x.name[:7] for split in index(tmp_path, max_rows=200) for x in split.samples)
    assert sum(len(split.samples) for split in index(tmp_path, max_rows=4000)) == 4000
    assert names == pytest.approx({"train-0": 150, "train-1": 50}, abs=2)
    monkeypatch.setattr("slimgate.core.data.thinning._LEAST_CHARACTERS", 0)
    assert len(read(write_table(tmp_path / "a.csv", ["text"], [["x" * 5000]] * 300), max_rows=200)) == 20


def test_a_sample_keeps_each_query_with_its_passages(tmp_path):
    splits = index(write_passages(tmp_path / "a.csv", 200), "reranking", max_rows=403)
    assert [len(x.scores) for split in splits for x in split.samples] == [8] * 50


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_a_column_that_nothing_reads_is_not_kept(name, tmp_path):
    frame = FRAME.assign(html="x" * 1000, flag=1)
    (frame.to_parquet if name == "a.parquet" else frame.to_csv)(tmp_path / name, index=False)
    first, _ = Columns(DataConfig(path="."), None).read(tmp_path / name).values()
    assert (first["html"], int(first["flag"]), first["text"]) == ("x" * 64, 1, ROWS[0]["text"])
    assert read(tmp_path / name, text_column="html")[0] == (("x" * 1000,), "1")
    assert (
        read(tmp_path / "b.csv", f"body,hypothesis,label\n{'x' * 99},y,1", pair_column="hypothesis")[0][0][0]
        == "x" * 99
    )


def test_running_text_has_the_same_passages_when_it_is_streamed(tmp_path):
    rng = np.random.default_rng(0)
    text = "".join("word " * count + "\n" for count in rng.integers(0, 900, 200))
    (tmp_path / "a.txt").write_text(text)
    assert list(text_files._passages(tmp_path / "a.txt")) == text_files._PASSAGE.findall(text)


def test_long_texts_are_shortened_to_the_same_tokens(tmp_path):
    tokenization, rng = text_teacher(tmp_path, "bert").spec.preprocessing, np.random.default_rng(0)
    pairs = [tuple(" ".join(rng.choice(WORDS[4:], n)) for n in rng.choice([3, 9, 20, 60, 90], 2)) for _ in range(40)]
    samples = [Sample("", None, texts) for texts in [*pairs, (pairs[0][0] * 900,)]]
    reader = TextReader(Split(root="", samples=samples, digest=""), None, torch.device("cpu"), tokenization)
    whole = tokenization.open_tokenizer(truncate=True)
    assert [reader.encode(n).ids for n in range(len(samples))] == [whole.encode(*x.texts).ids for x in samples]


@pytest.mark.parametrize("size", [(301, 3), (2, 97)])
def test_a_strip_gives_the_crop_of_its_whole_resize(size, teacher):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    preprocessing = teacher.spec.preprocessing
    whole = transforms.pil_to_tensor(transforms.resize(image, [32], InterpolationMode.BILINEAR))
    assert max((pixels := preprocessing.resize(image)).shape) < 17 * 32
    assert (preprocessing.center_crop(pixels).int() - preprocessing.center_crop(whole)).abs().max() <= 1


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_fewer_bits_in_a_16_bit_file_give_the_8_bit_pixels(bits, teacher, tmp_path, messages):
    rng = np.random.default_rng(0)
    for number in range(30):
        pixels = rng.integers(256 if number % 3 else 12, size=(8, 8), dtype=np.uint16)  # Some are dark.
        for folder, values in {"deep": pixels << bits - 8, "plain": pixels.astype(np.uint8)}.items():
            (path := tmp_path / folder / ["red", "blue"][number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(path / f"{number}.png")

    def first_batch(folder):
        spec = IMAGE_TASK.fitted(teacher, make_data(folder)).spec
        return next(iter(open_reader(index_data(DataConfig(path=str(folder)))[0], spec, torch.device("cpu")).batches()))

    torch.testing.assert_close(*(first_batch(tmp_path / x).inputs.tensors for x in ("deep", "plain")))
    assert (f"read as {bits}-bit data" in messages.text) == (bits < 16)
