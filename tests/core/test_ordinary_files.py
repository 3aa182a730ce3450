"""Files as people save them give the right samples, or a message that names both readings."""

import json

import pandas
import pytest

from slimgate.core import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.sources import index_data
from tests.support import write_images

CLASSES, NUMBERS, SETS = "text-classification", "text-regression", "text-multi-label"
RERANKING, EMBEDDING, TAGS, ANSWERS = "reranking", "text-embedding", "token-classification", "question-answering"


@pytest.fixture
def read(tmp_path):
    """Writes one file, and gives each sample's texts and its truth."""

    def read(task, content, name="a.csv", model=None, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        _, (samples,) = TASKS[task].list_source(DataConfig(path=str(tmp_path / name), **settings), model)
        return [(x.texts, x.label or x.scores or tuple(filter(None, x.truth))) for x in samples]

    return read


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def index(path, task=CLASSES, **settings):
    return index_data(DataConfig(path=str(path), **settings), TASKS[task])


def rows(word, count):
    return "text,label\n" + "".join(f"{word} {number},{number % 2}\n" for number in range(count))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Name, first\ttext\tlabel\tPrice, EUR\nA\tgood, really\t1\t1,5\nB\tbad\t0\t2\n"),
        ("a.csv", "Name, first;text;label;Price, EUR\nA;good, really;1;1,5\nB;bad;0;2\n"),
        ("a.csv", 'label,text\n1, "good, really"\n0,"bad" \n'),
        ("a.csv", 'text,label\n"good, really",1,\nbad,0,\n'),
        ("a.csv", 'text,label,note\n"good, really",1\nbad,0,seen\n'),
        ("a.csv", 'label, text\n1, "good, really"\n0, bad\n'),
        ("a.txt", 'My export\ntext,label\n"good, really",1\ntext,label\nbad,0\n'),
        ("a.csv", "text|label\ngood, really|1\nbad|0\n"),
        ("a.csv", 'sep=,\ntext,label,"Price\nin EUR",note\n"good, really",1,2,x\nbad,0,3,y\n'),
        ("a.tsv", 'text,label\n"good, really",1\nbad,0\n'),
        ("a.tsv", "text;label\ngood, really;1\nbad;0\n"),
        ("a.txt", 'text\tlabel\r\n"good, really"\t1\r\nbad\t0\r\n'.encode("utf-16")),
        (
            "a [1]'s*.csv",
            'id,date,user,title,text,label\n1,2026-01-02,ann,A fine long title,"good, really",1\n2,,,,bad,0',
        ),
    ],
)
def test_each_layout_gives_what_the_clean_table_gives(read, name, content):
    assert read(CLASSES, content, name) == [(("good, really",), "1"), (("bad",), "0")]


def test_plain_quotes_and_commas_stay_in_their_texts(read):
    assert read(CLASSES, 'text\tlabel\tnote\n"so" good\t1\tx\n"bad\t0\n') == [(('"so" good',), "1"), (('"bad',), "0")]
    assert read(CLASSES, "text,label\n'tis',1\n#1,0\n") == [(("'tis'",), "1"), (("#1",), "0")]
    assert read(CLASSES, 'text\ngood, review\n"a, b"\n') == [(("good, review",), ()), (("a, b",), ())]


def test_names_are_found_with_spaces_and_under_a_title(read):
    assert read(EMBEDDING, "Sentence 1,Sentence 2,Score\na,b,2.5\n") == [(("a", "b"), (2.5,))]
    named = {"text_column": "tweet", "label_column": "mood"}
    assert read(CLASSES, "Tweets, 2026\n\ntweet,mood\nfine,up\n", **named) == [(("fine",), "up")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('text,label\n"a\n\nb",1\n\nc,\n', "line 6: the column label is empty"),
        ('text,label\na,1\n"b,0\nc,1\n', "line 3: a quote opens a cell"),
        ('text,label\n\na,1\n"b" c,0\n', "line 4: Value with unterminated quote"),
        ("text,label\ncafé,1\nit\udc92s,0\nthat\udc92s,1\n".encode(errors="surrogateescape"), "line 3 is damaged"),
        ("text,label\nфильм,1\n".encode("cp1251"), "line 2 is damaged or not UTF-8"),
        pytest.param("a," * 2**23 + "\n1,2\n", "no header that ends within", id="endless header"),
    ],
)
def test_a_damaged_file_is_refused_at_its_line(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(CLASSES, content)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["1,250", "980.5", "12,000"], [1250, 980.5, 12000]),
        (["1.250", "980,5", "1.200.000"], [1250, 980.5, 1200000]),
        (["1,250", "0,500"], [1.25, 0.5]),
        (["1.250", "-1 250.5", "3"], [1.25, -1250.5, 3]),
    ],
)
def test_the_column_shows_whether_a_mark_is_for_thousands(read, written, expected):
    content = "text,price\n" + "".join(f'a,"{text}"\n' for text in written)
    assert [value for _, (value,) in read(NUMBERS, content, label_column="price")] == expected


