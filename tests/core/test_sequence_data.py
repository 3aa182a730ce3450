"""Recordings and pairs of texts, as people keep them."""

import json

import numpy as np
import pytest

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import DataConfig
from slimgate.core.serving import audio
from tests.sequences import RATE, chirps, encoded, sentences, write_data, write_table
from tests.support import index_data

TEXTS = sentences(10)


def index(path, task="speech-recognition", **config):
    return index_data(DataConfig(path=str(path), **config), task)


def everything(splits):
    return sorted(sample for split in splits for sample in split.samples)


@pytest.mark.parametrize(
    ("form", "rate", "layout"),
    [
        ("wav", 8000, "mono"),
        ("wav", 44_100, "5.1"),
        ("flac", 96_000, "stereo"),
        ("mp3", 22_050, "stereo"),
        ("ogg", 48_000, "mono"),
        ("m4a", 44_100, "stereo"),
    ],
)
def test_any_format_rate_and_number_of_channels_gives_the_same_sound(form, rate, layout):
    expected, samples = chirps(1), audio.decode(encoded(chirps(1, rate=rate), form, rate, layout), RATE, 9)
    assert len(samples) == pytest.approx(RATE, rel=0.03)
    assert np.linalg.norm(samples[:RATE] - expected) < 0.15 * np.linalg.norm(expected)


def test_a_tag_in_a_legacy_encoding_does_no_harm():
    plain, title = encoded(chirps(1)), b"LIST\x12\0\0\0INFOINAM\x06\0\0\0Caf\xe9 \0"
    tagged = plain.replace(b"data", title + b"data", 1)
    np.testing.assert_array_equal(audio.decode(tagged, RATE, 9), audio.decode(plain, RATE, 9))


def test_a_blank_transcript_is_not_taken_for_silence(tmp_path, messages):
    table = write_data(tmp_path, "whisper") / "train/metadata.csv"
    write_table(table, [("file_name", "text"), *((f"{n}.wav", text) for n, text in enumerate(["", *TEXTS]))])
    assert sorted(sample.truth[0] for sample in everything(index(table))) == sorted(TEXTS)
    assert "1 rows of metadata.csv have no transcript" in messages.text


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(chirps(1)))
    with pytest.raises(ValueError, match="no recording"):
        audio.decode(b"ffconcat version 1.0\nfile private.wav\n", RATE, 9)


@pytest.mark.parametrize("content", [b"", b"not a sound", encoded(chirps(1), "m4a")[:3000]])
def test_a_damaged_recording_is_named(content, tmp_path, messages):
    (write_data(tmp_path, "whisper") / "train/3.wav").write_bytes(content)
    with pytest.raises(InputError, match=r"1 of 24 recordings .* train/3\.wav \(it is"):
        index(tmp_path)
    assert len(everything(index(tmp_path, max_damaged=0.1))) == 23


def test_each_layout_of_recordings_gives_the_same_splits(tmp_path):
    expected = index(write_data(tmp_path, "whisper"))
    assert (expected[2].samples[0].name, expected[2].samples[0].truth) == ("test/0.wav", (sentences(12, 1)[0],))
    rows = {
        split: [(x.name, x.truth[0]) for x in everything(expected) if x.name.startswith(split)]
        for split in ("train", "test")
    }

    def same():
        return [sorted(split.samples) for split in index(tmp_path)] == [sorted(split.samples) for split in expected]

    for table in list(tmp_path.rglob("*.csv")):
        table.unlink()
    assert [sorted(x.name for x in split.samples) for split in index(tmp_path)] == [
        sorted(x.name for x in split.samples) for split in expected
    ]
    assert not index(tmp_path)[2].has_truth

    write_table(tmp_path / "speakers.csv", [("id", "name"), ("1", "one")])
    one = write_table(
        tmp_path / "metadata.csv", [("text", "file_name"), *(row[::-1] for x in rows.values() for row in x)]
    )
    assert same()
    write_table(one, [("path", "sentence", "split"), *((*row, split) for split in rows for row in rows[split])])
    assert same()
    write_table(one, [("path", "text"), *((tmp_path / name, text) for x in rows.values() for name, text in x)])
    assert sorted(x.truth for x in index(one)[2].samples) == sorted(x.truth for x in expected[2].samples)
    assert len(everything(index(write_table(one, [("path", "text"), *rows["test"]])))) == 12
    one.unlink()
    for split, listed in rows.items():
        lines = (
            json.dumps({"audio_filepath": name.replace("/", "\\"), "duration": 1.5, "text": text})
            for name, text in listed
        )
        (tmp_path / f"{split}_manifest.jsonl").write_text("\n".join(lines))
    assert same()


def test_a_doubtful_table_of_recordings_gets_a_message(tmp_path):
    table = write_data(tmp_path, "whisper") / "train/metadata.csv"
    write_table(table, [("file_name", "said"), *((f"{n}.wav", text) for n, text in enumerate(TEXTS))])
    with pytest.raises(InputError, match=r"Name said in data\.label_column"):
        index(table)
    assert everything(index(table, label_column="said"))[0].truth == (TEXTS[0],)
    write_table(table, [("file_name", "text"), ("gone.wav", "a film")])
    with pytest.raises(InputError, match=r"line 2: there is no file .*gone\.wav"):
        index(table)
    with pytest.raises(InputError, match="takes speech"):
        index(tmp_path / "train/0.wav")


def test_each_layout_of_pairs_gives_the_same_texts(tmp_path):
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))

    def read(path, **config):
        return sorted((*x.texts, *x.truth) for x in everything(index(path, "text-to-text", **config)))

    for header in (("source", "target"), ("Article", "Highlights"), ("text", "summary")):
        assert read(write_table(tmp_path / "a.csv", [header, *pairs])) == sorted(pairs)
    assert read(
        write_table(tmp_path / "a.csv", [("source", "text", "summary"), *(("web", *x) for x in pairs)])
    ) == sorted(pairs)
    (nested := tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"translation": {"de": y, "en": x}}) for x, y in pairs)
    )
    for path in (nested, write_table(tmp_path / "a.csv", [("en", "de"), *pairs])):
        with pytest.raises(InputError, match=r"data\.text_column"):
            read(path)
        with pytest.raises(InputError, match=r"Name de in data\.label_column"):
            read(path, text_column="en")
        assert read(path, text_column="en", label_column="de") == sorted(pairs)
