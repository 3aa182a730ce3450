import logging
import os
import warnings

import pytest

from slimgate.pipelines.cli.main import main


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a subcommand in this process, and gives its status and its output."""
    log, environment = logging.getLogger("slimgate"), os.environ.copy()
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def call(*arguments):
        capsys.readouterr()
        with warnings.catch_warnings():
            status = main(list(map(str, arguments)))
        captured = capsys.readouterr()
        return status, captured.err if status in (1, 2) else captured.out

    yield call
    os.environ.clear()
    os.environ.update(environment)
