"""Tables and plain text, from the file to the batch."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

from slimgate.core import InputError
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.columns import Columns
from slimgate.core.data.text_files import list_text_splits, table_samples
from slimgate.core.feeding.feed import open_reader
from tests.support import index_data, make_feed
from tests.texts import LENGTH, WORDS, text_teacher, write_prose, write_reviews

ROWS = [{"text": '"fine" is, it; "é"', "label": 1}, {"text": "NA", "label": 0}]
EXPECTED = [(('"fine" is, it; "é"',), "1"), (("NA",), "0")]


def read(path, content=None, **columns):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    samples = table_samples(path, Columns(DataConfig(path=".", **columns), None), True)
    return [(sample.texts, sample.label) for sample in samples]


def index(path, task="text-classification", **settings):
    return index_data(DataConfig(path=str(path), **settings), task)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"""fine"" is, it; ""é""",1\nNA,0\n'),
        ("a.CSV", '\ufeff Label ;TEXT\r\n1.0;"""fine"" is, it; ""é"""\r\n;\r\n\r\n0.00e+00;NA'),
        ("a.tsv", 'sentence\tlabel\n"fine" is, it; "é"\t1\nNA\t0\n'),
        ("a.tsv", '\ttext\tlabel\n0\t"""fine"" is, it; ""é"""\t1\n1\tNA\t0\n'),
        ("a.csv", 'tweet,sentiment\n"""fine"" is, it; ""é""",1\nNA,0\n'),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.csv", 'text\tlabel\r\n"""fine"" is, it; ""é"""\t1\r\nNA\t0\r\n'.encode("utf-16")),
        ("a.csv", 'text,label\r\n"""fine"" is, it; ""é""",1\r\nNA,0\r\n'.encode("cp1252")),
        ("a.csv", 'Reviews, 2026;\n;\nExported\ntext;label\n"""fine"" is, it; ""é""";1\nNA;0\n'),
    ],
)
def test_each_form_of_a_table_gives_the_same_samples(tmp_path, name, content):
    assert read(tmp_path / name, content) == EXPECTED


def test_windows_1252_that_looks_like_utf_8_in_one_place_is_read(tmp_path):
    assert read(tmp_path / "a.csv", "text,label\n„groß“ und schön,1\n".encode("cp1252")) == [
        (("„groß“ und schön",), "1")
    ]


@pytest.mark.parametrize("rows", [0, 20_000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_one_accent_at_the_end_is_read_right(tmp_path, messages, encoding, rows):
    content = "text\n" + "a plain line; no more\n" * rows + "café €\n"
    assert read(tmp_path / "a.csv", content.encode(encoding))[-1] == (("café €",), None)
    assert ("read as Windows-1252" in messages.text) == (encoding == "cp1252")


@pytest.mark.parametrize("header", ["Unnamed: 0;text;Price, EUR", "a;b,text,owner's", '"a,b,c,d";"text";"e"'])
def test_punctuation_in_a_column_name_is_no_delimiter(tmp_path, header):
    delimiter = "," if ",text" in header else ";"
    assert read(tmp_path / "a.csv", f"{header}\n{delimiter.join('123')}\n") == [(("2",), None)]


def test_parquet_gives_the_same_samples(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == EXPECTED


def test_stray_quotes_in_a_tsv_swallow_no_rows_and_real_ones_hold_a_line_break(tmp_path):
    assert read(tmp_path / "a.tsv", 'text\tlabel\n"a\t1\nb"\t0\n') == [(('"a',), "1"), (('b"',), "0")]
    assert read(tmp_path / "a.tsv", 'text\tlabel\n"a\nb"\t0\n') == [(("a\nb",), "0")]


def test_pairs_are_found_by_their_usual_names_or_named(tmp_path):
    assert read(tmp_path / "a.csv", "hypothesis,premise,label\nb,a,x\n") == [(("a", "b"), "x")]
    columns = {"text_column": "Q", "pair_column": "r", "label_column": "gold"}
    assert read(tmp_path / "a.csv", "r,q,gold,label\nb,a,x,y\n", **columns) == [(("a", "b"), "x")]


def test_empty_texts_are_announced(tmp_path, messages):
    assert read(tmp_path / "a.csv", "text,id\na,1\n ,2\n") == [(("a",), None)]
    assert "1 rows of a.csv that have no text, such as line 3" in messages.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label\na,1\nb,c,0\n", "line 3: 3 values stand under 2"),
        ("a.csv", "text,label\na,\nb,1\n", "line 2: the column label is empty"),
        ("a.csv", "text,text\na,b\n", "named twice"),
        ("a.csv", "x,y,label\na,b,1\n", "data.text_column.*'x', 'y'"),
        ("a.csv", "a fine film,1\na dull film,0\n", "first row names .'a fine film'"),
        ("a.csv", b"text,label\n\xe2\x80\x9d,1\n\xe9,0\n", "is damaged or not UTF-8"),
        ("a.csv", "text,label\na,1".encode("utf-16-le"), "UTF-16 without its mark"),
        ("a.csv", "text,label, Text\na,1,b\n", "named twice"),
        pytest.param("a.csv", "text\n" + "x" * (2**25 + 1), "line 2: Maximum line size", id="endless"),
        ("a.csv", "text,label\n", "holds no rows"),
        ("a.csv", "", "holds no rows"),
        ("a.csv", "\ufeff", "holds no rows"),
        ("a.jsonl", '{"text": "a"}\n[1]\n', "line 2: this is not one JSON object"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "not a list"),
        ("a.parquet", "not Parquet", "Cannot read"),
    ],
)
def test_a_bad_table_is_refused_with_the_place_and_the_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name, content)


def test_files_name_their_splits_and_shards_are_joined(tmp_path):
    (tmp_path / "README.txt").write_text("About this data.")
    for name, count in (("train-0.csv", 30), ("train-1.csv", 20), ("reviews_dev.csv", 10), ("test.csv", 8)):
        (tmp_path / name).write_text("text,label\n" + "".join(f"{name} {n},{n % 2}\n" for n in range(count)))
    assert [len(split.samples) for split in index(tmp_path)] == [50, 10, 8]
    assert [len(split.samples) for split in index(tmp_path / "train-0.csv")] == [22, 2, 6]
    (tmp_path / "train-1.csv").write_text("text\na film\n")
    with pytest.raises(InputError, match=r"no class, such as train-1\.csv, line 2"):
        index(tmp_path)


def test_data_of_the_wrong_kind_is_refused(images, tmp_path):
    with pytest.raises(InputError, match="takes text"):
        index(images)
    with pytest.raises(InputError, match="no column of image paths"):
        index(write_reviews(tmp_path / "a.csv"), "image-classification")


def test_the_digest_follows_texts_labels_and_the_number_of_windows(tmp_path):
    first, second = write_reviews(tmp_path / "a.csv"), write_reviews(tmp_path / "b.csv")
    assert index(first)[0].digest == index(second)[0].digest
    second.write_text(second.read_text().replace("plot", "film"))
    assert index(first)[0].digest != index(second)[0].digest
    prose = write_prose(tmp_path / "a.txt")
    assert len({index(prose, "text-generation", report_windows=most)[2].digest for most in (5, None)}) == 2


@pytest.mark.parametrize("text", ["a line\n" * 900, "word " * 2000, "x" * 9000])
def test_passages_join_up_to_the_file(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    (samples,) = list_text_splits(tmp_path, Columns(DataConfig(path="."), None), False)
    assert len(samples) > 3
    assert "".join(sample.texts[0] for sample in samples) == text


def test_a_pair_is_tokenised_with_types_cut_and_padded(tmp_path, messages):
    teacher = text_teacher(tmp_path, "bert")
    (tmp_path / "train.csv").write_text("text,text_pair,label\n" + "a,b,good\nb,a,bad\na,a,good\nb,b,bad\n")
    (tmp_path / "test.csv").write_text(f"text,text_pair,label\n{'very ' * 40},it,bad\nthe film,fine,good\n")
    spec = teacher.spec.model_copy(update={"preprocessing": teacher.spec.preprocessing.for_training()})
    reader = open_reader(index(tmp_path)[2], spec, torch.device("cpu"))
    reader.check()
    assert "1 of 2 texts" in messages.text
    (batch,) = reader.batches()
    ids, mask, types = batch.inputs
    assert [WORDS[token] for token in ids[0, :6]] == ["<s>", "the", "film", "</s>", "fine", "<pad>"]
    assert (mask.sum(1).tolist(), types[0, :5].tolist()) == ([5, LENGTH], [0, 0, 0, 0, 1])
    assert batch.labels.tolist() == [1, 0]


def test_an_epoch_sees_each_text_once_in_batches_with_little_padding(tmp_path):
    feed = make_feed(text_teacher(tmp_path, "bert"), write_reviews(tmp_path / "a.csv", 600))
    good = sum(sample.label == "good" for sample in feed.data.train.samples)
    assert feed.batch("x", 1, feed.size).labels.sum() == good
    assert feed.batch("x", 0, feed.size).inputs.mask.float().mean() < 0.7
    assert sum(feed.batch("x", number, 32).inputs.mask.float().mean() for number in range(5)) / 5 > 0.8


def test_windows_start_with_the_start_token_and_predict_every_token_once(tmp_path):
    teacher = text_teacher(tmp_path, "llama")
    split = index(write_prose(tmp_path / "a.txt"), "text-generation")[2]
    reader = open_reader(split, teacher.spec, torch.device("cpu"))
    batches = list(reader.batches())
    assert all((batch.inputs.tensors["input_ids"][:, 0] == 0).all() for batch in batches)
    targets = [WORDS[token] for batch in batches for token in batch.targets]
    assert targets == "".join(sample.texts[0] for sample in split.samples).split()
    assert sum(map(len, reader.batches(5))) == 5
