"""The disk fills at one stage after another, or MLflow's server dies, while an older model is in service."""

import json

import pytest

from tests.pipeline.project import Project, free_port, mlflow_server, patched, ran

pytestmark = pytest.mark.slow

# Each place fails the first time that it is reached, after half of a file.
FILLING = """
from pathlib import Path
from slimgate.pipelines.workspace import Workspace

def failing_once(function, place_of):
    def write(*args, **kwargs):
        if not (mark := Path("filled", place_of(*args))).exists():
            mark.touch()
            open("/dev/full", "wb", 0).write(b"bytes")
        return function(*args, **kwargs)
    return write

def step_of(store, path, target):
    from zenml import get_step_context
    if not (mark := Path("filled", name := get_step_context().step_run.name)).exists():
        Path(target).write_bytes(path.read_bytes()[:9])
    return name

def open_zenml(workspace, usual=Workspace.open_zenml):
    usual(workspace)
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository as Store
    from slimgate.steps import materializers
    materializers.upload = failing_once(materializers.upload, step_of)
    Store.log_artifacts = failing_once(Store.log_artifacts, lambda *_: "mlflow")

Workspace.open_zenml = open_zenml
"""
SETTINGS = {"seed": 1, "target.speedup": 1.4}


def test_each_stage_names_a_full_disk_and_the_next_run_goes_on_from_it(tmp_path):
    project = Project(tmp_path, "vit")
    first = project.run()
    (filled := tmp_path / "filled").mkdir()
    old = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    for _ in range(len(first["steps"]) + 2):
        before = {*filled.iterdir()}
        if not (status := project.call(project.command(patched(FILLING), **SETTINGS))):
            break
        (place,) = {*filled.iterdir()} - before
        assert status == 1 and "Traceback" not in project.output, project.output
        assert project.output.splitlines()[-1].startswith("slimgate: error: A disk is full"), place
        assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == old
        if place.name != "promote":  # That step has done its work by the time that its result is stored.
            assert int(project.mlflow.get_model_version_by_alias("colours", "champion").version) == 1

    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (status, ran(report), report["registered_model"][-1]) == (0, set(), "2")
    assert {path.name for path in filled.iterdir()} >= {"mlflow", "fingerprint", "kd_finetune", "evaluate", "publish"}


def test_a_server_that_dies_in_mid_run_loses_neither_the_champion_nor_the_work(tmp_path):
    project, port = Project(tmp_path, "vit"), free_port()
    (store := tmp_path / "server").mkdir()
    project.environment |= {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    with mlflow_server(store, port):
        project.run()
        process = project.start(project.command(**SETTINGS))
        assert any("Distilling" in line for line in process.stdout)
    output = process.communicate()[0]
    assert process.returncode == 1 and "Traceback" not in output, output
    assert f"127.0.0.1:{port}" in output.splitlines()[-1]
    with mlflow_server(store, port):
        assert int(project.mlflow.get_model_version_by_alias("colours", "champion").version) == 1
        report = project.run(**SETTINGS)
    assert (ran(report), report["registered_model"][-1]) == (set(), "2")
