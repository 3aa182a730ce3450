import os
import shutil

import pytest

from tests.cluster.conftest import api, servers  # noqa: F401  Fixtures.
from tests.image import containers as tools


@pytest.fixture(scope="session")
def bases():
    is_ready = os.geteuid() == 0 and shutil.which("buildah") and shutil.which("debootstrap")
    assert is_ready, "These tests need root, buildah and debootstrap."
    tools.make_bases()


@pytest.fixture(scope="session")
def pipeline_image(bases):
    return tools.build("pipeline")


@pytest.fixture(scope="session")
def serving_image(bases):
    return tools.build("serving")


@pytest.fixture
def containers(bases):
    with tools.Containers() as containers:
        yield containers
