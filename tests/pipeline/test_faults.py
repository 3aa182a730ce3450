"""One command meets one fault after another, and is repeated until it finishes."""

import json
import shutil
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from slimgate import core
from tests.pipeline.project import FROM_FINETUNE, SLIMGATE, WIDE_MARGIN, Project, patched, ran
from tests.pipeline.stubs import Webhook
from tests.support import BRIEF

pytestmark = pytest.mark.slow

SETTINGS = {"finetune.steps": 200, "finetune.checkpoint_every": 10}
FULL_DISK = """
from slimgate.core.run import cut_stages
cut_stages.tighten = lambda *_: open("/dev/full", "wb", 0).write(b"weights")
"""
OWN_PIPELINE = """
import json, sys, pytest
from slimgate.pipelines.workspace import Workspace
Workspace.at(".slimgate").activate()
Workspace.at(".slimgate").open_zenml()
from slimgate.pipelines import compression_pipeline, load_recipe
recipe = load_recipe("recipe.yaml", json.loads(sys.argv[1]))
with pytest.raises(RuntimeError, match="missing or damaged"):
    compression_pipeline(recipe)
compression_pipeline(recipe)
"""


def stored(project, pattern):
    return list(project.folder.glob(f".slimgate/zenml/local_stores/*/{pattern}"))


def stop_after_a_checkpoint(project, signal_number):
    def checkpoints():
        return {(x, x.stat().st_mtime_ns) for x in stored(project, "checkpoints/*.safetensors")}

    before = checkpoints()
    with project.start(project.command(**SETTINGS)) as process:
        while process.poll() is None and checkpoints() <= before:
            time.sleep(0.02)
        process.send_signal(signal_number)
        project.output = process.communicate()[0]
    return ending(project, process.returncode)


def ending(project, status):
    in_zenml = [row[0] for row in project.zenml("SELECT status FROM pipeline_run ORDER BY created")]
    in_mlflow = [run.info.status for run in project.runs()]
    return SimpleNamespace(status=status, output=project.output, zenml=in_zenml, mlflow=in_mlflow)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("faults"), "vit")
    # What a kill leaves while the databases are being made.
    workspace = project.folder / ".slimgate"
    (workspace / "zenml" / "local_stores" / "default_zen_store").mkdir(parents=True)
    for name in ("mlflow.db", "zenml/local_stores/default_zen_store/zenml.db", "mlflow.unfinished", "zenml.unfinished"):
        (workspace / name).write_text("half")

    with Webhook() as webhook:
        project.environment["SLIMGATE_ALERT_WEBHOOK"] = webhook.url
        project.full_disk = ending(project, project.call(project.command(patched(FULL_DISK), **SETTINGS)))
        project.killed = stop_after_a_checkpoint(project, signal.SIGKILL)
        project.terminated = stop_after_a_checkpoint(project, signal.SIGTERM)
        project.alerts = webhook.take()
        del project.environment["SLIMGATE_ALERT_WEBHOOK"]
    project.report = project.run(**SETTINGS)
    project.finished = ending(project, 0)
    return project


def test_a_full_disk_is_named_and_loses_no_finished_step(project):
    end = project.full_disk
    assert (end.status, end.zenml, end.mlflow) == (1, ["failed"], ["FAILED"])
    assert end.output.splitlines()[-1].startswith("slimgate: error: A disk is full")
    assert "Traceback" not in end.output
    assert "Training the gates" in end.output
    assert "Training the gates" not in project.killed.output


def test_a_killed_run_is_marked_by_the_next_and_a_terminated_one_by_itself(project):
    assert (project.killed.zenml[-1], project.killed.mlflow[-1]) == ("running", "RUNNING")
    end = project.terminated
    assert (end.status, end.zenml, end.mlflow) == (143, ["failed"] * 3, ["FAILED", "KILLED", "KILLED"])
    assert "Traceback" not in end.output
    assert not project.zenml("SELECT name FROM step_run WHERE status = 'running'")


def test_each_fault_is_told_once_and_listed_with_its_cause(project):
    causes = ["A disk is full", "The process ended without a word", "It was stopped by a signal"]
    assert all(f"failed. {cause}" in alert for cause, alert in zip(causes, project.alerts, strict=True))
    assert project.call([SLIMGATE, "runs"]) == 0
    assert all(cause in project.output for cause in causes)


def test_each_attempt_resumes_from_the_last_checkpoint(project):
    steps = [
        int(end.output.split("Resuming finetune at step ")[1].split(".")[0])
        for end in (project.terminated, project.finished)
    ]
    assert 0 < steps[0] < steps[1]
    assert ran(project.report) == FROM_FINETUNE
    assert (project.finished.zenml[-1], project.finished.mlflow[-1]) == ("completed", "FINISHED")
    assert not list(project.folder.glob(".slimgate/running/*.json"))


def test_deleted_and_damaged_artifacts_are_computed_again(project):
    shutil.rmtree(*stored(project, "load_teacher/needs_training"))
    stored(project, "evaluate/evaluation/*/*/record.json")[0].write_text("")
    (weights,) = stored(project, "export_onnx/shipped_student/*/*/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    report = project.run(**SETTINGS)
    assert ran(report) == {"load_teacher", "export_onnx", "evaluate"}
    assert "The stored result of export_onnx is missing or damaged" in project.output
    assert report["registered_model"] == project.report["registered_model"]


def test_the_bare_pipeline_fails_once_on_a_damaged_artifact_and_then_recovers(project):
    for record in stored(project, "evaluate/evaluation/*/*/record.json"):
        record.write_text("{}")
    settings = json.dumps(BRIEF | WIDE_MARGIN | SETTINGS | {"precision": "fp32"})
    assert project.call([sys.executable, "-c", OWN_PIPELINE, settings]) == 0, project.output
    run = project.runs()[-1]
    assert (run.info.status, run.data.params["finetune.steps"]) == ("FINISHED", "200")
    assert run.data.tags["slimgate.version"] == project.report["registered_model"]


def test_gc_frees_what_no_recent_run_has_used_and_no_file_of_a_version(project):
    def files(pattern):
        return set(project.folder.glob(f".slimgate/{pattern}/**/*.safetensors"))

    registered = files("mlflow")
    (stored(project, "checkpoints")[0] / "left.safetensors").write_text("by a run that was never repeated")
    orphan = project.mlflow.create_logged_model("1", "orphan", tags={"slimgate.kind": "model"})
    project.mlflow.log_model_artifacts(orphan.model_id, str(project.folder / "out"))
    everything = files("*")
    assert project.call([SLIMGATE, "gc", "--keep-days", "0", "--dry-run"]) == 0
    assert all(x in project.output for x in ("Would free", "checkpoints", "results of steps", "models with no version"))
    assert files("*") == everything

    # The last run took its models from the cache, which counts as using them.
    latest = "SELECT id FROM pipeline_run ORDER BY created DESC LIMIT 1"
    project.zenml(f"UPDATE step_run SET created = '2020-01-01 00:00:00.000000' WHERE pipeline_run_id != ({latest})")
    assert project.call([SLIMGATE, "gc"]) == 0
    # What the two steps made before they had to run again.
    assert sorted(path.parents[3].name for path in everything - files("*")) == ["export_onnx", "load_teacher"]
    assert not any(path.read_bytes().endswith(b"flip") for path in files("*"))

    assert project.call([SLIMGATE, "gc", "--keep-days", "0"]) == 0
    assert files("*") == registered
    (weights,) = registered
    assert sum(x.numel() for x in core.load(weights.parent).parameters()) == project.report["student"]["parameters"]
