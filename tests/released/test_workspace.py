"""The release's workspace. Of `colours`, version 1 is a poor champion, and a person rolled back the good version 2."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pytest
from scipy.special import softmax
from tokenizers import Tokenizer

from tests.pipeline.test_raw_serving import server
from tests.pipeline.test_serving import BLOCKER
from tests.released.archive import BUNDLES
from tests.released.expected import inputs_for

WITHHELD_OR_MISSED = 3


@pytest.fixture
def registry(project):
    uri = f"sqlite:///{project}/.slimgate/mlflow.db"
    return mlflow.MlflowClient(uri, uri)


def with_zenml(*arguments):
    home = Path(".slimgate/zenml").resolve()
    paths = [str(Path(__file__).parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {
        "ZENML_ANALYTICS_OPT_IN": "false",
        "ZENML_CONFIG_PATH": str(home),
        "ZENML_REPOSITORY_PATH": str(home / "repository"),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    command = [sys.executable, "-m", "tests.released.with_zenml", *arguments]
    return subprocess.run(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def last_line(process):
    assert process.returncode == 0, process.stdout
    return json.loads(process.stdout.splitlines()[-1])


def zenml_run(registry, name, number):
    return registry.get_model_version(name, str(number)).tags["slimgate.zenml_run"]


def test_its_runs_versions_and_history_are_listed(slimgate):
    runs = slimgate("runs", "--json")[::-1]
    versions = [f"colours/{number}" for number in range(1, 6)] + ["reviews/1", "prose/1"]
    assert [(run["status"], run["version"]) for run in runs] == [("FINISHED", f"models:/{x}") for x in versions]
    report = json.loads((BUNDLES / "colours" / "report.json").read_bytes())
    assert runs[1]["metrics"]["student.accuracy"] == report["student"]["accuracy"]

    model = slimgate("models", "colours", "--json")
    assert model["aliases"] == {"champion": 1, "pending": 4}
    assert [x["decision"] for x in model["versions"]] == ["promoted", "rolled back", None, "pending", None]
    moves = [(move["action"], move["version"]) for move in model["history"]]
    assert moves == [("automatic", 1), ("automatic", 2), ("rollback", 1)]
    assert "teal" in slimgate("models", "colours")
    assert slimgate("compare", "models:/colours/2", "models:/colours/3", "--json")["settings"] == {
        "finetune.learning_rate": ["auto", "1e-05"],
        "promotion.max_drop": ["100.0", "auto"],
        "promotion.mode": ["auto", "off"],
    }


def test_its_pending_version_is_approved_and_rolled_back(slimgate, registry):
    for command, champion in (("promote", 4), ("rollback", 1)):
        slimgate(command, "colours")
        assert int(registry.get_model_version_by_alias("colours", "champion").version) == champion


@pytest.mark.parametrize(("name", "data"), [("reviews", "reviews.csv"), ("prose", "prose.txt")])
def test_its_champions_score_as_their_bundles_did(slimgate, name, data):
    stored = json.loads((BUNDLES / f"{name}.json").read_text())["scores"]
    scores = slimgate("evaluate", f"models:/{name}@champion", "--data", data, "--json")
    assert scores["cross_entropy"] == pytest.approx(stored["cross_entropy"], abs=1e-4)


@pytest.mark.slow
def test_a_version_serves_without_pytorch_and_predict_gives_it_texts(slimgate, project):
    stored = json.loads((BUNDLES / "reviews.json").read_text())
    session = onnxruntime.InferenceSession(BUNDLES / "reviews" / "model.onnx", providers=["CPUExecutionProvider"])
    (project / "sitecustomize.py").write_text(BLOCKER)
    environment = os.environ | {
        "PYTHONPATH": str(project),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "MLFLOW_TRACKING_URI": f"sqlite:///{project}/.slimgate/mlflow.db",
    }
    with server("reviews", {"cwd": project, "env": environment}) as post:
        answer = post({"inputs": {name: array.tolist() for name, array in inputs_for(session).items()}})
    np.testing.assert_allclose(answer["logits"], stored["logits"], atol=1e-4)

    ids = np.array([Tokenizer.from_file(str(BUNDLES / "reviews" / "tokenizer.json")).encode("a witty film").ids])
    tokens = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (logits,) = session.run(None, {x.name: tokens[x.name] for x in session.get_inputs()})
    (answer,) = slimgate("predict", "models:/reviews/1", "a witty film", "--json")
    assert max(answer["probabilities"].values()) == pytest.approx(softmax(logits).max(), abs=1e-4)


def test_zenml_opens_its_steps_and_artifacts_of_every_kind(project):
    assert {kind.rpartition(".")[2] for kind in last_line(with_zenml("open_records"))} == {
        *("Benchmark", "Bundle", "Code", "Digest", "Evaluation", "GatedStudent", "Hardware", "History", "Profile"),
        *("PrecisionPlan", "Report", "Split", "Target", "TeacherSource", "Throughput", "TrainingData", "bool"),
    }


def test_its_teachers_and_data_are_known_again(registry):
    runs = [f"{name}.yaml={zenml_run(registry, name, 1)}" for name in ("colours", "reviews", "prose")]
    then, now = last_line(with_zenml("fingerprint", *runs))
    assert now == then


@pytest.mark.slow
def test_a_stage_of_an_old_run_is_fetched(project):
    command = [sys.executable, "-m", "slimgate.pipelines.cli.main", "fetch", "models:/reviews/1", "fine-tune"]
    subprocess.run([*command, "--out", "fetched"], check=True)
    session = onnxruntime.InferenceSession("fetched/model.onnx", providers=["CPUExecutionProvider"])
    stored = json.loads((BUNDLES / "reviews.json").read_text())
    assert [[x.name, x.type, x.shape] for x in (*session.get_inputs(), *session.get_outputs())] == stored["tensors"]
    np.testing.assert_allclose(session.run(["logits"], inputs_for(session))[0], stored["logits"], atol=1e-4)


@pytest.mark.slow
def test_a_new_run_resumes_old_checkpoints_beats_the_old_champion_and_respects_the_rollback(project, registry):
    # Version 2's recipe. The checkpoint of version 3 makes it another model, as training on another machine would.
    output = ""
    for _ in range(4):  # A busy machine may withhold the timing.
        run = with_zenml("resume", zenml_run(registry, "colours", 3), "run", "colours.yaml")
        output += run.stdout
        if run.returncode != WITHHELD_OR_MISSED:
            break
    assert run.returncode == 0, output
    assert re.findall(r"Resuming .* at step (\d+)", output) == ["70", "5"]

    report = json.loads((project / "out" / "report.json").read_bytes())
    promotion = report["promotion"]
    assert (promotion["decision"], promotion["champion"]) == ("pending", 1)
    assert "it beats version 1" in promotion["reason"]
    assert "a person took out version 2" in promotion["reason"]
    champion = registry.get_run(registry.get_model_version("colours", "1").run_id).data.metrics["student.accuracy"]
    assert promotion["contest"]["gain"] == pytest.approx(100 * (report["student"]["accuracy"] - champion))
