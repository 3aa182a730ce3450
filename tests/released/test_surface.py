"""A program written against the release keeps working."""

import importlib.util
import json
from importlib import metadata

import pytest

from tests.released.surface import REQUIRED, SNAPSHOT, describe

RELEASED = json.loads(SNAPSHOT.read_text())
SOURCES = [name.removeprefix("source ") for name in RELEASED if name.startswith("source ")]


@pytest.fixture(scope="module")
def present():
    return describe()


def still_holds(fact, now):
    """What was required may become optional, and what was a keyword may gain a position."""
    return now is not None and all(value in (REQUIRED, now.get(key)) for key, value in fact.items())


@pytest.mark.parametrize("kind", ["command", "recipe", "profile", "report", "python", "attribute"])
def test_nothing_is_removed_or_changed(present, kind):
    released = {name: fact for name, fact in RELEASED.items() if name.startswith(f"{kind} ")}
    assert released
    assert {name: (x, present.get(name)) for name, x in released.items() if not still_holds(x, present.get(name))} == {}


def test_nothing_new_is_required_of_an_old_caller(present):
    def owner(name):
        kind, _, rest = name.partition(" ")
        if kind in ("recipe", "profile"):
            return f"{kind} {rest.rpartition('.')[0]}" if "." in rest else "command slimgate"
        return name.replace(" argument ", " ").rpartition(" ")[0]

    required = {name for name, fact in present.items() if fact.get("default") == REQUIRED}
    assert {name for name in required - RELEASED.keys() if owner(name) in RELEASED} == set()


@pytest.mark.parametrize("source", SOURCES)
def test_a_path_in_stored_zenml_records_resolves(source):
    from zenml.config.source import Source
    from zenml.utils import source_utils

    if "kubeflow" in source:
        pytest.importorskip("kfp")
    if "cluster" in source:
        pytest.importorskip("kubernetes")
    module, _, attribute = source.rpartition(".")
    assert callable(source_utils.load(Source(module=module, attribute=attribute, type="internal")))


def test_the_programs_that_users_and_installed_scripts_start_are_there():
    assert importlib.util.find_spec("slimgate.core.distributed.worker")
    assert callable(metadata.EntryPoint("slimgate", "slimgate.pipelines.cli.main:main", "console_scripts").load())
