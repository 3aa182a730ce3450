"""A language model and an embedder through the command line, on the real ZenML, MLflow and ONNX Runtime."""

import json
import os

import mlflow
import numpy as np
import pytest
import torch

from slimgate import core
from tests.pipeline.project import LAUNCHER, SLIMGATE, WIDE_MARGIN
from tests.support import BRIEF
from tests.texts import LENGTH, save_embedder, save_text_model, write_pairs, write_prose

pytestmark = pytest.mark.slow


def test_a_llama_is_compressed_registered_and_served_with_its_cache(tmp_path):
    save_text_model(tmp_path / "model", "llama", initializer_range=0.02, hidden_size=96, intermediate_size=1024)
    write_prose(tmp_path / "prose.txt")
    settings = BRIEF | {"workload.image_size": None, "workload.sequence_length": LENGTH, "workload.batch_size": 8}
    flags = ["--model", "model", "--data", "prose.txt", "--speedup", "1.2", "--precision", "fp32", "--set"]
    command = [SLIMGATE, "run", *flags, *(f"{x}={json.dumps(y)}" for x, y in (settings | WIDE_MARGIN).items())]
    process = LAUNCHER.start(("run",), command, tmp_path, dict(os.environ))
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert all(row in output for row in ("perplexity", "prefill", "decoding", f"{LENGTH} tokens"))

    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["student"]["parameters"] < report["teacher"]["parameters"]
    uri = f"sqlite:///{tmp_path}/.slimgate/mlflow.db"
    client = mlflow.MlflowClient(uri, uri)
    assert client.get_run(report["mlflow_run_id"]).data.metrics["student.perplexity"] == report["student"]["perplexity"]
    version = client.get_model_version(*report["registered_model"].split("/")[1:])
    served = mlflow.pyfunc.load_model(
        client.get_logged_model(version.source.removeprefix("models:/")).artifact_location
    )
    ids = np.array([[0, 11, 7]])
    cache = {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), x.type) for x in served.metadata.signature.inputs.inputs[2:]
    }
    logits = served.predict({"input_ids": ids, "attention_mask": np.ones_like(ids), **cache})["logits"]
    np.testing.assert_allclose(logits, core.load(tmp_path / "out")(torch.from_numpy(ids)).detach(), atol=1e-3)


def test_an_embedder_is_compressed_tracked_and_served(tmp_path):
    save_embedder(tmp_path / "model", initializer_range=0.02, hidden_size=96, intermediate_size=1024)
    write_pairs(tmp_path / "pairs.csv")
    settings = {key: x for key, x in BRIEF.items() if not key.startswith(("model", "workload", "train_teacher"))}
    settings |= WIDE_MARGIN | {"workload.batch_size": 8, "promotion.max_drop": 100}
    flags = ["--model", "model", "--data", "pairs.csv", "--speedup", "1.2", "--precision", "fp32", "--set"]
    command = [SLIMGATE, "run", *flags, *(f"{x}={json.dumps(y)}" for x, y in settings.items())]
    process = LAUNCHER.start(("run",), command, tmp_path, dict(os.environ))
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "Spearman on the teacher's index" in output

    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["promotion"]["decision"] == "promoted"
    uri = f"sqlite:///{tmp_path}/.slimgate/mlflow.db"
    client = mlflow.MlflowClient(uri, uri)
    tracked = client.get_run(report["mlflow_run_id"]).data
    assert (tracked.params["metric"], tracked.metrics["student.score"]) == ("Spearman", report["student"]["score"])
    version = client.get_model_version(*report["registered_model"].split("/")[1:])
    served = mlflow.pyfunc.load_model(
        client.get_logged_model(version.source.removeprefix("models:/")).artifact_location
    )
    ids = np.array([[0, 11, 7, 2]])
    vectors = served.predict({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
    expected = core.load(tmp_path / "out")(torch.from_numpy(ids)).detach()
    np.testing.assert_allclose(vectors["embeddings"], expected, atol=1e-4)
