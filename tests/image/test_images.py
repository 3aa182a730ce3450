"""The two images of k8s/Dockerfile, each by itself."""

import base64
import json
from contextlib import suppress

import mlflow
import pytest
import requests

from slimgate.core.config.recipe import Workload
from tests.cluster.servers import wait_for
from tests.image.containers import NO_COMPILER, open_folder, size_of
from tests.pipeline.conftest import cli  # noqa: F401
from tests.pipeline.project import free_port
from tests.pipeline.registry import submit
from tests.pipeline.test_serving import clean, workspace  # noqa: F401  Fixtures.
from tests.raw import TASKS, case_for, photos, shipped_for

EVERY_MODULE = """
import importlib, pkgutil
import slimgate.core, slimgate.pipelines, slimgate.steps
for package in (slimgate.core, slimgate.pipelines, slimgate.steps):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + '.'):
        importlib.import_module(module.name)
import openvino, peft, sentence_transformers, torchmetrics, zenml.integrations.slack.alerters.slack_alerter
"""


def ask(process, port, inputs):
    def answers():
        assert process.poll() is None, "The server has ended."
        with suppress(OSError):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok

    wait_for("the server", answers)
    reply = requests.post(f"http://127.0.0.1:{port}/invocations", json={"inputs": inputs}, timeout=60)
    assert reply.ok, reply.text
    return reply.json()["predictions"]


def a_photo():
    return {"image": base64.b64encode(next(photos())).decode()}


def test_each_image_has_its_own_user_and_no_compiler_and_the_small_one_no_pytorch(
    containers, pipeline_image, serving_image, capsys
):
    for image in (pipeline_image, serving_image):
        assert containers.output(image, f"id -u; {NO_COMPILER}").split() == ["10001"]
        with capsys.disabled():
            print(f"\n{image} takes {size_of(image) / 1e9:.2f} GB.")
    assert "torch" not in containers.output(serving_image, "pip list")
    assert size_of(serving_image) < size_of(pipeline_image) / 5


def test_every_module_and_every_extra_imports_and_the_doctor_passes(containers, pipeline_image):
    script = 'pip check; python -c "$CODE"; slimgate doctor'
    output = containers.output(pipeline_image, script, variables={"CODE": EVERY_MODULE}, offline=True)
    assert "ok      ONNX Runtime" in output


def test_the_quickstart_meets_its_target_and_its_champion_answers(containers, pipeline_image, tmp_path):
    mounts, port = {"/home/slimgate": open_folder(tmp_path / "home")}, free_port()
    containers.output(pipeline_image, "slimgate run quickstart", mounts=mounts, offline=True)
    assert json.loads((tmp_path / "home/out/report.json").read_text())["target_met"]

    serve = f"mlflow models serve --model-uri models:/quickstart@champion --env-manager local --port {port}"
    variables = {
        "MLFLOW_TRACKING_URI": "sqlite:////home/slimgate/.slimgate/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    server = containers.start(pipeline_image, serve.split(), mounts=mounts, variables=variables, log=None)
    (answer,) = ask(server, port, a_photo())
    assert answer["label"] in set("0123456789")


@pytest.mark.parametrize(("task", "runtime"), [*((task, "onnxruntime") for task in TASKS), (TASKS[0], "openvino")])
def test_the_small_image_answers_for_every_task(task, runtime, containers, serving_image, clean, tmp_path):  # noqa: F811
    shipped, name = shipped_for(task, tmp_path / "model"), f"{task}-{runtime}"
    submit(name, shipped, **{"workload": Workload(runtime=runtime, image_size=32)} if runtime == "openvino" else {})
    version = mlflow.artifacts.download_artifacts(f"models:/{name}/1", dst_path=str(tmp_path / "version"))
    (asked, check), port = case_for(shipped, tmp_path), free_port()
    serve = f"mlflow models serve --model-uri /version --env-manager local --port {port}"
    options = {"mounts": {"/version": f"{version}:ro"}, "variables": {"MLFLOW_DISABLE_TELEMETRY": "true"}, "log": None}
    check(ask(containers.start(serving_image, serve.split(), **options), port, asked))
    serve = f"slimgate serve /version --port {(port := free_port())}"
    check(ask(containers.start(serving_image, serve.split(), **options), port, asked))
