"""A teacher from MLflow's registry."""

import shutil

import mlflow
import pytest
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from slimgate.core import InputError
from slimgate.core.base.errors import Fault
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import locate_teacher
from slimgate.steps.teachers import find_again, locate
from tests.texts import save_text_model


@pytest.fixture
def register(tmp_path, monkeypatch):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(name, f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    client = mlflow.MlflowClient()
    client.create_registered_model("teacher")

    def add(folder):
        version = client.create_model_version("teacher", folder.as_uri()).version
        client.set_registered_model_alias("teacher", "production", version)

    return add


def test_a_run_keeps_its_version_when_the_alias_moves_and_the_next_takes_the_new(register, tmp_path, teacher):
    config, state = ModelConfig(id="models:/teacher@production", architecture="resnet18"), teacher.model.state_dict()
    sources = []
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        state["fc.bias"] += 1
        save_file(state, tmp_path / name / "weights.safetensors")
        register(tmp_path / name)
        sources.append(locate(config))
    old, new = sources
    assert (old.origin.id, new.origin.id) == ("models:/teacher/1", "models:/teacher/2")
    assert old.digest != new.digest
    shutil.rmtree(tmp_path / "cache")
    assert find_again(old) == old
    with pytest.raises(InputError, match="It holds 0"):
        locate(ModelConfig(id=config.id))


def test_a_model_of_the_transformers_flavor_brings_its_tokenizer(register, tmp_path):
    save_text_model(saved := tmp_path / "saved", "distilbert")
    parts = {
        "model": AutoModelForSequenceClassification.from_pretrained(saved),
        "tokenizer": AutoTokenizer.from_pretrained(saved),
    }
    mlflow.transformers.save_model(parts, tmp_path / "logged", task="text-classification", pip_requirements=[])
    register(tmp_path / "logged")
    source, direct = locate(ModelConfig(id="models:/teacher/1")), locate(ModelConfig(id=str(saved)))
    assert (source.weights_sha256, source.labels) == (direct.weights_sha256, direct.labels)
    assert source.preprocessing["files"]["tokenizer.json"] == direct.preprocessing["files"]["tokenizer.json"]


def test_weights_that_change_under_a_run_stop_it(tmp_path, teacher):
    save_file(teacher.model.state_dict(), tmp_path / "weights.safetensors")
    source = locate_teacher(ModelConfig(id=str(tmp_path / "weights.safetensors"), architecture="resnet18"))
    (tmp_path / "weights.safetensors").write_bytes(b"other weights")
    with pytest.raises(Fault, match="has changed since this run began"):
        find_again(source)
