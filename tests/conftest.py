import gc
import logging
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

# An export makes millions of small objects, and collecting after every 700 costs a twelfth of the tests' time.
gc.set_threshold(50_000)
os.environ["HF_HUB_OFFLINE"] = "1"  # The tests download nothing.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", ZENML_ANALYTICS_OPT_IN="false", no_proxy="127.0.0.1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):  # They must not touch a developer's own server.
    os.environ.pop(name, None)

from tests import hollow_cuda  # noqa: E402
from tests.simulated import skip_peak_memory  # noqa: E402
from tests.support import make_feed, make_teacher, write_images  # noqa: E402

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """The libraries' million objects never go, and each full collection would spend half a second on them."""
    gc.freeze()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("colours"), count=40)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """Those of a CUDA that computes nothing."""
    if not (hollow_cuda.PROVIDER.exists() and shutil.which("gcc")):
        pytest.skip("needs the wheel onnxruntime-gpu, and gcc")
    return hollow_cuda.build(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(autouse=True, scope="session")
def _no_peak_memory():
    """It is measured by its own tests, and in each first run of the command line."""
    skip_peak_memory()


@pytest.fixture
def teacher():
    return make_teacher()


@pytest.fixture
def feed(teacher, images):
    return make_feed(teacher, images)


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, "slimgate")
    return caplog
