"""The workspace of each release.

In that of c0ee856, version 1 of `colours` is a poor champion, and a person rolled back the good version 2.
In that of afbd41d, each model but `photos` has a champion, and version 2 of `prices` is in int8.
"""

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

from tests.pipeline.project import LAUNCHER
from tests.pipeline.test_raw_serving import server
from tests.pipeline.test_serving import BLOCKER
from tests.released.archive import RELEASES, bundle_folder
from tests.released.expected import BUNDLES, as_much_as, inputs_for, recorded, roughly, tensors_of

WITHHELD_OR_MISSED = (75, 3)
# In the order of their runs.
VERSIONS = {
    "c0ee856": [*(f"colours/{number}" for number in range(1, 6)), "reviews/1", "prose/1"],
    "afbd41d": ["photos/1", "prices/1", "prices/2", "vectors/1", "prompts/1", "tags/1", "answers/1", "stories/1"],
}
each_release = pytest.mark.parametrize("release", RELEASES)
of_c0ee856 = pytest.mark.parametrize("release", ["c0ee856"])
of_afbd41d = pytest.mark.parametrize("release", ["afbd41d"])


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
    command = [sys.executable, "-c", "from tests.released.with_zenml import run_job; run_job()", *arguments]
    process = LAUNCHER.start("with_zenml", command, Path.cwd(), environment)
    output, _ = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, output)


def last_line(process):
    assert process.returncode == 0, process.stdout
    return json.loads(process.stdout.splitlines()[-1])


def zenml_run(registry, name, number):
    return registry.get_model_version(name, str(number)).tags["slimgate.zenml_run"]


@each_release
def test_its_runs_and_versions_are_listed(release, project, slimgate):
    runs = slimgate("runs", "--json")[::-1]
    expected = [("FINISHED", f"models:/{version}") for version in VERSIONS[release]]
    assert [(run["status"], run["version"]) for run in runs] == expected
    name, metric = {"c0ee856": ("colours", "accuracy"), "afbd41d": ("prices", "score")}[release]
    report = json.loads((bundle_folder(release, name) / "report.json").read_bytes())
    assert runs[1]["metrics"][f"student.{metric}"] == report["student"][metric]


@of_c0ee856
def test_its_history_is_listed(project, slimgate):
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


@of_c0ee856
def test_its_pending_version_is_approved_and_rolled_back(slimgate, registry):
    for command, champion in (("promote", 4), ("rollback", 1)):
        slimgate(command, "colours")
        assert int(registry.get_model_version_by_alias("colours", "champion").version) == champion


@pytest.mark.parametrize(
    ("release", "names"), [("c0ee856", ["reviews", "prose"]), ("afbd41d", ["vectors", "prices"])], ids=RELEASES
)
def test_its_champions_score_and_answer_as_their_bundles_did(release, names, project, slimgate):
    for name in names:
        stored, champion = recorded(release, name), f"models:/{name}@champion"
        scores = slimgate("evaluate", champion, *BUNDLES[release][name], "--json")
        assert as_much_as(stored["scores"], scores) == roughly(stored["scores"], 3e-3)
        for request in stored.get("served", []):
            answers = slimgate("predict", champion, *request["arguments"], "--json")
            assert as_much_as(request["answers"], answers) == roughly(request["answers"], 1e-4)


def server_without_pytorch(name, project):
    (project / "sitecustomize.py").write_text(BLOCKER)
    environment = os.environ | {
        "PYTHONPATH": str(project),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "MLFLOW_TRACKING_URI": f"sqlite:///{project}/.slimgate/mlflow.db",
    }
    return server(name, {"cwd": project, "env": environment})


@pytest.mark.slow
@of_afbd41d
def test_a_version_serves_raw_texts_with_its_own_copy_of_the_code(release, project):
    (request,) = recorded(release, "vectors")["served"]
    with server_without_pytorch("vectors", project) as post:
        assert post({"inputs": {"text": request["arguments"]}}) == roughly(request["answers"], 1e-4)


