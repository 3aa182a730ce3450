"""No file's name or layout makes a row vanish, join the wrong split or sentence, or change its text."""

import pytest

from slimgate.core import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.sources import index_data

CLASSES, TAGS, PROSE = "text-classification", "token-classification", "text-generation"


@pytest.fixture
def read(tmp_path):
    """Writes one file, and gives each sample's texts and its truth."""

    def read(content, name="a.csv", task=CLASSES):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        _, (samples,) = TASKS[task].list_source(DataConfig(path=str(tmp_path / name)), None)
        return [(*x.texts, x.label or x.truth or None) for x in samples]

    return read


@pytest.fixture
def files_by_split(tmp_path):
    def files_by_split(names):
        for name in names.split():
            (tmp_path / name).write_text("text,label\n" + "".join(f"{name} {n},{n % 2}\n" for n in range(20)))
        trained, _, reported = index_data(DataConfig(path=str(tmp_path)), TASKS[CLASSES])
        return " ".join(trained.files), " ".join(reported.files)

    return files_by_split


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("trainingsamples.csv", "testsamples.csv", ""),
        ("mytrainingdata.csv", "mytestdata.csv", ""),
        ("train.csv", "held-out.csv", ""),
        ("train.csv", "test.csv", "test_pred.csv train_log.csv eval_results.csv"),
        ("train_labels.csv", "test_labels.csv", ""),
        ("train_logs.csv", "val_logs.csv", ""),
    ],
)
def test_a_split_has_its_own_files_and_no_others(files_by_split, train, test, others):
    assert files_by_split(f"{train} {test} {others}") == (train, test)


@pytest.mark.parametrize("name", ["held-out", "hold_out", "tests", "testcases", "gold", "final", "data_unseen"])
def test_what_may_be_a_test_split_is_not_joined_to_the_rest(files_by_split, name):
    with pytest.raises(InputError, match=rf"{name}\.csv .*(no train split|may be a test split)"):
        files_by_split(f"data.csv {name}.csv")


def test_a_file_of_labels_is_not_joined_to_its_split(files_by_split):
    with pytest.raises(InputError, match=r"test_labels\.csv .* may hold more rows"):
        files_by_split("train.csv test.csv test_labels.csv")


@pytest.mark.parametrize(
    "names",
    ["february.csv january.csv", "gold_1.csv gold_2.csv", "old_testament.txt the_final_problem.txt the_gold_bug.txt"],
)
def test_ordinary_parts_are_joined(files_by_split, names):
    assert files_by_split(names) == (names, names)


def test_running_text_that_was_trained_on_is_not_reported_on(tmp_path):
    lines = [f"This is the long sentence number {n} of a story that goes on and on for a while.\n" for n in range(700)]
    (tmp_path / "train.txt").write_text("".join(lines[:600]))
    (tmp_path / "test.txt").write_text("".join(lines[505:]))
    reported = "".join(x.texts[0] for x in index_data(DataConfig(path=str(tmp_path)), TASKS[PROSE])[2].samples)
    assert "".join(lines[600:]).endswith(reported)
    assert reported.count("\n") > 80


