"""The lock's name, in a registry that is ordinary but for Unity Catalog's rule for names."""

import pytest
from mlflow import MlflowClient
from mlflow.utils._unity_catalog_utils import split_uc_model_name

from slimgate.pipelines.workspace import Workspace
from slimgate.steps.tracking import lock
from slimgate.steps.tracking.aliases import registered_names

NAME = "main.vision.photos"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.at(tmp_path_factory.mktemp("names"))


def while_locked(workspace):
    workspace.activate()
    workspace.open_experiment("slimgate")
    with lock.registry_lock(NAME):
        assert registered_names() == []
        (held,) = MlflowClient().search_registered_models()
    return held.name


@pytest.mark.parametrize("uri", ["databricks-uc", "databricks-uc://team", "uc:http://127.0.0.1:1"])
def test_the_lock_lies_in_the_schema_of_its_model(workspace, cli, monkeypatch, uri):
    monkeypatch.setattr(lock, "get_registry_uri", lambda: uri)
    assert split_uc_model_name(while_locked(workspace)) == ("main", "vision", "photos_slimgate_lock")


def test_elsewhere_even_a_name_with_three_levels_has_the_lock_of_the_first_release(workspace, cli):
    assert while_locked(workspace) == "main.vision.photos.slimgate-lock"