@pytest.mark.slow
@of_c0ee856
def test_a_version_serves_without_pytorch_and_predict_gives_it_texts(release, slimgate, project):
    stored, folder = recorded(release, "reviews"), bundle_folder(release, "reviews")
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    with server_without_pytorch("reviews", project) as post:
        answer = post({"inputs": {name: array.tolist() for name, array in inputs_for(session).items()}})
    np.testing.assert_allclose(answer["logits"], stored["logits"], atol=1e-4)

    ids = np.array([Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a witty film").ids])
    tokens = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (logits,) = session.run(None, {x.name: tokens[x.name] for x in session.get_inputs()})
    (answer,) = slimgate("predict", "models:/reviews/1", "a witty film", "--json")
    assert max(answer["probabilities"].values()) == pytest.approx(softmax(logits).max(), abs=1e-4)


@pytest.mark.slow
@each_release
def test_zenml_opens_every_artifact_and_knows_its_teachers_and_data_again(release, registry):
    # The samples of `prices` are computed when they are read, and their last bits differ from one CPU to another.
    runs = [f"{name}.yaml={zenml_run(registry, name, 1)}" for name in BUNDLES[release] if name != "prices"]
    kinds, then, now = last_line(with_zenml("reopen", *runs))
    own_kinds = {
        "c0ee856": {"Digest", "History", "Profile", "Target", "Throughput"},
        "afbd41d": {"Journal", "LatencyProfile"},
    }
    assert {kind.rpartition(".")[2] for kind in kinds} == own_kinds[release] | {
        *("Benchmark", "Bundle", "Code", "Evaluation", "GatedStudent", "Hardware"),
        *("PrecisionPlan", "Report", "Split", "TeacherSource", "TrainingData", "bool"),
    }
    assert now == then


@pytest.mark.slow
@of_c0ee856
def test_a_stage_of_an_old_run_is_fetched(release, project):
    command = [sys.executable, "-m", "slimgate.pipelines.cli.main", "fetch", "models:/reviews/1", "fine-tune"]
    subprocess.run([*command, "--out", "fetched"], check=True)
    session = onnxruntime.InferenceSession("fetched/model.onnx", providers=["CPUExecutionProvider"])
    stored = recorded(release, "reviews")
    assert tensors_of(session) == stored["tensors"]
    np.testing.assert_allclose(session.run(["logits"], inputs_for(session))[0], stored["logits"], atol=1e-4)


def resume(old_run, recipe):
    """What a run of the recipe prints that is handed the checkpoints of the old run."""
    output = ""
    for _ in range(4):  # A busy machine may withhold the timing.
        run = with_zenml("resume", old_run, "run", recipe)
        output += run.stdout
        if run.returncode not in WITHHELD_OR_MISSED:
            break
    assert run.returncode == 0, output
    return output


@pytest.mark.slow
@of_afbd41d
@pytest.mark.parametrize("name", ["vectors", "prices"])
def test_a_new_run_resumes_an_old_checkpoint_and_meets_the_old_champion(name, project, registry):
    output = resume(zenml_run(registry, name, 1), f"{name}.yaml")
    assert re.findall(r"Resuming .* at step (\d+)", output) == ["5"]
    promotion = json.loads((project / "out" / "report.json").read_bytes())["promotion"]
    assert "version 1" in promotion["reason"]


@pytest.mark.slow
@of_c0ee856
def test_a_new_run_resumes_old_checkpoints_beats_the_old_champion_and_respects_the_rollback(project, registry):
    # Version 2's recipe. The checkpoint of version 3 makes it another model, as training on another machine would.
    output = resume(zenml_run(registry, "colours", 3), "colours.yaml")
    assert re.findall(r"Resuming .* at step (\d+)", output) == ["70", "5"]

    report = json.loads((project / "out" / "report.json").read_bytes())
    promotion = report["promotion"]
    assert (promotion["decision"], promotion["champion"]) == ("pending", 1)
    assert "it beats version 1" in promotion["reason"]
    assert "a person took out version 2" in promotion["reason"]
    champion = registry.get_run(registry.get_model_version("colours", "1").run_id).data.metrics["student.accuracy"]
    assert promotion["contest"]["gain"] == pytest.approx(100 * (report["student"]["accuracy"] - champion))
