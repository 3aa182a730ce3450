"""`slimgate explore`, and a run that goes on from what it has measured."""

import json

import pytest
from PIL import Image

from slimgate.core import load
from tests.pipeline.project import SLIMGATE, Project, patched, ran

pytestmark = pytest.mark.slow

# The trained student always answers with the first class.
RUINED_STUDENT = """
import torch
from slimgate.core.training import distill
def ruin(teacher, student, *rest):
    model = student.working_copy(torch.device("cpu"))
    model.head.bias.data[0] = 1e4
    return student.with_model(model), distill.Journal()
distill.finetune = ruin
"""


def test_a_run_finds_the_frontier_in_the_cache_and_ships_a_point_of_it_if_its_student_fails(tmp_path):
    project = Project(tmp_path, "vit")
    assert project.call(project.command(action=("explore", "--json"))) == 0, project.output
    frontier = json.loads(project.output[project.output.index("{\n") :])["frontier"]
    assert (frontier[0]["speedup"], frontier[0]["drop"]) == (1, 0)
    assert frontier[-1]["speedup"] > 1.1
    assert Image.open(tmp_path / ".slimgate/frontier.png").width > 500
    stored = project.mlflow.list_artifacts(project.runs()[0].info.run_id)
    assert {artifact.path for artifact in stored} == {"frontier.json", "frontier.png"}

    report = project.run(patched(RUINED_STUDENT), **{"target.speedup": None, "target.max_drop": 20})
    assert not {"load_teacher", "survey_precisions", "profile_latency", "explore_cuts"} & ran(report)
    assert "The units were ranked before" in project.output
    assert "missed the target: the quality dropped" in report["shortcut_warning"]
    assert report["student"]["accuracy"] >= report["teacher"]["accuracy"] - 0.2
    assert load(tmp_path / "out").head.bias[0] < 100
    assert report["stages"]["export"]["accuracy"] == report["history"][-1]["after"]["accuracy"] > 0.5
    assert project.call([SLIMGATE, "fetch", report["mlflow_run_id"], "export", "--out", "fetched"]) == 0, project.output
    assert (tmp_path / "fetched/model.onnx").read_bytes() == (tmp_path / "out/model.onnx").read_bytes()
    assert report["promotion"]["decision"] == "promoted"
