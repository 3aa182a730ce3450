"""Embedders and rerankers: their files, their data and their metrics."""

import json
import math

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from slimgate.core import InputError, compress, load
from slimgate.core.config.recipe import DataConfig, Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.reports.contest import hold_contest
from slimgate.core.run import stages
from slimgate.core.run.recheck import evaluate_stored
from slimgate.core.runtimes.export import export_onnx
from tests.families import cut
from tests.support import BRIEF, index_data, load_model
from tests.texts import (
    LENGTH,
    save_embedder,
    save_reranker,
    save_text_model,
    write_pairs,
    write_passages,
    write_prose,
    write_reviews,
    write_table,
)

EMBEDDING, RERANKING = "text-embedding", "reranking"
CPU = torch.device("cpu")


def teacher_of(folder, task):
    return load_model(folder, [], image_size=LENGTH, task=task)[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranked")
    save_embedder(folder / EMBEDDING, general={"prompts": {"query": "very ", "document": "the "}})
    save_reranker(folder / RERANKING)
    save_text_model(folder / "classifier", "bert")
    return folder


def write_beir(folder):
    (folder / "qrels").mkdir(parents=True)
    texts = [f"{a} {b}" for a in ("dull", "fine", "poor", "weak") for b in ("film", "plot", "it")]
    corpus = [{"_id": number, "title": "a", "text": text} for number, text in enumerate(texts)]
    queries = [{"_id": f"q{number}", "text": text} for number, text in enumerate(["dull", "fine", "poor"])]
    for name, rows in {"corpus": corpus, "queries": queries}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\nq2\t6\t1\n")
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq0\t0\t2\nq0\t1\t1\nq0\t2\t0\nq1\t3\t1\n")
    return folder


def score(models, task, samples, student, teacher=None):
    """Rows are given in the order of the split, and reach the task in that of its batches."""
    split = samples if isinstance(samples, Split) else Split(root="", samples=samples, digest="")
    spec = teacher_of(models / task, task).spec
    reader = open_reader(split, spec, CPU)
    reader.scored_together = 3
    batches = reader.batches()
    student, teacher = (
        torch.tensor(x, dtype=torch.float32) for x in (student, student if teacher is None else teacher)
    )
    rows = (
        (student[group], teacher[group], batch.targets) for group, batch in zip(batches.groups, batches, strict=True)
    )
    return spec.task.score(rows, [])


def test_a_classifier_is_neither_an_embedder_nor_a_reranker(models):
    with pytest.raises(InputError, match=r"has no modules\.json"):
        teacher_of(models / "classifier", EMBEDDING)
    with pytest.raises(InputError, match="may be text-classification"):
        teacher_of(models / "classifier", RERANKING)


@pytest.mark.parametrize(
    ("model", "write", "settings", "task"),
    [
        (EMBEDDING, write_pairs, {}, EMBEDDING),
        (EMBEDDING, write_reviews, {}, "text-classification"),
        (EMBEDDING, write_reviews, {"model.task": EMBEDDING}, EMBEDDING),
        (RERANKING, write_passages, {}, RERANKING),
        (RERANKING, write_pairs, {}, "text-regression"),
        (RERANKING, write_reviews, {}, "text-classification"),
        (
            RERANKING,
            write_passages,
            {"data.text_column": "query", "data.pair_column": "passage"},
            "text-classification",
        ),
    ],
)
def test_the_task_follows_from_the_model_and_its_data(models, tmp_path, model, write, settings, task):
    keys = {"model.id": str(models / model), "data.path": str(write(tmp_path / "data.csv")), "target.speedup": 2}
    assert stages.fingerprint(make_recipe({}, keys | settings))[0].architecture.task == task


@pytest.mark.parametrize("key", ["finetune.temperature", "finetune.label_loss"])
def test_a_setting_for_logits_is_refused(models, tmp_path, key):
    with pytest.raises(InputError, match=f"{key} is for .*this model does text-embedding"):
        compress(models / EMBEDDING, write_prose(tmp_path / "lines.txt"), speedup=2, settings={key: 3})


def test_no_query_lies_in_two_splits_and_a_label_is_in_the_digest(tmp_path):
    path = write_passages(tmp_path / "passages.csv")
    path.write_text(path.read_text().replace("\n", "\n ", 1))  # A stray space makes no second query.
    splits = index_data(DataConfig(path=str(path)), RERANKING)
    assert len({x.texts[0] for split in splits for x in split.samples}) == sum(len(x.samples) for x in splits) == 40
    assert {len(x.scores) for split in splits for x in split.samples} == {8}
    path.write_text(path.read_text().replace(",1\n", ",2\n"))
    assert index_data(DataConfig(path=str(path)), RERANKING)[2].digest != splits[2].digest


@pytest.mark.parametrize(
    ("task", "header", "rows", "message"),
    [
        (RERANKING, "query,passage,label", ["a,b,good"], "line 2: the column label must hold a number, not 'good'"),
        (RERANKING, "query,passage,label", ["a,b,1", "a,c,"], "line 3 has no label"),
        (RERANKING, "query,passage,label", ["a,b,-1"], "a relevance is 0 or more"),
        (RERANKING, "text,label", ["a,1"], "Name the query and the passage"),
        (EMBEDDING, "text1,text2,score", ["a,b,nan"], "must hold a number"),
        (EMBEDDING, "text1,text2,score", ["a,b,1", "a,c,"], "mixes samples that have scores"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, task, header, rows, message):
    path = write_table(tmp_path / "data.csv", header.split(","), [row.split(",") for row in rows])
    with pytest.raises(InputError, match=message):
        index_data(DataConfig(path=str(path)), task)


def test_the_part_of_the_held_out_data_that_a_cpu_scores_has_whole_pairs(models):
    samples = [Sample(str(n), None, ("a", "film"), (n,)) for n in range(7)]
    reader = open_reader(
        Split(root="", samples=samples, digest=""), teacher_of(models / EMBEDDING, EMBEDDING).spec, CPU
    )
    assert reader.dealt(reader.spread(None), 3) == [[0, 1, 6, 7, 12, 13], [2, 3, 8, 9], [4, 5, 10, 11]]


def test_map_and_ndcg_are_those_worked_by_hand(models):
    samples = [
        Sample("1", None, ("it", "a very long film", "b", "c"), (0, 2, 1)),
        Sample("2", None, ("a", "the plot", "b"), (1, 0)),
        Sample("none is relevant", None, ("but", "a", "b"), (0, 0)),
    ]
    found = score(models, RERANKING, samples, np.c_[[3, 2, 1, 5, 4, 1, 2]], np.c_[[1, 3, 2, 5, 4, 2, 1]])
    assert (found.student.metric, found.samples, found.teacher.score) == ("MAP", 2, 100)
    assert found.student.score == pytest.approx(100 * ((1 / 2 + 2 / 3) / 2 + 1) / 2)
    first = (2 / math.log2(3) + 1 / 2) / (2 + 1 / math.log2(3))
    assert found.student.other_scores == {"nDCG@10": pytest.approx(100 * (first + 1) / 2)}
    assert found.drop == pytest.approx(100 - found.student.score)
    assert found.agreement == pytest.approx((-0.5 + 1 - 1) / 3)


def test_a_rotated_space_keeps_its_spearman_but_loses_the_teachers_index(models):
    rng = np.random.default_rng(0)
    teacher, rotation = rng.normal(size=(120, 8)), np.linalg.qr(rng.normal(size=(8, 8))).Q
    unit = teacher / np.linalg.norm(teacher, axis=1, keepdims=True)
    cosines = (unit[::2] * unit[1::2]).sum(1)
    truth = cosines + rng.normal(0, 0.1, 60)
    samples = [Sample(str(n), None, ("a " * (n % 7), "film"), (x,)) for n, x in enumerate(truth)]
    found = score(models, EMBEDDING, samples, teacher @ rotation, teacher)
    assert found.student.score == found.teacher.score == pytest.approx(100 * spearmanr(cosines, truth).statistic)
    assert found.agreement == 1
    assert found.student.other_scores["Spearman on the teacher's index"] < 40
    assert found.kl > 0.5


def test_a_beir_folder_is_searched_whole_with_prompts_and_its_test_queries_are_not_learnt(models, tmp_path):
    train, holdout, reporting = index_data(DataConfig(path=str(write_beir(tmp_path))), EMBEDDING)
    assert {x.name for x in train.samples + holdout.samples if x.role == "query"} == {"query q2"}
    reader = open_reader(reporting, teacher_of(models / EMBEDDING, EMBEDDING).spec, CPU)
    assert reader.collate([0, 12]).inputs.tensors["prompt"].tolist() == [2, 1]

    queries = np.zeros((2, 12))
    queries[0, [2, 1, 0]], queries[1, 3] = (3, 2, 1), 1
    found = score(models, EMBEDDING, reporting, np.vstack([np.eye(12), queries]))
    first = (1 / math.log2(3) + 2 / 2) / (2 + 1 / math.log2(3))
    assert (found.student.metric, found.student.score) == ("nDCG@10", pytest.approx(100 * (first + 1) / 2))


def test_without_labels_the_teacher_is_the_judge(models):
    line = np.linspace(0, 1, 8)[:, None]
    teacher, student = (np.hstack([np.cos(x), np.sin(x)]) for x in (line**2, (line**2)[[7, 1, 2, 3, 4, 5, 6, 0]]))
    found = score(models, EMBEDDING, [Sample(str(n), None, ("a",)) for n in range(8)], student, teacher)
    # Two neighbours each. Both ends lose both of theirs, and the texts 1, 2 and 6 lose an end.
    assert (found.student.metric, found.teacher.score) == ("neighbour overlap", 100)
    assert found.student.score == pytest.approx(100 * 9 / 16)


@pytest.mark.parametrize("labelled", [True, False])
def test_the_contest_sees_a_damaged_reranker_and_no_gain_between_equals(models, tmp_path, labelled):
    teacher = export_onnx(teacher_of(models / RERANKING, RERANKING))
    damaged = export_onnx(cut(teacher, np.random.default_rng(0)))
    split = index_data(DataConfig(path=str(write_passages(tmp_path / "passages.csv"))), RERANKING)[0]
    if not labelled:
        split = split.model_copy(update={"samples": [x._replace(scores=()) for x in split.samples]})
    same, other = (hold_contest(old, teacher, teacher, split, Workload(), 3) for old in (teacher, damaged))
    assert (same.measure, same.gain, same.p_value) == ("MAP" if labelled else "rank correlation", 0, 1)
    assert other.gain == pytest.approx(evaluate(teacher, damaged, split, "cpu").drop, abs=1e-4)
    assert labelled or other.p_value < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "write", "metric"), [(EMBEDDING, write_pairs, "Spearman"), (RERANKING, write_passages, "MAP")]
)
def test_the_whole_job_reports_the_metric_that_the_bundle_scores(models, tmp_path, task, write, metric):
    (data := tmp_path / "data").mkdir()
    lines = write(tmp_path / "all.csv").read_text().splitlines(keepends=True)
    for name, part in {"train": lines[1:161], "test": lines[161:]}.items():
        (data / f"{name}.csv").write_text("".join([lines[0], *part]))
    brief = {key: x for key, x in BRIEF.items() if key.startswith(("refit", "finetune", "benchmark"))}
    settings = brief | {"workload.sequence_length": LENGTH, "plain.ratio": 0.3, "pruning.multiple": 4}
    result = compress(models / task, data, precision="fp32", out=tmp_path / "out", settings=settings)

    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["metric"] == metric
    assert report["drop"] == pytest.approx(report["teacher"]["score"] - report["student"]["score"], abs=1e-5)
    assert report["stages"]["fine-tune"]["kl"] < report["stages"]["cut"]["kl"]
    page = (tmp_path / "out/report.html").read_text()
    row = next(line for line in page.splitlines() if f"<th>{metric}</th>" in line)
    assert f"<td>{report['teacher']['score']:.1f}</td>" in row
    assert evaluate_stored(tmp_path / "out", {"data.path": str(data)}).score == pytest.approx(
        report["student"]["score"]
    )
    assert ("varied text: cosine to the teacher" in report["student"]["other_scores"]) == (task == EMBEDDING)
    ids = torch.tensor([[0, 11, 7, 2]])
    assert torch.equal(load(tmp_path / "out")(ids), result.model(ids))
