"""A registry that several releases of slimgate write to. tests/released has those that the releases wrote."""

import json

import pytest
import yaml
from mlflow import MlflowClient
from pydantic import create_model

from slimgate.core.config.section import Section
from slimgate.core.models.bundle import Bundle
from slimgate.pipelines import load_recipe
from slimgate.steps.tracking import tags
from slimgate.steps.tracking.versions import hash_bundle, hash_inputs
from tests.pipeline import registry
from tests.pipeline.test_promotion import model, reader, workspace  # noqa: F401  Fixtures.
from tests.released.archive import unpack

# ruff: noqa: F811

RECIPE = {"model.id": "colours", "data.path": "data", "target.speedup": 2, "search.dual.step": 1e-5}
DEPTHS = ["", "model", "finetune", "search.dual"]


class Added(Section):
    strength: int = 1


def with_new_key(record, path, value):
    """The record as a later release has it, with one more key at `path`, whose default is `Added()`."""
    name, _, rest = path.partition(".")
    kind, values = type(record), dict(record)
    if name:
        inner = values[name] = with_new_key(values[name], rest, value)
        field = kind.model_fields[name]
        default = ... if field.is_required() else type(inner)(**field.default.model_dump())
        return create_model(kind.__name__, __base__=kind, **{name: (type(inner), default)})(**values)
    return create_model(kind.__name__, __base__=kind, added=(Added, Added()))(**values, added=value)


@pytest.mark.parametrize("path", DEPTHS)
def test_a_new_recipe_key_counts_only_away_from_its_default(path):
    recipe = load_recipe(None, RECIPE)
    recipes = recipe, with_new_key(recipe, path, Added()), with_new_key(recipe, path, Added(strength=2))
    before, at_default, changed = (hash_inputs("teacher", "data", x) for x in recipes)
    assert before == at_default != changed


@pytest.mark.parametrize("path", ["", "architecture", "preprocessing"])
def test_a_new_manifest_key_counts_only_away_from_its_default(path):
    old = reader(3)
    specs = old.spec, with_new_key(old.spec, path, Added()), with_new_key(old.spec, path, Added(strength=2))
    before, at_default, changed = (hash_bundle(Bundle(old.model, spec, old.onnx)) for spec in specs)
    assert before == at_default != changed


@pytest.mark.parametrize(
    ("key", "value", "counts"),
    [
        ("seed", 1, True),
        ("search.dual.clip", 9, True),
        ("model.args", {"depth": 2}, True),
        ("model.id", "moved", False),
        ("data.path", "moved", False),
        ("promotion.mode", "manual", False),
    ],
)
def test_the_inputs_are_the_keys_that_shape_a_model(key, value, counts):
    before, after = (hash_inputs("teacher", "data", load_recipe(None, RECIPE | x)) for x in ({}, {key: value}))
    assert (before != after) == counts


@pytest.mark.slow
def test_a_new_key_at_its_default_does_not_undo_a_rollback(model, monkeypatch):
    model.run(reader(1))
    model.run(reader(3), data_sha256="of December")
    model.cli("rollback")
    monkeypatch.setattr(registry, "load_recipe", lambda *x: with_new_key(load_recipe(*x), "finetune", Added()))
    assert model.run(reader(3, 1), data_sha256="of December").decision == "pending"


@pytest.mark.parametrize("report", ["{", '{"speedup": "fast"}'])
def test_a_champion_whose_report_cannot_be_read_stays_in_play(model, report):
    model.run(reader(2))
    (model.folder(1) / "report.json").write_text(report)
    lost, won = model.run(reader(1)), model.run(reader(3))
    assert (lost.decision, lost.contest.gain) == ("rejected", pytest.approx(-100 / 3))
    assert (won.decision, won.contest.gain) == ("promoted", pytest.approx(100 / 3))
    assert model.cli("rollback")[0] == 0
    first = json.loads(model.cli("models", "--json")[1])["versions"][0]
    assert (first["aliases"], first["decision"]) == (["champion"], "restored")


def test_limits_that_cannot_be_read_do_not_count_as_kept(model):
    registry.submit(model.name, reader(3))
    (model.folder(1) / "report.json").write_text("{")
    status, message = model.cli("promote", 1)
    assert (status, "its report cannot be read" in message) == (2, True)
    assert (model.cli("promote", 1, "--force")[0], model.aliases) == (0, {"champion": 1})


def test_a_run_whose_registered_report_is_damaged_registers_a_sound_copy(model):
    model.run(reader(3))
    (model.folder(1) / "report.json").write_text("{")
    assert (model.run(reader(3)).decision, model.aliases) == ("promoted", {"champion": 2})


def test_unknown_keys_in_a_stored_recipe_are_passed_over(model):
    registry.submit(model.name, reader(2), settings={"promotion.max_drop": 0.5}, drop=1.0)
    path = model.folder(1) / "recipe.yaml"
    recipe = yaml.safe_load(path.read_text())
    for section in (recipe, recipe["promotion"], recipe["workload"]):
        section["of_a_later_release"] = 1
    path.write_text(yaml.safe_dump(recipe))
    assert "promotion.max_drop is 0.5" in model.cli("promote", 1)[1]
    assert model.cli("promote", 1, "--force")[0] == 0
    assert model.run(reader(3)).contest.gain == pytest.approx(100 / 3)


@pytest.mark.parametrize(("release", "count"), [("c0ee856", 7), ("afbd41d", 8)])
def test_the_hashes_are_those_that_the_release_tagged(release, count, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # It holds a module of the user's own.
    uri = f"sqlite:///{unpack(tmp_path, release)}/.slimgate/mlflow.db"
    client = MlflowClient(uri, uri)
    versions = client.search_model_versions()
    assert len(versions) == count
    for version in versions:
        (folder,) = tmp_path.glob(f".slimgate/mlflow/**/{version.source.removeprefix('models:/')}/artifacts")
        recipe, labels = load_recipe(folder / "recipe.yaml"), version.tags
        if not recipe.files:  # Their paths are inputs, and unpacking has moved them.
            assert hash_inputs(labels[tags.TEACHER], labels[tags.DATA], recipe) == labels[tags.INPUTS]
        assert hash_bundle(Bundle.open(folder)) == labels[tags.BUNDLE]


def test_data_that_is_now_hashed_otherwise_does_not_undo_a_rollback_of_the_first_release(model):
    model.run(reader(1))
    model.run(reader(2), data_sha256="with its copies")
    model.cli("rollback")
    for number in "12":
        MlflowClient().delete_model_version_tag(model.name, number, "slimgate.data_rules")
        MlflowClient().set_model_version_tag(model.name, number, "slimgate.data", "data")
    assert model.run(reader(2, 1), data_sha256="without them").decision == "pending"
    model.cli("promote")
    assert model.run(reader(3), data_sha256="of January").decision == "promoted"


def test_a_champion_for_a_runtime_that_is_not_installed_is_incomparable(model):
    model.run(reader(1))
    recipe = model.folder(1) / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("runtime: onnxruntime", "runtime: absent"))
    outcome = model.run(reader(3))
    assert (outcome.decision, "absent is not among" in outcome.reason) == ("incomparable", True)
