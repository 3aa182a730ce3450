"""A task, a runtime and a stage that the package does not know go through the whole pipeline."""

import json
import os
from pathlib import Path

import onnxruntime
import pytest
import torch

from tests.pipeline.project import Project, patched

pytestmark = pytest.mark.slow

ONE_MORE_STAGE = """
from slimgate.core.models.bundle import Bundle
from slimgate.core.run.stage import Stage
from slimgate.core.run.table import STAGES

def note_seed(student: Bundle, seed: int) -> Bundle:
    open("seed.txt", "w").write(str(seed))
    return student

stage = Stage(note_seed, "Noting", lambda r, made: dict(student=made.student, seed=r.seed), {"student": "noted"})
STAGES.insert([stage.name for stage in STAGES].index("export_onnx"), stage)
"""


def test_a_toy_task_runtime_and_stage_run_and_contest(tmp_path):
    project, toys = Project(tmp_path, "vit"), str(Path(__file__).parents[1] / "toys")
    project.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [toys, os.environ.get("PYTHONPATH")]))
    settings = {"model.task": "toy-embedding", "workload.runtime": "unoptimized", "promotion.max_drop": 99}
    program = patched(f"sys.path.append({toys!r}){ONE_MORE_STAGE}")
    report = project.run(program, seed=7, **settings)

    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx", providers=["CPUExecutionProvider"])
    assert session.run(["embeddings"], {"images": torch.zeros(2, 3, 32, 32).numpy()})[0].shape == (2, 1000)
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["architecture"]["task"] == "toy-embedding"
    assert (report["student"]["accuracy"], report["promotion"]["decision"]) == (None, "promoted")
    assert 0.8 < report["agreement"] < 1
    assert report["student"]["parameters"] < report["teacher"]["parameters"]
    notes = set((tmp_path / "runtime.log").read_text().splitlines())
    assert notes == {"timed stamped", "scored stamped"}

    assert list(report["steps"])[-8:-5] == ["kd_finetune", "note_seed", "export_onnx"]
    assert (tmp_path / "seed.txt").read_text() == "7"

    # A longer fine-tune might keep its starting point again, and the same model is not contested.
    second = project.run(program, seed=7, **settings | {"refit.ridge": 0.1})
    contest = second["promotion"]["contest"]
    assert contest["measure"] == "cosine"
    assert contest["gain"] == pytest.approx(100 * (second["agreement"] - report["agreement"]), abs=1e-3)