@pytest.mark.parametrize(
    ("name", "header", "texts"),
    [
        ("a.csv", "text\n", ["fine film", "good,review", "bad, really"]),
        ("a.csv", "text\n", ["fine", "review,text", "bad"]),
        ("a.csv", "text\n", ['"Wow" he said, twice', "bad"]),
        ("a.csv", "text\n", ['"Wow', "bad"]),
        ("a.txt", "", ["Hello", "the file, path, name and text, content", "bad, a, b, c", "more, d, e, f"]),
        ("a.txt", "", ["good film", "review\tof the week", "bad"]),
        ("a.txt", "", ["Well, it costs 1,000", "2,500 came, and left"]),
    ],
)
def test_every_line_of_texts_is_a_sample(read, name, header, texts):
    assert read(header + "\n".join(texts), name) == [(text, None) for text in texts]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('"id", "text", "label"\n1, "good, really", "1"\n2, "bad", "0"\n', ["good, really", "bad"]),
        ("Review\ntext,label\ngood,1\nbad,0\n", ["good", "bad"]),
        ('text|label\n"so" good|1\nbad|0\n', ['"so" good', "bad"]),
        ('text;label\n"so" good;1\nbad;0\n', ['"so" good', "bad"]),
        ('text\tlabel\tnote\n"good\t1\nthe end"\t0\tx\n', ['"good', 'the end"']),
        ('text\tlabel\n"good\t1\t\nthe end"\t0\n', ['"good', 'the end"']),
        ('id\ttext\tlabel\n1\t"good\nfilm"\t1\n2\tbad\t0\n', ["good\nfilm", "bad"]),
        ("label,text,note\n1, good,x\n0,bad,\n", [" good", "bad"]),
    ],
)
def test_quotes_and_titles_leave_the_rows_as_they_are(read, content, texts):
    assert read(content) == list(zip(texts, "10", strict=True))


@pytest.mark.parametrize("content", ["text,label,note\ngood, really,1\nbad,0\n", "label,text,\n1,good, really\n0,bad,"])
def test_a_comma_in_a_text_does_not_fill_a_spare_column(read, content):
    with pytest.raises(InputError, match="line 2 may have more cells than other rows, or a text with `,`"):
        read(content)


@pytest.mark.parametrize("content", ["i feel good;joy\nbad;anger", "1,good film\n0,bad", "tweet,mood\ngood film,up"])
def test_labels_do_not_become_a_part_of_the_lines(read, content):
    with pytest.raises(InputError, match="first row names"):
        read(content, "a.txt")


@pytest.mark.parametrize("text", ["5 €", "good ★", "și țara", "Việt", "Nguyễn", "好", "voilà"])
def test_a_stray_byte_garbles_no_character(read, text):
    with pytest.raises(InputError, match="line 3 is damaged"):
        read(f"text\n{text}\n".encode() + b"it\x92s\n")


@pytest.mark.parametrize("text", ["“IRMÔ boa", "«\xa0été\xa0»…” ok", "créé\xa0»\xa0!"])
def test_an_accent_before_a_closing_mark_is_still_windows_1252(read, text):
    assert read(f"text\n{text}\n".encode("cp1252")) == [(text, None)]


@pytest.mark.parametrize("tag", ["PER", "B", "PERSON", "B_PER"])
def test_a_first_word_is_no_header_whatever_its_tag(read, tag):
    assert read(f"Ada {tag}\nruns O\n", "a.conll", TAGS) == [("Ada", "runs", (tag, "O"))]


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.csv", "doc_id,sentence_id,word,tag\n", "{sentence},1,{word},{tag}\n"),
        ("a.csv", "position_in_sentence,sentence_id,word,tag\n", "{place},{sentence},{word},{tag}\n"),
        ("a.tsv", "", "{place}\t{word}\t{tag}\n"),
        ("a.tsv", "", "{sentence}\t{word}\t{tag}\n"),
        ("a.tsv", "sid\tword\ttag\n", "{sentence}\t{word}\t{tag}\n"),
        ("a.conll", "", "s{sentence}\t{word}\t{tag}\n"),
    ],
)
def test_sentences_are_told_apart_without_blank_lines(read, name, header, line):
    words = [(1, 1, "Ada", "B-PER"), (1, 2, "runs", "O"), (2, 1, "In", "O"), (2, 2, "New York", "B-LOC")]
    lines = [line.format(sentence=sentence, place=place, word=word, tag=tag) for sentence, place, word, tag in words]
    expected = [("Ada", "runs", ("B-PER", "O")), ("In", "New York", ("O", "B-LOC"))]
    assert read(header + "".join(lines), name, TAGS) == expected
