"""A server that fails is a fault, which a cluster retries. One that refuses is bad input."""

import hashlib
import json
import os
import time
from types import SimpleNamespace

import pytest
import s3fs
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from slimgate.core.base.errors import Fault, InputError
from slimgate.core.base.mirror import fresh_path
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.libraries import hugging_face, torchvision_zoo
from slimgate.core.models.libraries.hub import WEIGHT_FILES, fetch
from slimgate.core.models.libraries.tokenizers import read_tokenizer
from slimgate.core.models.source import locate_teacher
from tests.pipeline.stubs import CUT_SHORT, HANG_UP, S3, STALL, Hub, Stub

REPOSITORY = "team/model"
OUTAGES = [HANG_UP, 429, 500, 503]
VERDICTS = [*((trouble, Fault) for trouble in OUTAGES), (401, InputError), (403, InputError), (404, InputError)]


def always(trouble):
    return lambda method, path: trouble


@pytest.fixture
def hub(monkeypatch, tmp_path):
    config = json.dumps({"architecture": "resnet18"}).encode()
    with Hub({"config.json": config, "pytorch_model.bin": b"weights"}) as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        for module in (_http, file_download):  # They wait between their own tries.
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        yield hub


@pytest.mark.parametrize(("trouble", "kind"), VERDICTS)
def test_the_hub(hub, trouble, kind):
    hub.trouble = always(trouble)
    with pytest.raises(kind, match=r"Cannot download config\.json of team/model: \w"):
        locate_teacher(ModelConfig(id=REPOSITORY))


@pytest.mark.parametrize("trouble", [HANG_UP, CUT_SHORT, STALL, 503])
def test_a_transfer_from_the_hub_that_breaks(hub, trouble, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    hub.trouble = lambda method, path: trouble if method == "GET" else None
    with pytest.raises(Fault, match=r"Cannot download pytorch_model\.bin"):
        fetch(REPOSITORY, *WEIGHT_FILES)


def test_what_the_hub_lacks_is_bad_input_and_so_is_an_empty_cache_offline(hub, monkeypatch):
    for repository, message in {"team/other": "404", "team/a/b": "Repo id", REPOSITORY: "holds no absent"}.items():
        with pytest.raises(InputError, match=message):
            fetch(repository, "absent")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"Cannot download config\.json.*HF_HUB_OFFLINE"):
        fetch(REPOSITORY, "config.json")


@pytest.mark.parametrize("trouble", ["offline", HANG_UP, 503])
@pytest.mark.parametrize("asked", [WEIGHT_FILES, WEIGHT_FILES[1:]], ids=["by slimgate", "by another program"])
def test_a_cached_repository_with_only_bin_weights_needs_no_hub(hub, monkeypatch, trouble, asked):
    fetch(REPOSITORY, "config.json")
    fetch(REPOSITORY, *asked)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    hub.trouble = always(trouble)
    assert locate_teacher(ModelConfig(id=REPOSITORY)).weights_sha256 == hashlib.sha256(b"weights").hexdigest()


def test_an_adapter_beside_a_configuration_is_not_passed_over(hub):
    hub.files |= {"config.json": b'{"model_type": "bert"}', "adapter_config.json": b"{}"}
    with pytest.raises(InputError, match=r"holds no adapter_model\.safetensors"):
        locate_teacher(ModelConfig(id=REPOSITORY))


def test_a_hiccup_does_not_fetch_other_weights(hub):
    hub.files["model.safetensors"] = b"the usual"
    hub.trouble = lambda method, path: 503 if path.endswith("safetensors") else None
    with pytest.raises(Fault, match="answers 503"):
        fetch(REPOSITORY, *WEIGHT_FILES)


@pytest.fixture
def tokenize(hub, monkeypatch):
    library = hugging_face.library()
    monkeypatch.setattr(library.utils.hub, "_hf_api", None)  # It would keep its address.
    hub.files = {
        "config.json": b'{"model_type": "bert"}',
        "tokenizer_config.json": b'{"model_max_length": 7}',
        "vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwitty\nfilm\n",
    }
    return lambda: read_tokenizer(library, REPOSITORY, library.BertConfig())


@pytest.mark.parametrize("trouble", [HANG_UP, 503])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "vocab.txt"])
def test_a_tokenizer_is_not_built_from_the_files_that_an_outage_lets_through(hub, tokenize, trouble, name):
    hub.trouble = lambda method, path: trouble if path.endswith(name) else None
    with pytest.raises(Fault, match=name):
        tokenize()
    hub.trouble = always(None)
    whole = tokenize()
    assert (whole["sequence_length"], whole["vocabulary_size"]) == (7, 7)
    hub.trouble = always(503)
    assert tokenize() == whole


def test_an_outage_in_the_tokenizers_own_requests(hub, tokenize):
    hub.trouble = lambda method, path: HANG_UP if "/tree/" in path else None
    with pytest.raises(Fault, match="Cannot load the tokenizer"):
        tokenize()


def test_a_damaged_tokenizer_is_bad_input(hub, tokenize):
    hub.files["tokenizer.json"] = b"{"
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        tokenize()


@pytest.mark.parametrize(("trouble", "kind"), [*VERDICTS, (CUT_SHORT, Fault)])
def test_torchvisions_server(trouble, kind, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name = f"net-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"
    with Stub({name: b"weights"}) as server:
        weights, server.trouble = SimpleNamespace(url=f"{server.url}/{name}"), always(trouble)
        with pytest.raises(kind, match="Cannot download"):
            torchvision_zoo._download(weights)
        server.trouble = always(None)
        assert torchvision_zoo._download(weights).read_bytes() == b"weights"


@pytest.fixture
def s3(monkeypatch, tmp_path):
    with S3({"a.txt": b"text"}) as s3:
        keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "stub")
        alone = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1", "HOME": str(tmp_path)}
        monkeypatch.setattr(os, "environ", keys | alone | {"AWS_ENDPOINT_URL": s3.url, "XDG_CACHE_HOME": str(tmp_path)})
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
        yield s3


@pytest.mark.parametrize(("trouble", "kind"), [*VERDICTS, (CUT_SHORT, Fault), (STALL, Fault)])
@pytest.mark.parametrize("ending", ["", "a.txt"], ids=["listing", "object"])
def test_s3(s3, trouble, kind, ending, monkeypatch):
    with monkeypatch.context() as patch:
        if trouble == STALL:
            patch.setattr(s3fs.S3FileSystem, "read_timeout", 0.1)
        s3.trouble = lambda method, path: trouble if path.endswith(ending) else None
        with pytest.raises(kind, match="Cannot read s3://bucket/set: "):
            fresh_path("s3://bucket/set")
    s3.trouble = always(None)
    assert (fresh_path("s3://bucket/set") / "a.txt").read_text() == "text"


def test_a_port_of_s3_that_refuses(s3):
    s3.__exit__()
    with pytest.raises(Fault, match="Could not connect"):
        fresh_path("s3://bucket/set")


def test_no_keys_for_s3_a_bad_name_and_an_empty_prefix_are_bad_input(s3):
    s3.files = {}
    for location, message in {"s3://bucket/set": "nothing lies there", "s3://a b/set": "bucket name"}.items():
        with pytest.raises(InputError, match=message):
            fresh_path(location)
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    with pytest.raises(InputError, match="credentials"):
        fresh_path("s3://bucket/set")
