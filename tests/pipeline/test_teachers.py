"""A teacher from MLflow's registry."""

import shutil

import mlflow
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from slimgate.core import InputError, compress
from slimgate.core.base.errors import Fault
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import locate_teacher
from slimgate.pipelines import load_recipe
from slimgate.steps.teachers import find_again
from slimgate.steps.tracking.versions import model_name
from tests.core.test_onnx_teachers import IMAGES, PIXELS, export
from tests.support import ARCHITECTURES, COLOURS
from tests.tasks import open_run
from tests.texts import save_embedder, save_text_model, write_pairs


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
        sources.append(locate_teacher(config))
    old, new = sources
    assert (old.origin.id, new.origin.id) == ("models:/teacher/1", "models:/teacher/2")
    assert old.digest != new.digest
    shutil.rmtree(tmp_path / "cache")
    assert find_again(old) == old
    with pytest.raises(InputError, match="It holds 0"):
        locate_teacher(ModelConfig(id=config.id))


def test_a_model_of_the_transformers_flavor_brings_its_tokenizer(register, tmp_path):
    save_text_model(saved := tmp_path / "saved", "distilbert")
    parts = {
        "model": AutoModelForSequenceClassification.from_pretrained(saved),
        "tokenizer": AutoTokenizer.from_pretrained(saved),
    }
    mlflow.transformers.save_model(parts, tmp_path / "logged", task="text-classification", pip_requirements=[])
    register(tmp_path / "logged")
    source, direct = locate_teacher(ModelConfig(id="models:/teacher/1")), locate_teacher(ModelConfig(id=str(saved)))
    assert (source.weights_sha256, source.labels) == (direct.weights_sha256, direct.labels)
    assert source.preprocessing["files"]["tokenizer.json"] == direct.preprocessing["files"]["tokenizer.json"]


def vectors_of(teacher, texts):
    ids = [teacher.spec.preprocessing.open_tokenizer(True).encode(text).ids for text in texts]
    return teacher.model(*teacher.spec.preprocessing.pad(ids)).detach()


def test_an_embedder_comes_from_its_own_flavor_or_from_an_encoder_with_a_named_pooling(register, tmp_path):
    model, texts = save_embedder(tmp_path / "saved"), ["a witty film", "dull"]
    library, pairs = SentenceTransformer(str(tmp_path / "saved")), write_pairs(tmp_path / "pairs.csv")
    mlflow.sentence_transformers.save_model(library, tmp_path / "whole", pip_requirements=[])
    parts = {"model": model, "tokenizer": library.tokenizer}
    mlflow.transformers.save_model(parts, tmp_path / "bare", task="feature-extraction", pip_requirements=[])
    register(tmp_path / "whole")
    register(tmp_path / "bare")

    named = {"model.pooling": "mean", "model.normalize": True}
    for uri, settings in {"models:/teacher/1": {}, "models:/teacher/2": named}.items():
        np.testing.assert_allclose(
            vectors_of(open_run(uri, pairs, **settings)[0], texts), library.encode(texts), atol=1e-5
        )
    first_tokens = model(**library.tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state[:, 0]
    teacher, *_ = open_run("models:/teacher/2", pairs, **{"model.pooling": "cls"})
    np.testing.assert_allclose(vectors_of(teacher, texts), first_tokens.detach(), atol=1e-5)
    with pytest.raises(InputError, match=r"Leave model\.pooling out"):
        open_run("models:/teacher/1", pairs, **named)


@pytest.mark.parametrize("flavor", ["pickle", "pt2", "onnx"])
def test_an_image_model_comes_from_the_pytorch_and_the_onnx_flavor(register, tmp_path, teacher, images, flavor):
    settings, options = IMAGES | {"workload.image_size": 32}, {"pip_requirements": []}
    if flavor == "onnx":
        mlflow.onnx.save_model(
            onnx.load(export(teacher.model, tmp_path / "model.onnx")), tmp_path / "logged", **options
        )
    else:
        options |= {"serialization_format": flavor, "input_example": PIXELS.numpy()}
        mlflow.pytorch.save_model(teacher.model, tmp_path / "logged", **options)
        settings["model.args"] = ARCHITECTURES["basic"][1]
    register(tmp_path / "logged")
    if flavor == "pt2":  # A pickled model of timm names its architecture itself.
        with pytest.raises(InputError, match="its code is never run"):
            compress("models:/teacher@production", images, speedup=2, settings=settings)
        settings["model.architecture"] = "resnet18"
    found, *_ = open_run("models:/teacher@production", images, **settings)
    np.testing.assert_allclose(found.model(PIXELS).detach(), teacher.model(PIXELS).detach(), atol=1e-4)
    assert found.spec.labels == list(COLOURS)


def test_no_code_of_a_pickled_model_runs(register, tmp_path):
    class Net(torch.nn.Linear):  # A class that no module has is pickled with its code.
        def __setstate__(self, state):
            (tmp_path / "ran").touch()

    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    net = Net(3, 2)
    net.attachment = Touches()
    mlflow.pytorch.save_model(net, tmp_path / "logged", serialization_format="pickle", pip_requirements=[])
    register(tmp_path / "logged")
    source = locate_teacher(ModelConfig(id="models:/teacher/1", architecture="resnet18"))
    assert torch.equal(load_file(source.weights)["weight"], net.weight)
    assert not (tmp_path / "ran").exists()


def test_each_version_of_a_teacher_leads_to_the_same_model():
    ids = ("models:/reviews/3", "models:/reviews/4", "models:/reviews@production")
    recipes = [load_recipe(None, {"model.id": x, "data.path": "texts.csv", "target.speedup": 2}) for x in ids]
    assert list(map(model_name, recipes)) == ["reviews-texts.csv"] * 2 + ["reviews-production-texts.csv"]


def test_weights_that_change_under_a_run_stop_it(tmp_path, teacher):
    save_file(teacher.model.state_dict(), tmp_path / "weights.safetensors")
    source = locate_teacher(ModelConfig(id=str(tmp_path / "weights.safetensors"), architecture="resnet18"))
    (tmp_path / "weights.safetensors").write_bytes(b"other weights")
    with pytest.raises(Fault, match="has changed since this run began"):
        find_again(source)
