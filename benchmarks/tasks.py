"""Embedders, rerankers, taggers and answerers, each beside what a user would do instead."""

import json
from pathlib import Path

import numpy as np

from benchmarks.common import RUNS, WORK, Setting
from benchmarks.page import Lines
from benchmarks.plain_distillation import distil_for
from benchmarks.results import TASKS, to_match
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.sources import index_for_scoring
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.timer import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import export_baseline, export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan, convert

_PAIRS = 60


def whole_run(name: str, data: Path) -> Lines:
    run, folder = RUNS[name], new_folder(name)
    _, seconds, peak_bytes, report = run_slimgate(folder, run.keys(data))
    line = {"run": run.title, "metric": report["metric"]}
    line |= {role: f"{report[role]['score']:.1f}" for role in ("teacher", "student")}
    line |= {"speed-up": f"{report['speedup']:.2f}×", "precision": report["precision"]}
    line |= {"distillation": f"{report['step_seconds']['kd_finetune'] / 60:.1f} min", "time": f"{seconds / 60:.1f} min"}
    yield TASKS, line | {"memory": f"{peak_bytes / 1e9:.1f} GB"}
    for score in report["further"]:
        line = {"run": run.title, "metric": f"{score['metric']} {score['where']}"}
        yield TASKS, line | {role: f"{score[role]:.1f}" for role in ("teacher", "student")}
    if (kept := report["kept_on_unlike_text"]) is not None:
        yield TASKS, {"run": run.title, "metric": "kept on unlike text", "teacher": "1", "student": f"{kept:.2f}"}


def run_rivals(name: str, data: Path) -> Lines:
    """ONNX Runtime's dynamic int8; every other layer dropped, with the run's distillation time; and both."""
    (ours, seconds, remark), setting = to_match(TASKS, name, "distillation"), Setting(data, name)
    # The run's own, which may have been given a new head.
    (stored,) = (WORK / name).glob(".slimgate/**/train_teacher/teacher/**/manifest.json")
    setting.teacher = teacher = Bundle.open(stored.parent)
    setting.feed, workload = Feed(setting.data, teacher), setting.recipe.workload
    blocks = [site.name for site in teacher.structure.sites if site.kind == "block"]
    halved = teacher.pruned({block: [] for number, block in enumerate(blocks) if number // 2 % 2})
    halved, spent = distil_for(setting, halved, seconds)
    for title, model, precision in (
        ("int8 alone", teacher, "int8"),
        ("every other layer", halved, "fp32"),
        ("every other layer and int8", halved, "int8"),
    ):
        shipped = convert(export_onnx(model), PrecisionPlan(name=precision), [])
        scores = evaluate(teacher, shipped, setting.reporting, "cpu")
        speedup = time_against(export_baseline(teacher), shipped, workload, _PAIRS).speedup
        line = {"run": f"{ours['run'].partition(',')[0]}, {title}", "metric": scores.student.metric}
        line |= {"teacher": f"{scores.teacher.score:.1f}", "student": f"{scores.student.score:.1f}"}
        line |= {"speed-up": f"{speedup:.2f}×", "precision": precision}
        yield TASKS, line | ({"distillation": f"{spent / 60:.1f} min{remark}"} if model is halved else {})


def search_scifact(name: str, data: Path) -> Lines:
    """With the student that the row `name` has left, on abstracts that are unlike any text it was given."""
    teacher = Setting(data, name).teacher
    split = index_for_scoring(DataConfig(path=str(data / "scifact")), teacher.spec.task)
    scores = evaluate(teacher, Bundle.open(WORK / name / "out"), split, "cpu")
    teachers, students = scores.teacher.named_scores, scores.student.named_scores
    for metric in (name for name in students if name.startswith("nDCG")):
        line = {"run": f"{RUNS[name].title}, on scifact", "metric": metric}
        yield TASKS, line | {"teacher": f"{teachers[metric]:.1f}", "student": f"{students[metric]:.1f}"}


def compare_vectors(data: Path) -> Lines:
    """The unpruned embedder as it is served, against its own library, on every whole document of scifact."""
    from sentence_transformers import SentenceTransformer

    setting, folder = Setting(data, "embedder-scifact"), new_folder("vectors")
    export_onnx(setting.teacher, exporter="auto").save(folder)
    rows = map(json.loads, (data / "scifact/corpus.jsonl").read_text(encoding="utf-8").splitlines())
    documents = [f"{row['title']} {row['text']}" for row in rows]
    served = np.array([answer["embedding"] for answer in open_for_requests(folder).predict(documents)])
    library = SentenceTransformer(setting.recipe.model.id, device="cpu")
    lowest = library.similarity_pairwise(served.astype(np.float32), library.encode(documents)).min()
    line = {"run": f"MiniLM unpruned, on scifact's {len(documents)} documents", "precision": "fp32"}
    yield TASKS, line | {"metric": "lowest cosine to `SentenceTransformer.encode`", "student": f"{lowest:.6f}"}
