"""Raw requests to MLflow's own server, in a process that can import neither PyTorch nor slimgate."""

import json
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch

from slimgate.core.config.recipe import Workload
from slimgate.core.feeding.teacher_chats import write_chats
from slimgate.core.runtimes.export import export_baseline
from slimgate.steps.tracking.versions import is_intact
from tests.chat_models import chat_teacher
from tests.pipeline.project import DIRECT, free_port, serving
from tests.pipeline.registry import submit
from tests.pipeline.test_serving import clean, workspace  # noqa: F401  Fixtures.
from tests.raw import TASKS, case_for, photos, shipped_for
from tests.sequences import chirps, encoded

SCORING_SERVER = """
import sys, uvicorn
from mlflow.pyfunc import load_model, scoring_server
uvicorn.run(scoring_server.init(load_model(sys.argv[1])), host="127.0.0.1", port=int(sys.argv[2]))
"""


def by_command_line(uri, port):
    options = f"--model-uri {uri} --env-manager local --host 127.0.0.1 --port {port}"
    return [sys.executable, "-m", "mlflow", "models", "serve", *options.split()]


def directly(uri, port):
    """Starts the same server sooner, as MLflow's command line only starts it in a second process."""
    return [sys.executable, "-c", SCORING_SERVER, uri, str(port)]


@contextmanager
def server(name, options, started=by_command_line):
    def post(request):
        call = urllib.request.Request(
            f"{address}/invocations", json.dumps(request).encode(), {"Content-Type": "application/json"}
        )
        try:
            return json.load(DIRECT.open(call))["predictions"]
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)["message"]

    port = free_port()
    with serving(started(f"models:/{name}/1", port), port, **options) as address:
        yield post


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS[1:])
def test_each_task_gives_the_answers_that_are_scored(task, clean, tmp_path):  # noqa: F811
    submit(task, shipped := shipped_for(task, tmp_path / "model"))
    requests, check = case_for(shipped, tmp_path)
    with server(task, clean, directly) as post:
        check(post({"inputs": requests}))
        status, message = post({"inputs": {"colour": ["red"]}})
    assert (status, "and not colour" in message) == (400, True)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_classifier_takes_photos_beside_every_form_of_tensors(runtime, clean, tmp_path):  # noqa: F811
    submit(runtime, shipped := shipped_for(TASKS[0], tmp_path), workload=Workload(runtime=runtime, image_size=32))
    (requests, check), pixels = case_for(shipped, tmp_path), shipped.example(2).tensors["images"]
    with server(runtime, clean) as post:
        check(post({"inputs": {"image": [f"data:image/jpeg;base64,{x['image']}" for x in requests]}}))
        check(post({"instances": requests}))
        tensors = pixels.tolist()
        for request in ({"inputs": {"images": tensors}}, {"inputs": tensors}, {"instances": tensors}):
            np.testing.assert_allclose(post(request)["logits"], shipped.model(pixels).detach(), atol=1e-3)
        for request, cause in (
            ({"image": "AAAA"}, "it is no image"),
            ({"images": (99 * pixels).tolist()}, "normalised"),
        ):
            status, message = post({"inputs": request})
            assert (status, cause in message) == (400, True)


@pytest.mark.slow
def test_a_gguf_version_is_proven_and_chats_as_its_teacher_does(clean, tmp_path):  # noqa: F811
    pytest.importorskip("llama_cpp")
    shipped = export_baseline(chat_teacher(tmp_path / "model"), "llama.cpp")
    submit("chats", shipped, workload=Workload(runtime="llama.cpp"))
    assert is_intact(mlflow.MlflowClient().get_model_version("chats", "1"))
    (chat,) = write_chats(shipped, ["the film was"], torch.device("cpu"), 16)
    request = {"messages": [{"role": "user", "content": chat.prompt}], "max_new_tokens": len(chat.answer)}
    with server("chats", clean) as post:
        (answer,) = post({"inputs": [request]})
        assert answer["text"] == shipped.spec.preprocessing.bare_tokenizer().decode(chat.answer)
        tokens = {"input_ids": [chat.opening], "attention_mask": [[1] * len(chat.opening)]}
        assert np.argmax(post({"inputs": tokens})["logits"][0][-1]) == chat.answer[0]


def test_bytes_go_through_pyfunc_and_files_through_the_command_line(clean, cli, workspace, tmp_path):  # noqa: F811
    submit("photos", shipped := shipped_for(TASKS[0], tmp_path))
    _, check = case_for(shipped, tmp_path)
    model = mlflow.pyfunc.load_model("models:/photos/1")
    check(model.predict(list(photos())))
    check(model.predict(pd.DataFrame({"image": photos()})))
    check(model.predict(pd.Series(photos())))
    files = sorted(tmp_path.glob("*.image"))
    check(json.loads(cli("predict", "models:/photos/1", *files, "--json", "--workspace", workspace.root)[1]))
    shipped.save(tmp_path / "out")
    assert all(f"{label} " in cli("predict", tmp_path / "out", files[0])[1] for label in shipped.spec.labels)
    status, message = cli("predict", tmp_path / "out", tmp_path / "none.jpg")
    assert (status, "Cannot read" in message) == (2, True)


def test_the_command_line_prints_nothing_but_the_text_of_a_recording(cli, tmp_path):
    shipped_for("speech-recognition", tmp_path / "model").save(tmp_path / "out")
    (clip := tmp_path / "clip.mp3").write_bytes(encoded(chirps(1), "mp3"))
    (answer,) = json.loads(cli("predict", tmp_path / "out", clip, "--json")[1])
    assert cli("predict", tmp_path / "out", clip) == (0, answer["text"] + "\n")
    assert cli("predict", tmp_path / "out", clip, "--with", "timestamps=true")[1].startswith("[0.")


def test_the_command_line_scores_passages_for_one_query(cli, tmp_path):
    (shipped := shipped_for("reranking", tmp_path / "model")).save(tmp_path / "out")
    status, output = cli("predict", tmp_path / "out", "fine", "dull [b]", "--with", "query=a film")
    ids = shipped.spec.preprocessing.open_tokenizer(True).encode("a film", "fine")
    expected = shipped.model(*shipped.spec.preprocessing.pad([ids.ids], [ids.type_ids])).item()
    assert (status, f"{expected:.4g}" in output, "dull [b]" in output) == (0, True, True)
    assert cli("predict", tmp_path / "out", "fine") == (2, "slimgate: error: Sample 1: query is missing.\n")