@pytest.mark.parametrize(
    ("task", "content", "cause", "settings", "expected"),
    [
        (NUMBERS, "text,price\na,1\nb,2\n", "truth in price, or have none", {"label_column": "price"}, (1,)),
        (CLASSES, "text,stars\na,1\nb,2\n", "truth in stars, or have none", {"ignore": ["Stars"]}, ()),
        (CLASSES, "text,class_name\na,x\nb,y\n", "truth in class_name", {"label_column": "class_name"}, "x"),
        (CLASSES, "text,label,gold\na,x,y\nb,y,y\n", "label or gold", {"label_column": "gold"}, "y"),
        (CLASSES, "text,text2,label\na,b,x\n", "a pair of it and text2", {"pair_column": "text2"}, "x"),
        (CLASSES, "text,reply,label\na,so it is,x\n", "a pair of it and reply", {"text_column": "text"}, "x"),
        (RERANKING, "query,passage,score,label\nq,a,7.5,0\n", "score or label", {"label_column": "label"}, (0,)),
        (RERANKING, "query,doc,score,hit\nq,a,7.5,0\nr,b,2,1\n", "score or hit", {"ignore": ["hit"]}, (7.5,)),
        (RERANKING, "query,doc,score,grade\nq,a,7,2\nr,b,6,3\n", "score or grade", {"label_column": "grade"}, (2,)),
        (CLASSES, "text,label,is_test\na,x,0\nb,y,1\n", "tell the splits apart", {"ignore": ["is_test"]}, "x"),
        (SETS, "text,k,l,m\na,1,x,0\nb,0,,1\n", "column l must hold 0 or 1", {"ignore": ["l"]}, ("k",)),
        (RERANKING, "query,doc,is_selected\nq,a,1\n", "truth in is_selected", {"label_column": "is_selected"}, (1,)),
        (EMBEDDING, "text1,text2,related\na,b,2\nc,d,3\n", "truth in related", {"label_column": "related"}, (2,)),
        (ANSWERS, "question,context,gold answer\nq,a b,b\n", "gold answer", {"label_column": "gold answer"}, ("b",)),
        (TAGS, "tokens,pos\na b,X Y\nc d,Y Y\n", "truth in pos", {"label_column": "pos"}, ("X", "Y")),
    ],
)
def test_two_readings_stop_the_run_until_a_setting_decides(read, task, content, cause, settings, expected):
    with pytest.raises(InputError, match=cause):
        read(task, content)
    assert read(task, content, **settings)[0][1] == expected


def test_a_lone_comma_is_not_guessed_and_metadata_may_hold_the_models_classes(read):
    with pytest.raises(InputError, match=r"line 2: 1,250 may be 1250 or 1\.25"):
        read(NUMBERS, 'text,score\na,"1,250"\nb,3\n')
    with pytest.raises(InputError, match="truth in language"):
        read(CLASSES, "text,language\na,en\nb,de\n", model=["de", "en"])


@pytest.mark.parametrize(
    ("task", "content", "cause"),
    [
        (CLASSES, "good film\t1\nbad\t0\n", "first row names"),
        (CLASSES, "good film,1\nbad,0\n", "first row names"),
        (CLASSES, "__label__1 good\n__label__0 bad\n", "first row names"),
        (TAGS, "Ada/B-PER runs/O\nGo/O\n", "tags joined to its words"),
    ],
)
def test_labels_in_plain_text_do_not_become_a_part_of_it(read, task, content, cause):
    with pytest.raises(InputError, match=cause):
        read(task, content, "a.txt")


