"""The short jobs of `gpu_check`: a tiny model of each task through every stage, and each kind of search."""

import json
import logging
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import transformers

from benchmarks.gpu_jobs import prepare
from slimgate.core import compress
from tests.core.test_every_task import write_subject
from tests.core.test_value_tasks import NAMES, write_pictures
from tests.simulated import skip_peak_memory
from tests.support import ARCHITECTURES, BRIEF
from tests.tasks import PLAIN
from tests.texts import LENGTH, save_reranker, save_text_model, write_passages, write_prose, write_reviews

# Each of these has a subject among the tests.
_KINDS = {
    "token-classification": "tagger",
    "question-answering": "answerer",
    "text-multi-label": "multi-label",
    "text-regression": "regressor",
    "text-embedding": "prompted",
    "image-embedding": "dinov2",
    "object-detection": "detr",
    "semantic-segmentation": "unet",
    "module": "table",
}
_OTHER_TASKS = ("image-classification", "image-multi-label", "image-regression")
_OTHER_TASKS += ("text-classification", "text-generation", "reranking")
# A limit alone explores the frontier first, and a deadline plans the effort by the device's speed.
_SEARCHES: dict[str, dict[str, Any]] = {
    "limit": {"target.max_drop": 5},
    "deadline": {"target.speedup": 1.2, "time_budget": 120},
}
JOBS = (*_KINDS, *_OTHER_TASKS, *_SEARCHES)  # The searches take longest, so they must not crowd out the tasks.


def _subject(task: str, folder: Path) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its data and its settings."""
    model, short = folder / "model", {"workload.sequence_length": LENGTH}
    if task in _KINDS:
        return write_subject(_KINDS[task], folder)
    if task == "reranking":
        save_reranker(model)
        return model, write_passages(folder / "passages.csv"), short
    if task == "text-generation":
        save_text_model(model, "gpt2")
        return model, write_prose(folder / "prose.txt"), short
    if task == "text-classification":
        save_text_model(model, "bert", transformers.AutoModel)
        return model, write_reviews(folder / "reviews.csv"), short | {"train_teacher.steps": 100}
    name, args = ARCHITECTURES["basic"]
    settings = {key: x for key, x in BRIEF.items() if key.startswith(("model.", "workload.", "train_teacher."))}
    columns = {
        "image-classification": (["label"], lambda flags: [NAMES[flags[0]]]),
        "image-multi-label": (NAMES, list),
        "image-regression": (["target"], lambda flags: [0.5 + flags.sum()]),
    }[task]
    return name, write_pictures(folder / "data", *columns), settings | {"model.args": args, "model.task": task}


def run_job(job: str, device: str, runtime: str, folder: Path) -> dict[str, Any]:
    where = {"device": device, "workload.device": device, "workload.runtime": runtime}
    if job in _SEARCHES:
        model, data, settings = prepare("cnn", folder, small=device == "cpu")
        settings |= _SEARCHES[job] | {"workload.batch_size": 128 if device == "cuda" else 32}
        if job == "deadline":
            del settings["finetune.steps"]
        report = compress(model, data, settings=settings | where).report
    else:
        # So small a model gains no speed on a card, so it is cut by a ratio.
        model, data, settings = _subject(job, folder)
        settings |= PLAIN | {"effort": 0.05, "exporter": "torchscript"}
        report = compress(model, data, precision="fp32", settings=settings | where).report
    figures = report.model_dump(include={"target_met", "speedup", "precision", "drop", "kl"})
    return figures | {"metric": report.student.metric, "steps": list(report.steps)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.basicConfig(format="%(message)s")
    skip_peak_memory()  # On a card, it would take most of these jobs' time. The families measure it.
    results, where, runtime_name, *names = sys.argv[1:]
    with Path(results).open("w", buffering=1) as file:
        for job_name in names:
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    line = run_job(job_name, where, runtime_name, Path(scratch))
            except Exception as error:  # One job's failure must not cost the others.
                traceback.print_exc()
                line = {"failed": f"{type(error).__name__}: {error}"}
            file.write(json.dumps({"job": job_name} | line) + "\n")
