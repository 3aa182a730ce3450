"""A module, a dataset and a task that a recipe names."""

import json
from pathlib import Path

import pytest

from tests import own_modules
from tests.pipeline.project import SLIMGATE, Project, files_holding, ran
from tests.tasks import PLAIN

pytestmark = pytest.mark.slow

# It knows its secrets only backwards, so that the search for them can cover the whole folder.
GUARDED = """
import pricing

WORD = "2retnuh"[::-1]

def table(token):
    assert token == f"{WORD}-of-the-model"
    return pricing.table()

def rows(api_key, url, other, count):
    print("Logging in with", api_key, "at", url, "and", other)
    assert (api_key, other) == (f"{WORD}-written-out", f"{WORD}-in-the-environment")
    assert url == f"https://me:{WORD}-in-a-url@host"
    return pricing.rows(count)
"""


def test_such_a_recipe_is_cached_until_its_code_changes_and_stores_no_secret(tmp_path):
    project, code = Project(tmp_path, "basic"), Path(own_modules.__file__).read_text()
    (tmp_path / "pricing.py").write_text(code)
    (tmp_path / "guarded.py").write_text(GUARDED)
    project.environment["FROM_OUTSIDE"] = "hunter2-in-the-environment"
    logins = {"api_key": "hunter2-written-out", "url": "https://me:hunter2-in-a-url@host", "other": "${FROM_OUTSIDE}"}
    named = {"model.id": "guarded:table", "model.args": {"token": "hunter2-of-the-model"}}
    named |= {"model.task": "pricing:Pricing", "data.path": "guarded:rows", "data.args": {"count": 200, **logins}}

    def run():
        settings = PLAIN | named | {"target.speedup": 1, "precision": "fp32", "promotion.max_drop": 100}
        status = project.call([SLIMGATE, "run", "--set", *(f"{x}={json.dumps(y)}" for x, y in settings.items())])
        assert status in (0, 3), project.output  # So small a model may be no faster.
        return json.loads((tmp_path / "out/report.json").read_text())

    first = run()
    assert (first["metric"], first["samples"]) == ("fit", 40)
    assert first["teacher"]["score"] > 20
    assert first["student"]["macs"] < first["teacher"]["macs"]
    assert "Logging in with *** at https://me:***@host" in project.output
    assert "hunter2" not in project.output
    assert files_holding("hunter2", tmp_path) == []
    assert ran(run()) == set()
    (tmp_path / "pricing.py").write_text(code.replace("100 * (1", "50 * (1"))
    assert run()["teacher"]["score"] == pytest.approx(first["teacher"]["score"] / 2)
