"""A program that follows a release's user docs keeps working, and the paths in stored ZenML records resolve."""

import importlib.util
import json
import re
from importlib import metadata
from pathlib import Path

import pytest

from tests.released.surface import SNAPSHOT, describe

RELEASED = json.loads(SNAPSHOT.read_text())
DOCUMENTED = {name: fact for name, fact in RELEASED.items() if not name.startswith("source ")}
SOURCES = [name.removeprefix("source ") for name in RELEASED if name.startswith("source ")]
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def given_up(changelog):
    """The code spans under the headings "Removed or changed". Elsewhere, a name may be the advice and not the loss."""
    sections = re.findall(r"^#+ Removed or changed\n(.*?)(?=^#|\Z)", changelog, re.DOTALL | re.MULTILINE)
    first_columns = re.findall(r"^\|([^|]*)\|", "".join(sections), re.MULTILINE)
    return re.findall(r"`([^`]+)`", " ".join(first_columns))


def still_holds(fact, now):
    """A call may come to need less, and a keyword may gain a position."""
    if now is None:
        return False
    return all(now.get(key, 0) <= value if key == "needs" else now.get(key) == value for key, value in fact.items())


def broken(released, present, changelog):
    """The names that no longer work as they did, and that the changelog does not give up, alone or with a parent."""
    excused = given_up(changelog)

    def is_excused(name):
        path = name.partition(" ")[2] or name
        return any(re.match(rf"{re.escape(start)}($|[ .=])", path) for start in excused)

    return [name for name, fact in released.items() if not (still_holds(fact, present.get(name)) or is_excused(name))]


def test_each_documented_name_works_or_has_an_upgrade_step():
    advice = 'Keep these, or give each a row under "Removed or changed" in CHANGELOG.md, without its first word.'
    assert broken(DOCUMENTED, describe(), CHANGELOG.read_text(encoding="utf-8")) == [], advice


def test_only_its_own_row_in_the_changelog_lets_a_name_go():
    released = {"recipe qat": {}, "recipe qat.steps": {}, "recipe qatar": {}, "recipe seed": {}}
    released |= {"python slimgate.core.load": {"needs": 1}, "python slimgate.core.compress": {"needs": 2}}
    present = {"python slimgate.core.load": {"needs": 2}, "python slimgate.core.compress": {"needs": 1}}
    changelog = "### Removed or changed\n\n| `qat` | set `seed` |\n\n### Other\n\n| `qatar` | is faster |\n"
    assert broken(released, present, changelog) == ["recipe qatar", "recipe seed", "python slimgate.core.load"]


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
