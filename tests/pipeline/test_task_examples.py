"""docs/tasks.md, with a small model of each task in place of the one that would be downloaded."""

import json
import re
import shlex
from pathlib import Path

import mlflow
import pytest

from slimgate.pipelines.cli import options
from slimgate.pipelines.cli.main import build_parser
from slimgate.steps.tracking.versions import model_name
from tests.pipeline.test_serving import clean, crown, workspace  # noqa: F401  Fixtures.
from tests.raw import TASKS, photos, shipped_for
from tests.sequences import chirps, encoded

PAGE = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text(encoding="utf-8")
EXAMPLES = {x[0]: x[1:] for x in re.findall(r"^## (\S+).*?^slimgate (.*?)\nslimgate (.*?)\n", PAGE, re.DOTALL | re.M)}
pytestmark = pytest.mark.slow


def test_every_task_has_one():
    assert set(TASKS) - set(EXAMPLES) == {"image-multi-label", "image-regression"}


@pytest.mark.parametrize("task", EXAMPLES)
def test_predict_finds_what_the_run_registers_and_answers_as_its_pyfunc(
    task,
    clean,  # noqa: F811
    workspace,  # noqa: F811
    cli,
    tmp_path,
    monkeypatch,
):
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").write_bytes(photo := next(photos()))
    Path("clip.mp3").write_bytes(clip := encoded(chirps(1), "mp3"))
    run, predict = map(shlex.split, EXAMPLES[task])
    name = model_name(options.read_recipe(build_parser().parse_args(run)))
    crown(name, shipped_for(task, tmp_path / "model"))
    status, output = cli(*predict, "--json", "--workspace", workspace.root)
    assert status == 0, output
    assert Path("drawn/photo.drawn.png").exists() == ("--draw" in predict)

    given = build_parser().parse_args(predict)
    fields = {key: int(x) if x.isdigit() else x for key, x in (field.split("=") for field in given.fields)}
    first = {"reranking": "passage", "question-answering": "question", "text-generation": "prompt"}.get(task, "text")
    files = {"photo.jpg": {"image": photo}, "clip.mp3": {"audio": clip}}
    requests = [files.get(text, fields | {first: text}) for text in given.inputs]
    assert json.loads(output) == mlflow.pyfunc.load_model(given.bundle).predict(requests)
