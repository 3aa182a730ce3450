"""The command line, on the real ZenML, MLflow and ONNX Runtime."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from slimgate import core
from slimgate.core.config.recipe import DataConfig
from slimgate.core.models.manifest_file import read_manifest_json
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.export import exporter_of
from tests.pipeline.project import (
    DIRECT,
    FROM_FINETUNE,
    NEVER_CACHED,
    SLIMGATE,
    Project,
    free_port,
    patched,
    ran,
    serving,
)
from tests.simulated import INT8_GAIN
from tests.support import ARCHITECTURES, BRIEF, COLOURS, index_data

ROOT = str(Path(__file__).parents[2])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"), "vit")
    project.settings = {"promotion.max_drop": 99}  # Whatever the brief training keeps, the version is promoted.
    project.first = project.run()
    project.first_output = project.output
    project.bundle = shutil.copytree(project.folder / "out", project.folder / "first")
    return project


def test_a_vit_goes_through_the_whole_pipeline(project):
    report = project.first
    assert set(report["steps"]) == NEVER_CACHED | FROM_FINETUNE | {
        *("load_teacher", "train_teacher", "choose_precision", "profile_latency", "build_gated_student"),
        *("survey_precisions", "lagrangian_train", "export_pruned", "benchmark_pruned"),
    }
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
    assert stored <= {".json", ".safetensors", ".onnx", ".bin", ".db", ".db-wal", ".db-shm", ".log"}
    for noise in ("zenml", "INFO", "WARNING", "Traceback", "Successfully", "Created version"):
        assert noise not in project.first_output
    assert "out/model.onnx" in project.first_output


def test_the_registered_version_is_the_shipped_model_with_its_lineage(project):
    report = project.first
    version = project.mlflow.get_model_version(*report["registered_model"].split("/")[1:])
    assert version.run_id == report["mlflow_run_id"]
    folder = project.folder / ".slimgate" / "mlflow" / "models" / version.source.removeprefix("models:/") / "artifacts"
    assert (folder / "model.onnx").read_bytes() == (project.bundle / "model.onnx").read_bytes()
    assert {"recipe.yaml", "requirements.txt", "input_example.json"} <= {path.name for path in folder.iterdir()}
    lineage = ("teacher", "data_sha256", "recipe_sha256", "code_sha256", "hardware", "zenml_run", "verdict")
    assert all(version.tags[f"slimgate.{name}"] for name in lineage)
    assert (report["promotion"]["decision"], version.aliases) == ("promoted", ["champion"])
    assert list(report["stages"]) == ["teacher", "cut", "refit", "fine-tune"]
    assert not list(project.folder.rglob("checkpoints/*"))


@pytest.mark.slow
def test_a_second_run_is_cached_and_complete_in_mlflow(project):
    report = project.run()
    assert ran(report) == set()
    assert report["registered_model"] == project.first["registered_model"]
    first, second = (project.mlflow.get_run(each["mlflow_run_id"]) for each in (project.first, report))
    assert second.info.run_id != first.info.run_id
    assert second.info.status == "FINISHED"
    assert second.data.params == first.data.params
    assert second.data.metrics.keys() - first.data.metrics.keys() <= {x for x in second.data.metrics if "system/" in x}
    assert {name for name in first.data.metrics if "system/" not in name} <= second.data.metrics.keys()
    assert "system/cpu_utilization_percentage" in first.data.metrics
    assert len(project.mlflow.search_logged_models(["1"])) == 1
    assert second.data.metrics["speedup"] == report["speedup"]
    assert len(second.inputs.dataset_inputs) == 3
    assert len(second.outputs.model_outputs) == 1
    assert len(project.mlflow.get_metric_history(second.info.run_id, "search/lambda")) == 5


@pytest.mark.slow
def test_changing_the_fine_tune_runs_only_it_and_what_follows(project, cli):
    report = project.run(**{"finetune.steps": 60})
    assert ran(report) == FROM_FINETUNE

    workspace = ("--workspace", project.folder / ".slimgate")
    (latest,) = json.loads(cli("runs", "--limit", 1, "--json", *workspace)[1])
    assert (latest["id"], latest["metrics"]["speedup"]) == (report["mlflow_run_id"], report["speedup"])
    assert f"{latest['id'][:8]} " in cli("runs", *workspace)[1]
    pair = (project.first["registered_model"], latest["id"][:8])
    comparison = json.loads(cli("compare", *pair, "--json", *workspace)[1])
    assert (comparison["settings"], comparison["unlike_conditions"]) == ({"finetune.steps": ["10", "60"]}, [])
    assert "finetune.steps" in cli("compare", *pair, *workspace)[1]
    status, message = cli("compare", latest["name"], latest["id"], *workspace)
    assert (status, "Give more of an id" in message) == (2, True)


def test_a_stored_model_is_checked_from_its_folder_and_from_the_registry(project, cli):
    workspace, data = ("--workspace", project.folder / ".slimgate"), ("--data", project.folder / "data")
    scores = json.loads(cli("evaluate", project.first["registered_model"], *data, "--json", *workspace)[1])
    assert (scores["samples"], list(scores["per_class"])) == (24, list(COLOURS))  # The run used the other 96.
    assert f"{scores['accuracy']:.1%}" in cli("evaluate", project.bundle, *data)[1]
    status, output = cli("benchmark", project.bundle, "--set", "target.speedup=500", "benchmark.pairs=3")
    assert (status, "MISSED" in output) == (3, True)


@pytest.mark.slow
def test_changing_a_reporting_image_runs_only_the_evaluation(project, tmp_path):

    copy = shutil.copytree(project.folder / "data", tmp_path / "data")
    Image.new("RGB", (40, 32)).save(copy / index_data(DataConfig(path=str(copy)))[2].samples[0].name)
    report = project.run(**{"data.path": str(copy), "promotion.search": "from_scratch"})
    assert ran(report) == {"load_teacher", "evaluate", "pick_best"}


@pytest.mark.slow
def test_other_hardware_is_profiled_again_but_the_teacher_stays(project):
    script = "from slimgate.core.base import hardware; hardware._cpu_info()['model name'] = 'another CPU'"
    repeated = ran(project.run(patched(script)))
    assert {"profile_latency", "lagrangian_train", "benchmark"} <= repeated
    assert not {"load_teacher", "train_teacher"} & repeated


@pytest.mark.slow
def test_bad_input_inside_a_step_is_one_message_and_exit_2(project):
    assert project.call(project.command(**{"target.speedup": 500})) == 2
    assert project.output.splitlines()[-1].startswith("slimgate: error: The target is out of reach")
    assert "Traceback" not in project.output
    failed = project.runs()[-1]
    assert (failed.info.status, failed.data.tags["slimgate.error"][:26]) == ("FAILED", "The target is out of reach")


@pytest.mark.slow
def test_the_default_search_precision_and_exporter_meet_a_target_together(project):
    program = patched(f"sys.path.append({ROOT!r})\nfrom tests.simulated import simulate_timer; simulate_timer()")
    teacher = {key: value for key, value in BRIEF.items() if key.startswith(("model.", "train_teacher."))}
    keys = teacher | {"model.args": ARCHITECTURES["vit"][1], "workload.image_size": 32, "finetune.steps": 20}
    flags = ["--model", ARCHITECTURES["vit"][0], "--data", "data", "--speedup", "3", "--out", "by-default"]
    settings = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    assert project.call([*program, "run", *flags, "--set", *settings]) == 0, project.output

    report = json.loads((project.folder / "by-default" / "report.json").read_text())
    assert (report["precision"], report["target_met"]) == ("int8", True)
    assert report["student"]["macs"] <= report["teacher"]["macs"] * INT8_GAIN / 3
    assert report["student"]["accuracy"] > 0.9
    shipped = OnnxFile.of_bundle(project.folder / "by-default", read_manifest_json(project.folder / "by-default"))
    assert exporter_of(shipped) == "auto"
    assert any("Quantize" in node.op_type for node in shipped.graph().graph.node)


@pytest.mark.slow
def test_a_spoilt_verdict_is_withheld_and_only_it_is_repeated(project):
    busy = """
from slimgate.core.measure import benchmark
from tests.machine import Machine
usual = benchmark.time_against
spoilt = lambda: Machine(queued=lambda call: 0.02).compare(6, threads=2)
benchmark.time_against = lambda *given, **named: spoilt() if given[-1] == 14 else usual(*given, **named)
"""
    program = patched(f"sys.path.append({ROOT!r}){busy}")
    before = project.mlflow.get_registered_model("colours")
    assert project.call(project.command(program, **{"benchmark.pairs": 14})) == 75
    assert project.output.splitlines()[-1].startswith("slimgate: The machine is too busy")
    after = project.mlflow.get_registered_model("colours")
    assert (after.aliases, after.latest_versions) == (before.aliases, before.latest_versions)
    assert ran(project.run(**{"benchmark.pairs": 14})) == {"benchmark", "pick_best"}


@pytest.mark.slow
def test_the_ui_serves_the_run_on_loopback(project):
    port = free_port()
    with serving([SLIMGATE, "ui", "--port", str(port)], port, cwd=project.folder) as address:
        answer = json.load(DIRECT.open(f"{address}/api/2.0/mlflow/runs/get?run_id={project.first['mlflow_run_id']}"))
    assert answer["run"]["info"]["status"] == "FINISHED"
