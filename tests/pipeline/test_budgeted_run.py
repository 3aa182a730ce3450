"""A student of another form, under a time budget, from the command line to the registry."""

import json
import re

import mlflow
import numpy as np
import pytest
import torch

from slimgate import core
from tests.pipeline.project import SLIMGATE, Project, patched

pytestmark = pytest.mark.slow

# A clock that gains five seconds with each look, so that no machine's speed decides the test.
FAST_CLOCK = """
import itertools
from slimgate.core.base.clock import Clock
looks = itertools.count()
Clock.left = property(lambda self: self.budget - 5 * next(looks))
from slimgate.core.run import stages
stages.NEGLIGIBLE = 0  # On so easy a task, the student would need no training.
"""
BUDGETED = {"form.kinds": "auto", "finetune.steps": "auto", "time_budget": "8m"}


def test_a_budgeted_run_registers_a_student_that_takes_the_teachers_input(tmp_path, monkeypatch):
    project = Project(tmp_path, "vit")
    report = project.run(patched(FAST_CLOCK), **BUDGETED)
    assert report["form"]["image_size"] or report["form"]["tokens"]
    assert report["steps"]["plan_effort"] == "ran"
    assert "min left)" in project.output
    assert re.search(r"fp32, \d+ px: \d", project.output)
    assert report["student"]["accuracy"] > 0.8
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["format_version"] == 3

    monkeypatch.setenv("MLFLOW_TRACKING_URI", project.uri)
    images = torch.randn(3, 3, 32, 32)
    served = mlflow.pyfunc.load_model(report["registered_model"]).predict({"images": images.numpy()})
    np.testing.assert_allclose(served["logits"], core.load(tmp_path / "out")(images).detach(), atol=1e-4)
    assert project.call([SLIMGATE, "evaluate", "out", "--data", "data"]) == 0, project.output

    longer = project.run(patched(FAST_CLOCK), **BUDGETED | {"time_budget": "9m"})
    ran = {step for step, outcome in longer["steps"].items() if outcome == "ran"}
    assert "kd_finetune" in ran and not ran & {"survey_precisions", "profile_latency", "build_gated_student"}
    assert "Resuming finetune at step" in project.output