def test_a_sum_below_the_rows_is_not_taken_for_a_sample(read):
    with pytest.raises(InputError, match="line 4 may be a sample, or the sum"):
        read(NUMBERS, "text,score\na,1\nb,2\nTotal,3\n")


def test_no_flag_vanishes_and_no_filler_becomes_a_label(read):
    flags = "text,toxic,rude,spam\na,1,,0\nb,0,1,1\n"
    assert read(SETS, flags) == [(("a",), ("toxic",)), (("b",), ("rude", "spam"))]
    with pytest.raises(InputError, match="line 2: the column rude must hold 0 or 1"):
        read(SETS, flags + "c,0,0,0\n")
    with pytest.raises(InputError, match="spam may be a label that the model lacks"):
        read(SETS, flags, model=["toxic", "rude"])
    assert [truth for _, truth in read(SETS, "text,labels\na,N/A\nb,nan\nc,x;y\n")] == [(), (), ("x", "y")]
    assert [truth for _, truth in read(SETS, "text,labels\na,['x']\nb,y\nc,-\n")] == [("x",), ("y",), ()]


WORDS = [(1, 1, "Ada", "B-PER"), (1, 2, "runs", "O"), (2, 1, "In", "O"), (2, 2, "1843", "O"), (2, 3, "Rome", "B-LOC")]


@pytest.mark.parametrize(
    ("name", "header", "line", "gap"),
    [
        ("a.tsv", "tokens\ttags\n", "{word}\t{tag}\n", "\n"),
        ("a.conll", "word\ttag\n", "{word}\t{tag}\n", "\n"),
        ("a.conll", "Token NE\n", "{word} {tag}\n", "\n"),
        ("a.txt", "", "{place}\t{word}\t{tag}\n", "\n"),
        ("a.iob2", "# sent_id = 1\n", "{place}\t{word}\t{tag}\t-\tann\n", "\n# text = In Rome\n"),
        ("a.bio", "", "{tag}\t{word}\n", "\n"),
        ("a.txt", "", "{tag} {word}\n", "\n"),
        ("a.csv", "sentence_id,words,labels\n", "{sentence},{word},{tag}\n", ""),
        ("a.tsv", "Sentence #\tWord\tTag\n", "{sentence}\t{word}\t{tag}\n", ""),
    ],
)
def test_a_word_in_each_row_gives_its_sentences(read, name, header, line, gap):
    lines = [line.format(sentence=sentence, place=place, word=word, tag=tag) for sentence, place, word, tag in WORDS]
    found = read(TAGS, header + "".join(lines[:2]) + gap + "".join(lines[2:]), name, max_rows=2)
    assert found == [(("Ada", "runs"), ("B-PER", "O")), (("In", "1843", "Rome"), ("O", "O", "B-LOC"))]


def test_parts_of_speech_are_tags_and_two_columns_of_entities_are_not_guessed(read):
    assert read(TAGS, "1 Ada NOUN\n2 runs VERB\n\n1 Go VERB\n", "a.txt")[0] == (("Ada", "runs"), ("NOUN", "VERB"))
    nested = "1 Ada B-PER O\n2 runs O O\n"
    with pytest.raises(InputError, match="tags in column 3 or 4"):
        read(TAGS, nested, "a.conll")
    assert read(TAGS, nested, "a.conll", label_column="3") == [(("Ada", "runs"), ("B-PER", "O"))]
    with pytest.raises(InputError, match="one word in each row"):
        read(TAGS, "word,tag\nAda,B-PER\nruns,O\n")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("trainset.csv", "testset.csv"),
        ("TrainData/a.csv", "TestData/a.csv"),
        ("train_test_split/train.csv", "train_test_split/test.csv"),
        ("training_data_train.csv", "training_data_test.csv"),
        ("imdbtrain.csv", "imdbtest.csv"),
        ("trainsamples.csv", "testsamples.csv"),
        ("trn.csv", "tst.csv"),
        ("train.csv", "holdout.csv"),
    ],
)
def test_the_test_file_is_reported_on_however_it_is_named(tmp_path, train, test):
    trained, held_out, reported = index(write(tmp_path, {train: rows("old", 20), test: rows("new", 4)}))
    assert (trained.files, held_out.files, reported.files) == ([train], [train], [test])
    assert [x.texts[0] for x in reported.samples] == [f"new {number}" for number in range(4)]


