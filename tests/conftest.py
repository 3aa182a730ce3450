import logging
import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"  # The tests download nothing.

from tests.support import make_feed, make_teacher, write_images

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("colours"), count=40)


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
