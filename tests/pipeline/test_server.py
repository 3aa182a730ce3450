"""`slimgate serve`, asked by the clients that its users have."""

import base64
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
import requests
import torch
import transformers
import uvicorn
from mlflow import MlflowClient
from prometheus_client.parser import text_string_to_metric_families
from sentence_transformers import SentenceTransformer

from slimgate.core.serving.bodies import as_tensors
from slimgate.core.serving.requests import BadRequest
from slimgate.core.serving.sampling import Sampling
from slimgate.pipelines.server.app import make_app
from slimgate.pipelines.server.deployed import Deployed
from tests.pipeline.project import free_port, serving
from tests.pipeline.registry import submit
from tests.pipeline.test_serving import clean, workspace  # noqa: F401  Fixtures.
from tests.raw import TEXTS, case_for, shipped_for
from tests.shipped import colour_reader

CHAT = [{"role": "user", "content": "the film"}]
NOTING_THE_LIMIT = """
import asyncio, pathlib
def wait_for(work, timeout, usual=asyncio.wait_for):
    pathlib.Path("limit").write_text(str(timeout))
    return usual(work, timeout)
asyncio.wait_for = wait_for
"""


@contextmanager
def running(deployed):
    server = uvicorn.Server(uvicorn.Config(make_app(deployed), "127.0.0.1", port := free_port(), log_level="critical"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def served(task, folder):
    shipped_for(task, folder / "model").save(folder / "out")
    with running(Deployed(str(folder / "out"))) as address:
        yield address, openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0)


def metrics_of(address):
    families = text_string_to_metric_families(requests.get(f"{address}/metrics").text)
    return {(x.name, *sorted(x.labels.values())): x.value for family in families for x in family.samples}


def test_the_openai_client_gets_the_vectors_of_sentence_transformers(tmp_path):
    with served("text-embedding", tmp_path) as (address, client):
        library = SentenceTransformer(str(tmp_path / "model"))
        answer = client.embeddings.create(model="any", input=TEXTS)  # The client asks for base64.
        np.testing.assert_allclose([x.embedding for x in answer.data], library.encode(TEXTS), atol=1e-4)
        assert [getattr(x, "truncated", False) for x in answer.data] == [False, True, False]
        assert (answer.model, answer.usage.prompt_tokens) == ("out", 5 + 32 + 3)
        query = client.embeddings.create(model="", input="fine", encoding_format="float", extra_body={"role": "query"})
        np.testing.assert_allclose(query.data[0].embedding, library.encode_query("fine"), atol=1e-4)
        assert [model.id for model in client.models.list()] == ["out"]

        for asked, cause in [
            ({"input": [[4, 5]]}, "Tokens are not"),
            ({"input": "a", "dimensions": 8}, "48 dimensions"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                client.embeddings.create(model="", **asked)
        with pytest.raises(openai.BadRequestError, match="does text-embedding, and writes no text"):
            client.chat.completions.create(model="", messages=CHAT)
        found = metrics_of(address)
    assert found["slimgate_request_seconds_count", "/v1/embeddings", "200", "out"] == 2
    assert found["slimgate_model_seconds_count", "out", "whole"] == 3 + 1 + 1


def test_a_chat_is_what_transformers_generates_whole_and_streamed(tmp_path):
    with served("text-generation", tmp_path) as (address, client):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
        prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        made = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").generate(prompt, max_new_tokens=9)
        expected = tokenizer.decode(made[0, prompt.shape[1] :], skip_special_tokens=True)

        def ask(**options):
            return client.chat.completions.create(model="", messages=CHAT, max_tokens=9, **options)

        whole = ask()
        assert (whole.choices[0].message.content.strip(), whole.usage.prompt_tokens) == (expected, prompt.shape[1])
        *chunks, last = ask(stream=True, stream_options={"include_usage": True})
        assert "".join(x.choices[0].delta.content for x in chunks) == whole.choices[0].message.content
        assert sum(bool(x.choices[0].delta.content) for x in chunks) == len(expected.split())
        assert (chunks[-1].choices[0].finish_reason, last.usage) == (whole.choices[0].finish_reason, whole.usage)

        stop = " ".join(expected.split()[2:4])  # It spans two tokens, of which the first must not be sent.
        *_, end = chunks = list(ask(stream=True, stop=stop))
        assert "".join(x.choices[0].delta.content for x in chunks).strip() == expected[: expected.index(stop)].strip()
        assert end.choices[0].finish_reason == "stop"
        drawn = [ask(temperature=2, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
        assert drawn[0] == drawn[1] != drawn[2]
        assert (
            client.completions.create(model="", prompt="the film it", max_tokens=9).choices[0].text.strip() == expected
        )
        for options in ({"tools": []}, {"n": 2}, {"frequency_penalty": 0.5}):
            with pytest.raises(openai.BadRequestError, match=next(iter(options))):
                ask(**options)
        assert metrics_of(address)["slimgate_model_seconds_count", "out", "prefill"] == 7


def test_the_openai_client_gets_whispers_text_and_its_subtitles(tmp_path):
    with served("speech-recognition", tmp_path) as (address, client):
        asked, check = case_for(shipped_for("speech-recognition", tmp_path / "again"), tmp_path)
        files = [("clip.flac", base64.b64decode(x["audio"])) for x in asked]

        def ask(file=files[1], **options):
            return client.audio.transcriptions.create(model="", file=file, **options)

        check([ask(file).model_dump() for file in files])
        check([{"text": ask(file, response_format="text", temperature=0).strip()} for file in files])
        verbose = ask(response_format="verbose_json", language="de")
        first = verbose.segments[0]
        assert (verbose.language, verbose.duration) == ("de", 2)
        cue = f"1\n00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}\n{first.text.strip()}\n"
        assert ask(response_format="vtt", language="de").startswith(f"WEBVTT\n\n{cue}")
        assert ask(response_format="srt", language="de").startswith(cue.replace(".", ","))

        for options, cause in [
            ({"file": ("notes.mp3", b"no sound")}, "audio cannot be read"),
            ({"prompt": "a glossary"}, "takes prompt only as"),
            ({"timestamp_granularities": ["word"]}, "only as 'segment'"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(**options)
        assert metrics_of(address)["slimgate_model_seconds_count", "out", "request"] == 7


def test_nucleus_sampling_draws_as_transformers_does():
    logits, rng = torch.tensor([[2.0, 0.1, 1.5, -1, 1]]), np.random.default_rng(0)
    expected = transformers.TopPLogitsWarper(0.8)(None, logits / 0.7).softmax(1)[0]
    drawn = [Sampling(temperature=0.7, top_p=0.8).choose(logits[0].numpy(), rng) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(drawn, minlength=5) / 4000, expected, atol=0.02)


def test_tensors_take_their_files_types_and_lose_no_value_to_them():
    types = {"pixels": np.dtype(np.uint8), "mask": np.dtype(bool)}
    tensors = as_tensors([{"pixels": [255, 0], "mask": [1, 0]}], types)
    assert [(x.dtype, x.tolist()) for x in tensors.values()] == [(np.uint8, [[255, 0]]), (bool, [[True, False]])]
    for pixels in ([256], [0.5], [None], ["7"], [[1], [1, 2]]):
        with pytest.raises(BadRequest, match="pixels must"):
            as_tensors({"pixels": pixels, "mask": [1]}, types)


def ask_in_every_form(address, model_folder):
    """Texts that a reader of tables would take for numbers or gaps stay texts."""
    texts = ["a witty film", "007", "null", "fine, but dull", ""]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder)
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    expected, url = model(**encoded).logits.detach(), f"{address}/invocations"
    answers = [
        requests.post(url, json={"inputs": texts}),
        requests.post(url, json={"instances": [{"text": text} for text in texts]}),
        requests.post(url, json={"dataframe_split": {"columns": ["text"], "data": [[text] for text in texts]}}),
        requests.post(
            url,
            '\ufefftext\r\na witty film\r\n007\r\nnull\r\n"fine, but dull"\r\n""\r\n'.encode(),
            headers={"Content-Type": "text/csv"},
        ),
    ]
    for answer in answers:
        found = [x["probabilities"]["GOOD"] for x in answer.json()["predictions"]]
        np.testing.assert_allclose(found, expected.softmax(1)[:, 1], atol=1e-4)
    tensors = requests.post(url, json={"inputs": {name: x.tolist() for name, x in encoded.items()}})
    np.testing.assert_allclose(tensors.json()["predictions"]["logits"], expected, atol=1e-4)
    long = requests.post(url, json={"inputs": ["fine " * 62, "fine " * 63]}).json()["predictions"]
    assert [x.get("truncated") for x in long] == [None, True]
    return answers[0].json()["version"]


def test_texts_arrive_in_every_form_and_bad_ones_get_their_cause(tmp_path):
    with served("text-classification", tmp_path) as (address, _):
        assert ask_in_every_form(address, tmp_path / "model") == "out"
        for content, kind, status, cause in [
            ("{", "application/json", 400, "no JSON"),
            ('{"text": "a"}', "application/json", 400, "an object with one of inputs"),
            ('{"inputs": {"\\ud800": 1}}', "application/json", 400, "This model takes text"),
            (
                '{"inputs": {"input_ids": [[1]]}}',
                "application/json",
                400,
                "takes the tensors input_ids, attention_mask",
            ),
            ("text\na, b", "text/csv", 400, "Quote its commas"),
            ("a film", "text/plain", 415, "must be application/json or text/csv"),
        ]:
            answer = requests.post(f"{address}/invocations", content, headers={"Content-Type": kind})
            assert (answer.status_code, cause in answer.json()["message"]) == (status, True)


@pytest.mark.slow
def test_mlflows_server_takes_the_same_forms_and_outlasts_its_minute(clean, tmp_path):  # noqa: F811
    submit("forms", shipped_for("text-classification", tmp_path / "model"))
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write(NOTING_THE_LIMIT)
    port = free_port()
    command = f"mlflow models serve --model-uri models:/forms/1 --env-manager local --host 127.0.0.1 --port {port}"
    with serving([sys.executable, "-m", *command.split()], port, **clean) as address:
        assert ask_in_every_form(address, tmp_path / "model") == MlflowClient().get_model_version("forms", "1").source
    assert (tmp_path / "limit").read_text() == "3600"


def test_a_server_follows_its_alias_and_loses_no_request(clean, tmp_path):  # noqa: F811
    def crown(number):
        MlflowClient().set_registered_model_alias("followed", "champion", str(number))

    models = {
        f"models:/followed/{submit('followed', x)}": x for x in (colour_reader(3), colour_reader(1), colour_reader(2))
    }
    damaged = MlflowClient().get_model_version_download_uri("followed", "3").removeprefix("file://")
    (tmp_path / damaged / "model.onnx").write_text("?")
    crown(1)
    red, deployed = (
        torch.tensor([2.0, -1, -1])[None, :, None, None].expand(1, 3, 32, 32),
        Deployed("models:/followed@champion"),
    )
    ended, seen = threading.Event(), []

    def keep_asking(address):
        while not ended.is_set():
            answer = requests.post(f"{address}/invocations", json={"inputs": red.tolist()})
            version = answer.headers["X-Slimgate-Version"]
            np.testing.assert_allclose(
                answer.json()["predictions"]["logits"], models[version].model(red).detach(), atol=1e-3
            )
            seen.append(version)

    with running(deployed) as address, ThreadPoolExecutor(2) as pool:
        clients, answering = [pool.submit(keep_asking, address) for _ in range(2)], []
        for number in (1, 2, 3, 1):
            crown(number)
            deployed.change_if_moved()
            answered = len(seen)
            while len(seen) < answered + 6 and not any(client.done() for client in clients):
                time.sleep(0.01)
            answering.append(requests.get(f"{address}/health").json()["version"][-1])
        ended.set()
        for client in clients:
            client.result()
        found = metrics_of(address)
    assert (answering, set(seen)) == (["1", "2", "2", "1"], {"models:/followed/1", "models:/followed/2"})
    assert found["slimgate_failed_changes_total",] == 1
    assert found["slimgate_promised_seconds", "50", "models:/followed/1"] == 0.002


@pytest.mark.slow
def test_the_command_needs_no_pytorch_and_changes_over_by_itself(clean, workspace, tmp_path):  # noqa: F811
    shipped = shipped_for("image-classification", tmp_path)
    submit("command", shipped)
    submit("command", colour_reader(3))
    MlflowClient().set_registered_model_alias("command", "champion", "1")
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(dict.fromkeys(['torch', 'zenml']))\n")
    (asked, check), port = case_for(shipped, tmp_path), free_port()
    command = [
        "slimgate",
        "serve",
        "models:/command@champion",
        f"--port={port}",
        "--poll=1",
        f"--workspace={workspace.root}",
    ]
    with serving(command, port, **clean) as address:
        check(requests.post(f"{address}/invocations", json={"inputs": asked}).json()["predictions"])
        MlflowClient().set_registered_model_alias("command", "champion", "2")
        for _ in range(300):
            if (version := json.loads(requests.get(f"{address}/health").text)["version"]).endswith("2"):
                break
            time.sleep(0.1)
    assert version == "models:/command/2"
