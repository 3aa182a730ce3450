"""What the tests of the tasks with a metric of their own share."""

import json

import pytest
import torch

from slimgate.core import compress
from slimgate.core.config.settings import make_recipe
from slimgate.core.feeding.feed import open_reader
from slimgate.core.run import stages
from slimgate.core.run.recheck import evaluate_stored
from tests.support import BRIEF

CPU = torch.device("cpu")
# Every stage but the search, which times.
PLAIN = {key: x for key, x in BRIEF.items() if key.startswith(("refit", "finetune", "benchmark"))}
PLAIN |= {"plain.ratio": 0.3, "pruning.multiple": 4}
GATED = {key: x for key, x in BRIEF.items() if not key.startswith(("model", "workload", "train_teacher"))}


def open_run(model, data, **settings):
    """The teacher, whether it must be trained, the training data and the reporting split."""
    recipe = make_recipe({"model": {"id": str(model)}, "data": {"path": str(data)}, "target": {"speedup": 2}}, settings)
    source, training, reporting = stages.fingerprint(recipe)
    size, train = recipe.workload.input_size, recipe.train_teacher.enabled
    return *stages.load_teacher(source, training, reporting, size, False, train), training, reporting


def score_rows(spec, split, student, teacher=None):
    """Each model is a function of a batch."""
    batches = open_reader(split, spec, CPU).batches()
    return spec.task.score(((student(x), (teacher or student)(x), x.targets) for x in batches), spec.labels)


def run_whole(model, data, out, metric, settings):
    """The bundle alone scores what the report says, and the page shows it."""
    result = compress(model, data, precision="fp32", out=out, settings=settings)
    report = json.loads((out / "report.json").read_text())
    assert report["metric"] == metric
    assert report["drop"] == pytest.approx(report["teacher"]["score"] - report["student"]["score"], abs=1e-5)
    assert report["student"]["macs"] < report["teacher"]["macs"]
    assert f"<th>{metric}</th>" in (out / "report.html").read_text()
    assert evaluate_stored(out, {"data.path": str(data)}).score == pytest.approx(report["student"]["score"], abs=1e-3)
    return result


def write_jsonl(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def hessian_of(task, rows):
    """Of the divergence at one row."""
    return torch.autograd.functional.hessian(lambda x: task.divergence(x[None], rows[:1], 1.0), rows[0])


def covariance_of_direction(task, rows):
    drawn = task.direction(rows[:1].expand(20_000, -1).contiguous(), 1.0, torch.Generator().manual_seed(0))
    return drawn.T @ drawn / len(drawn)
