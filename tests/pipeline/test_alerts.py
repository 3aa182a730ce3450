"""What a ZenML alerter is told, by real runs."""

import pytest

from tests.pipeline.project import Project, patched

pytestmark = pytest.mark.slow

ALERTER = """
from pathlib import Path
from zenml.alerter.base_alerter import BaseAlerter, BaseAlerterFlavor

class Notebook(BaseAlerter):
    def post(self, message, params=None):
        with Path("alerts/told").open("a") as file:
            print(message, file=file)
        return True

class NotebookFlavor(BaseAlerterFlavor):
    name, implementation_class = "notebook", Notebook
"""
WITH_IT = """
from slimgate.pipelines.workspace import Workspace

def open_zenml(workspace, usual=Workspace.open_zenml):
    usual(workspace)
    import os
    sys.path.append(os.getcwd())
    from zenml.client import Client
    from zenml.enums import StackComponentType as Kind
    if not (client := Client()).list_stacks(name="telling").items:
        client.create_flavor("notebook.NotebookFlavor", Kind.ALERTER)
        client.create_stack_component("notes", "notebook", Kind.ALERTER, {})
        usual_parts = dict.fromkeys((Kind.ORCHESTRATOR, Kind.ARTIFACT_STORE), "default")
        client.create_stack("telling", usual_parts | {Kind.ALERTER: "notes"})
    os.environ["ZENML_ACTIVE_STACK_ID"] = str(client.get_stack("telling").id)

Workspace.open_zenml = open_zenml
"""
BUSY = """
from slimgate.core import Withheld
from slimgate.core.measure import timer

def compare(*_):
    raise Withheld("The timing is withheld.")

timer.compare = compare
"""


def test_a_new_champion_a_miss_a_withheld_timing_and_a_failure_are_told_once_and_nothing_else(tmp_path):
    project = Project(tmp_path, "vit")
    (tmp_path / "notebook.py").write_text(ALERTER)
    (tmp_path / "alerts").mkdir()

    def told(code="", **settings):
        (tmp_path / "alerts/told").write_text("")
        status = project.call(project.command(patched(WITH_IT + code), **settings))
        return status, (tmp_path / "alerts/told").read_text()

    status, message = told()
    assert (status, message.startswith("slimgate: models:/colours/1 is the new champion: ")) == (0, True), (
        project.output
    )
    assert told() == (0, "")
    status, message = told(**{"target.max_drop": 0, "finetune.steps": 0, "data.holdout": 0.02})
    assert (status, "missed its target" in message) == (3, True), project.output
    status, message = told(BUSY, **{"benchmark.pairs": 7})
    assert (status, message.endswith("has no verdict yet. The timing is withheld.\n")) == (75, True), project.output
    assert message.count("slimgate: ") == 1
    status, message = told(**{"data.path": "absent"})
    assert (status, message.count("slimgate: "), " failed. The data " in message) == (2, 1, True), project.output
