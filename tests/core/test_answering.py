"""Extractive question answering: its files, its windows and its metric."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from slimgate.core import InputError, compress, load
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.feeding.feed import open_reader
from slimgate.core.feeding.inference import predict
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import open_session, run_session
from slimgate.core.runtimes.quantize import PrecisionPlan, convert
from tests.support import index_data
from tests.tasks import CPU, PLAIN, covariance_of_direction, hessian_of, open_run, run_whole, score_rows, write_jsonl
from tests.texts import FILLERS, LENGTH, WORDS, save_text_model, write_table

SHORT = {"workload.sequence_length": LENGTH}


def questions(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        context = " ".join(rng.permutation([*rng.choice(FILLERS, rng.integers(3, 30)), "witty"]))
        yield {"question": " ".join(rng.choice(FILLERS, 3)), "context": context, "answers": {"text": ["witty"]}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answering")
    save_text_model(folder / "model", "bert", transformers.AutoModelForQuestionAnswering)
    write_jsonl(folder / "questions.jsonl", questions(60))
    return folder


@pytest.fixture(scope="module")
def teacher(folder):
    return open_run(folder / "model", folder / "questions.jsonl", **SHORT)[0]


def read(path):
    splits = index_data(DataConfig(path=str(path)), "question-answering")
    return [[(x.texts, x.truth) for x in split.samples] for split in splits]


def test_each_way_to_save_questions_gives_the_same_samples(tmp_path):
    rows = list(questions(12))
    asked = [{"question": x["question"], "answers": [{"text": "witty", "answer_start": 0}] * 2} for x in rows]
    paragraphs = [{"context": x["context"], "qas": [y]} for x, y in zip(rows, asked, strict=True)]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"title": "", "paragraphs": paragraphs}]}))
    (tmp_path / "list.json").write_text(json.dumps(rows, indent=1))
    write_jsonl(tmp_path / "lines.json", rows)
    write_table(tmp_path / "pandas.csv", list(rows[0]), [x.values() for x in rows])
    write_table(tmp_path / "own.csv", ["Question", "context", "answer"], [[*[*x.values()][:2], "witty"] for x in rows])
    printed = {"text": np.array(["witty"], object), "answer_start": np.array([3], np.int32)}
    write_table(tmp_path / "numpy.csv", list(rows[0]), [(x | {"answers": printed}).values() for x in rows])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "hub.parquet")
    expected = read(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert {x for split in expected for x in split} == {((x["question"], x["context"]), ("witty",)) for x in rows}
    assert [path.name for path in tmp_path.iterdir() if read(path) != expected] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"data": [{"paragraphs": [{"qas": [{}]}]}]}, "neither in SQuAD's layout"),
        ([{"text": "a"}], "Name the question and the context"),
        ([{"question": "a", "context": " "}], "question 1 lacks its question or its context"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, content, message):
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.json")


def test_a_single_file_is_split_by_context(tmp_path):
    rows = [x | {"question": word} for x in questions(50) for word in FILLERS[:4]]
    train, _, reporting = ({texts[1] for texts, _ in x} for x in read(write_jsonl(tmp_path / "rows.jsonl", rows)))
    assert (len(reporting), train & reporting) == (10, set())


def pointing(first, last, abstaining=0.0):
    """A model that starts its answer at one word and ends it at another, wherever they stand."""

    def rows(batch):
        ids = batch.inputs.tensors["input_ids"]
        logits = [(ids == WORDS.index(word)).float() + abstaining * (ids == 0) for word in (first, last)]
        return batch.inputs.predicting(torch.cat(logits, 1))

    return rows


def test_an_answer_is_found_in_a_late_window_and_never_in_the_question(teacher):
    question, long = "witty plot " * 20, "it is " * 30 + "the witty film plot" + " was" * 30
    samples = [
        Sample("", None, (question, long), truth=("film", "Witty film, plot")),
        Sample("", None, ("it", "a witty plot"), truth=("plot",)),
    ]
    found = score_rows(teacher.spec, Split(root="", samples=samples, digest=""), pointing("witty", "plot"))
    assert (found.student.metric, found.samples) == ("F1", 2)
    assert found.student.score == pytest.approx(100 * (1 + 2 / 3) / 2)
    assert found.student.other_scores == {"exact match": 50}


@pytest.mark.parametrize(("second", "score"), [("", 100), ("film", 50)])
def test_a_model_may_abstain_only_where_the_data_does(teacher, second, score):
    samples = [Sample("", None, ("it", x), truth=(y,)) for x, y in (("a witty film", "witty"), ("it film", second))]
    split = Split(root="", samples=samples, digest="")
    assert score_rows(teacher.spec, split, pointing("witty", "witty", abstaining=0.5)).student.score == score


def test_the_file_gives_the_librarys_starts_and_ends_and_int8_is_scored_on_the_same_rows(folder, teacher):
    split = Split(root="", samples=[Sample("", None, ("it", x)) for x in ("a witty film was", "dull")], digest="")
    inputs, exported = open_reader(split, teacher.spec, CPU).collate([0, 1]).inputs, export_onnx(teacher)
    expected = transformers.AutoModelForQuestionAnswering.from_pretrained(folder / "model")(**inputs.tensors)
    outputs = run_session(open_session(exported.onnx, "cpu", 1), inputs.arrays())
    assert list(outputs) == ["start_logits", "end_logits"]
    for name, logits in outputs.items():
        np.testing.assert_allclose(logits, expected[name].detach(), atol=1e-4)
    rounded = open_predictor(convert(exported, PrecisionPlan(name="int8"), []), "onnxruntime", "cpu")(inputs)
    rows = predict(teacher.model, inputs).values.detach()
    torch.testing.assert_close(rounded, rows, atol=0.3, rtol=0)
    task = teacher.spec.task
    torch.testing.assert_close(covariance_of_direction(task, rows), hessian_of(task, rows), atol=0.01, rtol=0)


@pytest.mark.slow
def test_the_whole_job_reports_f1_and_loads_with_two_outputs(folder, tmp_path):
    for name, rows in {"train": [*questions(100)][20:], "test": questions(20)}.items():
        write_jsonl(tmp_path / "data" / f"{name}.jsonl", [x | {"answers": [x["context"]]} for x in rows])
    result = run_whole(folder / "model", tmp_path / "data", tmp_path / "out", "F1", PLAIN | SHORT)
    assert result.report.stages["fine-tune"]["kl"] < result.report.stages["cut"]["kl"]
    starts, ends = load(tmp_path / "out")(ids := torch.tensor([[0, 11, 2, 7, 2]]))
    assert torch.equal(torch.stack([starts, ends]), torch.stack(result.model(ids)))


@pytest.mark.slow
def test_questions_alone_are_judged_by_the_teacher(folder, tmp_path):
    path = write_jsonl(tmp_path / "asked.jsonl", [x | {"answers": []} for x in questions(60)])
    report = compress(folder / "model", path, precision="fp32", settings=PLAIN | SHORT).report
    assert (report.metric, report.teacher.score) == ("F1 against the teacher", 100)
    assert report.student.score == pytest.approx(100 * report.agreement)
