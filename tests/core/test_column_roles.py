"""No column that may be the truth, a second text or a split is passed over, and ordinary columns stop nothing."""

import pytest

from slimgate.core import InputError
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.recipe import DataConfig

CLASSES, NUMBERS, SETS = "text-classification", "text-regression", "text-multi-label"
RERANKING, EMBEDDING, ANSWERS, GENERATION = "reranking", "text-embedding", "question-answering", "text-generation"


@pytest.fixture
def read(tmp_path):
    """Writes a table whose lines are separated by ` / `, and gives its splits."""

    def read(task, content, model=None, **settings):
        (tmp_path / "a.csv").write_text(content.replace(" / ", "\n") + "\n")
        return TASKS[task].list_source(DataConfig(path=str(tmp_path), **settings), model)[1]

    return read


def truth(sample):
    return sample.label or sample.scores or tuple(filter(None, sample.truth))


@pytest.mark.parametrize(
    ("score", "column", "first", "second"),
    [
        ("score", "label", "no", "yes"),
        ("score", "relevant", "no", "yes"),
        ("score", "is_selected", "", "x"),
        ("score", "clicked", "", "x"),
        ("score", "esci_label", "E", "I"),
        ("score", "rating", 5, 1),
        ("score", "click_count", 70, 0),
        ("similarity", "grade", 0, 1),
    ],
)
def test_a_retrievers_score_is_not_taken_for_the_truth(read, score, column, first, second):
    content = f"query,passage,{score},{column} / q,a,7.5,{first} / q,b,2,{second}"
    with pytest.raises(InputError, match=rf"{score} or {column}\. Name one in data\.label_column"):
        read(RERANKING, content)
    assert read(RERANKING, content, label_column=score)[0][0].scores == (7.5, 2)


@pytest.mark.parametrize(("train", "test"), [("train_set", "test_set"), ("Training", "PublicTest")])
def test_a_column_names_splits_as_files_do(read, train, test):
    splits = read(CLASSES, f"text,label,Usage / a,0,{train} / b,1,{test} / c,1,{train}")
    assert [[x.texts[0] for x in split] for split in splits] == [["a", "c"], ["b"]]


def test_each_file_may_name_its_split_in_a_column(read, tmp_path):
    (tmp_path / "b.csv").write_text("text,label,split\nb,1,test\n")
    splits = read(CLASSES, "text,label,split / a,0,train")
    assert [[x.texts[0] for x in split] for split in splits] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [
        ("split", "tr", "te"),
        ("split", 0, 1),
        ("split", "", "test"),
        ("group", "train", "tst"),
        ("is_test", "no", "yes"),
    ],
)
@pytest.mark.parametrize(("task", "names"), [(CLASSES, "id,label"), (SETS, "toxic,rude")])
def test_marks_that_are_not_understood_stop_the_run(read, task, names, column, train, test):
    content = f"text,{names},{column} / a,1,0,{train} / b,0,1,{test} / c,1,1,{train}"
    with pytest.raises(InputError, match=f"{column} may tell the splits apart"):
        read(task, content)
    assert len(read(task, content, ignore=[column])[0]) == 3


@pytest.mark.parametrize(
    ("task", "content", "cause"),
    [
        (CLASSES, "text,label,part / a,0,train / b,1,test / c,1,tr", "part may tell the splits apart"),
        (CLASSES, "text,genre / a,x / b,y", "genre, or have none"),
        (CLASSES, "text,topic_id / a,0 / b,1", "topic_id, or have none"),
        (CLASSES, "text,product_id / a,0 / b,1 / c,1", "product_id, or have none"),
        (CLASSES, "text,intent_name / a,book a flight / b,cancel my order", "intent_name, or have none"),
        (NUMBERS, "text,year / a,1990 / b,2000", "year, or have none"),
        (NUMBERS, "text,like_count / a,19 / b,2000", "like_count, or have none"),
        (NUMBERS, "text,price / a,$19 / b,$2000", "price, or have none"),
        (RERANKING, "query,passage,click_count / q,a,7 / q,b,0", "click_count, or have none"),
        (ANSWERS, "question,context,answer_key / q,a b,b / r,a b,a", "answer_key, or have none"),
        (CLASSES, "text,target,stance / a,Atheism,FAVOR / b,Climate,AGAINST", "target or stance"),
        (CLASSES, "text,category,is_spam / a,books,1 / b,toys,0", "category or is_spam"),
        (SETS, "text,category,toxic,rude / a,news,1,0 / b,blog,0,1", "category or toxic"),
        (SETS, "text,toxic,rude,spam / a,1,0.3,0 / b,0,0.6,1 / c,0,1,1", "rude must hold 0 or 1"),
        (SETS, "text,toxic,rude,spam / a,1,2,0 / b,0,0,1 / c,0,3,1 / d,1,0,0", "rude must hold 0 or 1"),
        (SETS, "text,toxic,rude,spam / a,1,-1,0 / b,0,1,1", "rude must hold 0 or 1"),
        (SETS, "text,toxic,rude,spam / a,1,low,0 / b,0,high,1", "toxic or rude"),
        (NUMBERS, "text;score / a;1.250 / b;980 / c;12.000", r"1\.250 may be 1\.25 or 1250"),
        (GENERATION, "text,completion / a,b / c,d", r"Name completion in data\.text_column"),
        (CLASSES, "text,aside,label / a,Is it so?,0 / b,no it is not,1", "a pair of it and aside"),
    ],
)
def test_two_readings_are_named(read, task, content, cause):
    with pytest.raises(InputError, match=cause):
        read(task, content)


@pytest.mark.parametrize(
    ("task", "content", "model", "expected"),
    [
        (CLASSES, "text,label,product,stars,genre / a,0,Big red kettle,1,x / b,1,Small blue cup,5,y", None, "0"),
        (CLASSES, "text,sentiment,airline / a,bad,x / b,good,y", ["bad", "good"], "bad"),
        (CLASSES, "id,text,target,target_name,author / 1,a,0,x,k / 2,b,1,y,l", None, "0"),
        (CLASSES, "tweet_id,text,lang,created_at / 1,a,en,2026-01-02 / 2,b,en,2026-01-03", None, ()),
        (SETS, "text,tags,views / a,x;y,10 / b,y,20", ["x", "y"], ("x", "y")),
        (SETS, "text,x,y,views / a,1,0,10 / b,0,1,20", ["x", "y"], ("x",)),
        (NUMBERS, "text,score / a,3.800 / b,5.000 / c,4", None, (3.8,)),
        (NUMBERS, "text,score / a,1.250 / b,980 / c,0.125", None, (1.25,)),
        (RERANKING, "qid,query,doc_id,passage / 1,q,7,a / 1,q,8,b / 2,r,7,a", None, ()),
        (RERANKING, "query,passage,label,bm25 / q,a,0,7.5 / q,b,1,2", None, (0, 1)),
        (EMBEDDING, "genre,year,sid,score,text1,text2 / x,2012,1,2.5,a,b / y,2013,2,3,c,d", None, (2.5,)),
        (ANSWERS, "id,title,question,context / 1,x,q,a b / 2,y,r,a b", None, ()),
        (GENERATION, "text,description / a,so it is said to be / b,no it is not so", None, ()),
        ("token-classification", "sentence_id,word / 1,Ada / 1,runs / 2,Go", None, ()),
    ],
)
def test_ordinary_columns_need_no_setting(read, task, content, model, expected):
    (samples,) = read(task, content, model)
    assert truth(samples[0]) == expected
