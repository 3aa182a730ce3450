import json
import logging
import os
import warnings

import pytest

from slimgate.pipelines.cli.main import main
from tests.released.archive import unpack


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    return tmp_path


@pytest.fixture
def slimgate(project, capsys, monkeypatch):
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
