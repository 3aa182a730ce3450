import functools
import json
import logging
import os
import warnings

import pytest

from slimgate.pipelines.cli.main import main
from tests.released.archive import unpack


@pytest.fixture
def project(release, tmp_path, monkeypatch):
    """The release's project as the current folder, in a copy of this test's own."""
    monkeypatch.chdir(unpack(tmp_path, release))
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def unpack_once(tmp_path_factory):
    return functools.cache(lambda release: unpack(tmp_path_factory.mktemp(release), release))


@pytest.fixture
def untouched_project(release, unpack_once, monkeypatch):
    """The same, in one copy for all tests that only read its data."""
    monkeypatch.chdir(unpack_once(release))
    monkeypatch.syspath_prepend(unpack_once(release))


@pytest.fixture
def slimgate(capsys, monkeypatch):
    """Runs a command that needs no ZenML in this process, and gives what it printed."""
    log, environment = logging.getLogger("slimgate"), os.environ.copy()
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def call(*arguments):
        capsys.readouterr()
        with warnings.catch_warnings():
            status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out

    yield call
    os.environ.clear()
    os.environ.update(environment)
