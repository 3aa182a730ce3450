"""The command line, on the real ZenML, MLflow and ONNX Runtime."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image

from slimgate import core, steps
from slimgate.core.data.sources import index_data
from slimgate.core.recipe import DataConfig
from tests.support import ARCHITECTURES, BRIEF, COLOURS, write_images

SLIMGATE = str(Path(sys.executable).with_name("slimgate"))
NEVER_CACHED = {"fingerprint", "publish"}
FROM_FINETUNE = {"kd_finetune", "export_onnx", "benchmark", "evaluate"}


class Project:
    """A user's folder, with data, a recipe and a home of its own."""

    def __init__(self, folder, kind):
        self.folder = folder
        write_images(folder / "data", count=30)
        (folder / "home").mkdir()
        (folder / ".zen").mkdir()
        (folder / ".zen" / "config.yaml").write_text("active_project_id: null\n")
        name, args = ARCHITECTURES[kind]
        recipe = {"model": {"id": name, "args": args}, "data": {"path": "data"}, "workload": {"batch_size": 16}}
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        self.environment = os.environ | {"HOME": str(folder / "home"), "XDG_CONFIG_HOME": str(folder / "home")}

    def command(self, program=(SLIMGATE,), **settings):
        assignments = [f"{key}={json.dumps(value)}" for key, value in (BRIEF | settings).items()]
        return [*program, "run", "recipe.yaml", "--speedup", "1.3", "--precision", "fp32", "--set", *assignments]

    def start(self, command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)

    def run(self, program=(SLIMGATE,), **settings):
        process = self.start(self.command(program, **settings))
        self.output = process.communicate()[0]
        assert process.returncode in (0, 3), self.output
        report = json.loads((self.folder / "out" / "report.json").read_text())
        assert process.returncode == (0 if report["target_met"] else 3)
        return report

    @property
    def mlflow(self):
        uri = f"sqlite:///{self.folder}/.slimgate/mlflow.db"
        return mlflow.MlflowClient(uri, uri)


def ran(report):
    return {name for name, outcome in report["steps"].items() if outcome == "ran"} - NEVER_CACHED


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"), "vit")
    project.first = project.run()
    project.first_output = project.output
    project.bundle = shutil.copytree(project.folder / "out", project.folder / "first")
    return project


def test_a_vit_goes_through_the_whole_pipeline(project):
    report = project.first
    assert set(report["steps"]) == set(steps.__all__) - {"choose_target"} | {"benchmark_pruned"}
    assert set(report["steps"].values()) == {"ran"}
    assert report["student"]["parameters"] < report["teacher"]["parameters"]
    assert report["teacher"]["accuracy"] > 0.9
    assert report["student"]["accuracy"] > 0.8
    assert json.loads((project.bundle / "manifest.json").read_text())["labels"] == list(COLOURS)

    inputs = torch.randn(5, 3, 32, 32)
    session = onnxruntime.InferenceSession(project.bundle / "model.onnx", providers=["CPUExecutionProvider"])
    expected = core.load(project.bundle)(inputs).detach()
    np.testing.assert_allclose(session.run(None, {"images": inputs.numpy()})[0], expected, atol=1e-4)


def test_the_run_keeps_to_its_workspace_and_its_own_words(project):
    assert not [path for path in (project.folder / "home").rglob("*") if "zenml" in str(path.name).lower()]
    assert (project.folder / ".zen" / "config.yaml").read_text() == "active_project_id: null\n"
    assert not (project.folder / "mlruns").exists()
    stored = {path.suffix for path in (project.folder / ".slimgate" / "zenml" / "local_stores").rglob("*.*")}
    assert stored <= {".json", ".safetensors", ".onnx", ".db", ".db-wal", ".db-shm", ".log"}
    for noise in ("zenml", "INFO", "WARNING", "Traceback", "Successfully", "Created version"):
        assert noise not in project.first_output
    assert "out/model.onnx" in project.first_output


def test_the_registered_version_is_the_shipped_model(project):
    _, name, number = project.first["registered_model"].split("/")
    version = project.mlflow.get_model_version(name, number)
    assert version.run_id == project.first["mlflow_run_id"]
    folder = project.mlflow.get_logged_model(version.source.removeprefix("models:/")).artifact_location
    inputs = torch.randn(2, 3, 32, 32)
    served = mlflow.pyfunc.load_model(folder).predict({"images": inputs.numpy()})["logits"]
    np.testing.assert_allclose(served, core.load(project.bundle)(inputs).detach(), atol=1e-4)


def test_a_second_run_is_cached_and_complete_in_mlflow(project):
    report = project.run()
    assert ran(report) == set()
    assert report["registered_model"] == project.first["registered_model"]
    first, second = (project.mlflow.get_run(each["mlflow_run_id"]) for each in (project.first, report))
    assert second.info.run_id != first.info.run_id
    assert second.info.status == "FINISHED"
    assert second.data.params == first.data.params
    assert second.data.metrics.keys() == first.data.metrics.keys()
    assert second.data.metrics["speedup"] == report["speedup"]
    assert len(second.inputs.dataset_inputs) == 3
    assert len(second.outputs.model_outputs) == 1
    assert len(project.mlflow.get_metric_history(second.info.run_id, "search/lambda")) == 5


def test_changing_the_fine_tune_runs_only_it_and_what_follows(project):
    report = project.run(**{"finetune.steps": 60})
    assert ran(report) == FROM_FINETUNE


def test_changing_a_reporting_image_runs_only_the_evaluation(project, tmp_path):

    copy = shutil.copytree(project.folder / "data", tmp_path / "data")
    Image.new("RGB", (40, 32)).save(copy / index_data(DataConfig(path=str(copy)))[2].samples[0].name)
    assert ran(project.run(**{"data.path": str(copy)})) == {"load_teacher", "evaluate"}


def test_other_hardware_is_profiled_again_but_the_teacher_stays(project):
    script = (
        "import sys, slimgate.core.hardware as hardware\n"
        "hardware._cpu_info()['model name'] = 'another CPU'\n"
        "from slimgate.pipelines.cli.main import main; sys.exit(main())"
    )
    repeated = ran(project.run((sys.executable, "-c", script)))
    assert {"profile_latency", "lagrangian_train", "benchmark"} <= repeated
    assert not {"load_teacher", "train_teacher"} & repeated


def test_a_killed_fine_tune_resumes_from_its_checkpoint(project):
    settings = {"finetune.steps": 300, "finetune.checkpoint_every": 20}
    with project.start(project.command(**settings)) as process:
        while process.poll() is None and not list(project.folder.rglob("checkpoints/*.safetensors")):
            time.sleep(0.05)
        process.kill()
    assert ran(project.run(**settings)) == FROM_FINETUNE
    assert "Resuming finetune at step" in project.output


def test_bad_input_inside_a_step_is_one_message_and_exit_2(project):
    process = project.start(project.command(**{"target.speedup": 500}))
    output = process.communicate()[0]
    assert process.returncode == 2
    assert output.splitlines()[-1].startswith("slimgate: error: The target is out of reach")
    assert "Traceback" not in output


def test_the_ui_serves_the_run_on_loopback(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={project.first['mlflow_run_id']}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    server = subprocess.Popen([SLIMGATE, "ui", "--port", str(port)], cwd=project.folder, start_new_session=True)
    try:
        for _ in range(240):
            try:
                assert json.load(direct.open(url))["run"]["info"]["status"] == "FINISHED"
                return
            except OSError:
                time.sleep(0.5)
        pytest.fail("The UI did not answer.")
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()
