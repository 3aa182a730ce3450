import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from slimgate.core import InputError
from slimgate.pipelines import load_recipe
from slimgate.pipelines.variants import list_variants
from slimgate.pipelines.workspace import Workspace
from tests.pipeline.project import SLIMGATE


def test_help_imports_no_heavy_library():
    script = (
        "import sys\nfrom slimgate.pipelines.cli.main import main\n"
        "try: main(['run', '--help'])\n"
        "except SystemExit: print({'torch', 'zenml', 'mlflow', 'pydantic'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--speedup" in output
    assert output.endswith("set()\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "quickstart", "--set", "serach.steps=1"], "unknown key serach (did you mean search?)"),
        (["run", "quickstart", "--set", "seed"], "KEY=VALUE"),
        (["run", "quickstart", "--speedup", "fast"], "target.speedup"),
        (["run", "quikstart"], "built-in recipe (llama-gpu, quickstart, "),
        (["ui"], "holds no runs"),
        (["gc"], "is no workspace"),
        (["sweep", "quickstart"], "several values"),
        (["sweep", "quickstart", "--speedup", "2,0.5"], "target.speedup"),
        (["sweep", "quickstart", "--speedup", "2", "2"], "none twice"),
        (["sweep", "quickstart", "--over", "sead=1,2"], "did you mean seed?"),
        (["sweep", "quickstart", "--over", "promotion.mode=auto,manual"], "a sweep promotes nothing"),
        (["models"], "holds no runs"),
        (["benchmark", "nowhere"], "is not a folder"),
        (["run", "quickstart", "--on", "nowhere"], "no profile nowhere"),
        (["schedule", "create", "Nightly", "--cron", "0 2 * * *", "--on", "any"], "cannot name a schedule"),
        (["schedule", "create", "nightly", "--cron", "@daily", "--on", "any"], "--cron takes minute"),
    ],
)
def test_bad_input_is_one_line_and_exit_2_before_any_work(arguments, message, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    status, output = cli(*arguments)
    (line,) = output.splitlines()
    assert status == 2
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("scheme", "message"), [("http", "(Connection refused)"), ("htp", "MLflow says")])
def test_an_unusable_tracking_uri_is_named_without_its_password(scheme, message, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        os.environ.update(MLFLOW_TRACKING_URI=f"{scheme}://me:secret@{address}", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
        status, output = cli("models")
    assert (status, message in output, address in output, "secret" in output) == (1, True, True, False)


def test_a_moved_workspace_says_where_it_came_from(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    Workspace.at(tmp_path / "old").activate()
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(InputError, match=r"was made at .*old"):
        Workspace.at(tmp_path / "new").activate()


def test_a_sweep_takes_every_combination_and_names_runs_by_what_varies():
    axes = {"target.speedup": [1.5, 2], "precision": ["int8"], "finetune.steps": [0, 9]}
    variants = list_variants("quickstart", {"seed": 3}, axes)
    assert [(x.recipe.target.speedup, x.recipe.finetune.steps) for x in variants] == [
        (1.5, 0),
        (1.5, 9),
        (2, 0),
        (2, 9),
    ]
    assert {(x.recipe.precision, x.recipe.seed, x.recipe.promotion.mode) for x in variants} == {("int8", 3, "off")}
    assert (variants[1].folder, variants[1].remark) == ("2-speedup-1.5-finetune.steps-9", "finetune.steps=9")


def test_a_sweep_over_secrets_names_none():
    variants = list_variants("quickstart", {}, {"data.args.credentials.user": ["hunter2-one", "hunter2-two"]})
    assert not [variant for variant in variants if "hunter2" in f"{variant} {variant.folder} {variant.recipe}"]


def test_a_path_from_the_environment_is_not_taken_for_one_beside_the_recipe(tmp_path, monkeypatch):
    (tmp_path / "recipe.yaml").write_text("model: {id: resnet18}\ndata:\n  path: ${SETS}/pets\ntarget: {speedup: 2}")
    monkeypatch.setenv("SETS", "/sets")
    assert load_recipe(tmp_path / "recipe.yaml").data.path == "/sets/pets"


def test_a_reporting_set_lies_beside_its_recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text("reporting_sets: {legal: {path: legal.csv}}")
    recipe = load_recipe(tmp_path / "recipe.yaml", {"model.id": "resnet18", "data.path": "x", "target.speedup": 2})
    assert recipe.reporting_sets["legal"].path == str(tmp_path / "legal.csv")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("reporting_sets.legal.pth=x", "did you mean reporting_sets.legal.path?"),
        ("reporting_sets.legal.max_drop=1", "reporting_sets.legal.path is required"),
        ("reporting_sets.legal.max_drop=-1", "reporting_sets.legal.max_drop: input should be greater"),
        ("reporting_sets.legal=x.csv", "reporting_sets.legal is a section of keys"),
    ],
)
def test_a_mistake_in_a_reporting_set_names_its_key(cli, setting, message):
    status, output = cli("run", "quickstart", "--set", setting)
    assert (status, message in output) == (2, True), output


@pytest.mark.slow
def test_the_doctor_says_how_to_mend_what_fails(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    findings = {x["subject"]: x for x in json.loads(cli("doctor", "--json")[1])}
    assert findings["ONNX Runtime"]["state"] == findings["workspace"]["state"] == "ok"
    result = subprocess.run([SLIMGATE, "doctor", "--workspace", "taken/inner"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "FAILED  workspace" in result.stdout and "Give another --workspace" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