@pytest.mark.parametrize("folders", [("TrainData", "TestData"), ("split/train", "split/test")])
def test_so_is_a_folder_of_images(tmp_path, folders):
    for seed, folder in enumerate(folders):
        write_images(tmp_path / folder, count=3, seed=seed)
    reported = index(tmp_path, "image-classification")[2]
    assert (reported.files, len(reported.samples)) == ([f"{folders[1]}/"], 9)


def test_no_file_or_column_that_may_be_a_test_split_is_passed_over(tmp_path):
    write(tmp_path, {"train.csv": rows("old", 20), "final.csv": rows("new", 4), "sample_submission.csv": "id\n1\n"})
    with pytest.raises(InputError, match=r"final\.csv .* may be a test split.*data\.ignore"):
        index(tmp_path)
    assert index(tmp_path, ignore=["final.csv"])[2].files == ["train.csv"]
    with pytest.raises(InputError, match=r"data\.ignore lists finale\.csv"):
        index(tmp_path, ignore=["final.csv", "finale.csv"])
    pandas.read_csv(tmp_path / "final.csv").to_json(tmp_path / "test.json", orient="records")
    assert index(tmp_path)[2].files == ["test.json"]

    marked = "text,split\n" + "".join(f"text {n},{'test' if n < 3 else 'train'}\n" for n in range(20))
    reported = index(write(tmp_path, {"all.csv": marked}) / "all.csv")[2]
    assert [x.texts[0] for x in reported.samples] == ["text 0", "text 1", "text 2"]


def beir(folder, document, query, qrels, count=12):
    corpus = "".join(json.dumps(document(number)) + "\n" for number in range(count))
    return write(folder, {"corpus.jsonl": corpus, "queries.jsonl": json.dumps(query), "qrels/test.tsv": qrels})


@pytest.mark.parametrize(
    ("document", "query", "qrels"),
    [
        (lambda n: {"_id": n, "Title": "a", "Text": f"film {n}"}, {"_id": 1, "Text": "which"}, "1\t7\t2\n"),
        (lambda n: {"id": n, "contents": f"a film {n}"}, {"_id": 1, "query": "which"}, "1\t0\t7\t2\n"),
        (lambda n: {"_id": n, "text": f"a film {n}"}, {"_id": 1, "text": "which"}, "qid\tdoc\trel\n1.0\t7.0\t2.0\n"),
    ],
)
def test_beir_is_read_under_other_keys(tmp_path, document, query, qrels):
    *documents, asked = index(beir(tmp_path, document, query, qrels), EMBEDDING)[2].samples
    assert [x.texts[0] for x in documents] == [f"a film {number}" for number in range(12)]
    assert (asked.name, asked.texts, asked.relevant, asked.scores) == ("query 1", ("which",), ("document 7",), (2,))


def test_beir_keeps_max_rows_documents_and_among_them_the_relevant(tmp_path):
    beir(tmp_path, lambda n: {"_id": n, "text": f"film {n}"}, {"_id": 1, "text": "which"}, "1\t333\t1\n", count=500)
    *documents, asked = index(tmp_path, EMBEDDING, max_rows=20)[2].samples
    assert (len(documents), asked.relevant) == (20, ("document 333",))
    assert "document 333" in [x.name for x in documents]


def test_parts_of_speech_in_the_first_column_are_not_taken_for_the_words(read):
    content = "PROPN\tAda\nVERB\truns\n\nPRON\tShe\nVERB\tsings\n"
    with pytest.raises(InputError, match="may have its words in column 1 or 2"):
        read(TAGS, content, "a.conll")
    assert read(TAGS, content, "a.conll", text_column="2")[0] == (("Ada", "runs"), ("PROPN", "VERB"))
