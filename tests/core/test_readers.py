"""Whatever a recipe, a manifest or a table holds, its reader gives the right value or an InputError."""

import csv
import io
import json
import shutil
from contextlib import suppress
from pathlib import Path

import jsonschema
import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slimgate.core import InputError, load
from slimgate.core.config.settings import recipe_keys
from slimgate.core.data.tables import table_rows
from slimgate.pipelines import load_recipe
from slimgate.pipelines.cli.main import main
from slimgate.pipelines.recipes import parse_yaml

STORED = Path(__file__).parents[1] / "bundle-v1"
SCALARS = st.none() | st.booleans() | st.integers(-3, 300) | st.floats() | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)
SECTIONS = sorted({key.partition(".")[0] for key in recipe_keys()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@settings(max_examples=300)
@given(st.sampled_from([*recipe_keys(), *SECTIONS]), VALUES)
def test_a_recipe_is_refused_or_comes_back_from_its_own_file(folder, key, value):
    try:
        recipe = load_recipe("quickstart", {key: value})
    except InputError:
        return
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False))
    paths = {"model": {"id"}, "data": {"path"}}
    assert load_recipe(folder / "recipe.yaml").model_dump_json(exclude=paths) == recipe.model_dump_json(exclude=paths)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*SECTIONS, *":-[]{}&*!?|,#'1a~\n ", ": ", "<<", "!!int ", "!!timestamp "])).map("".join)
)
def test_any_text_is_a_recipe_or_is_refused(folder, text):
    (folder / "recipe.yaml").write_text(text)
    with suppress(InputError):
        assert (
            load_recipe(folder / "recipe.yaml", {"model.id": "m", "data.path": "d", "target.speedup": 2}).model.id
            == "m"
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * 2**20 + "\n", "larger than 1 MiB"),
        ("[" * 5000, "nests over 32 deep"),
        ("&a [*a]", "aliases"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        ("!!python/object/apply:os.getcwd []", "constructor"),
    ],
    ids=["size", "depth", "cycle", "aliases", "code"],
)
def test_a_recipe_beyond_the_limits_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_yaml(text, "recipe.yaml")


def test_targets_may_have_their_units_and_paths_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "recipe.yaml").write_text("model: {id: resnet18}\ndata: {path: ~/photos}\ntarget: {speedup: 2x}")
    recipe = load_recipe("~/recipe.yaml")
    assert (recipe.target.speedup, recipe.data.path) == (2, str(tmp_path / "photos"))
    assert load_recipe("quickstart", {"target.latency_ms": "8 ms"}).target.latency_ms == 8
    with pytest.raises(InputError, match=r"target\.speedup"):
        load_recipe("quickstart", {"target.speedup": "8ms"})


def test_init_writes_a_recipe_that_loads_and_a_schema_that_fits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "recipes/pets.yaml", "--data", "my # photos"]) == 0
    assert load_recipe("recipes/pets.yaml").data.path == str(tmp_path / "recipes/../my # photos")
    schema = json.loads(Path("recipes/recipe.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(Path("recipes/pets.yaml").read_text()), schema)
    jsonschema.validate({"target": {"speedup": "2x"}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"finetune": {"stepz": 1}}, schema)
    assert main(["init", "recipes/pets.yaml"]) == 2


CELLS = st.text(st.sampled_from([*"ab ,;\t\n\"'é€", "\u2028"]), min_size=1).filter(str.strip)


@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_comes_back_as_it_was_written(folder, rows, delimiter, encoding):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("text", "label"), *rows])
    (folder / "table.csv").write_bytes(text.getvalue().encode(encoding))
    assert [tuple(row.values()) for row in dict(table_rows(folder / "table.csv")).values()] == rows


@settings(max_examples=200)
@given(st.binary() | CELLS.map(str.encode), st.sampled_from(["csv", "tsv", "jsonl", "parquet"]))
def test_any_bytes_are_a_table_or_are_refused(folder, content, suffix):
    (folder / f"table.{suffix}").write_bytes(content)
    with suppress(InputError):
        assert all(isinstance(row, dict) for _, row in table_rows(folder / f"table.{suffix}"))


def test_a_bundle_of_format_version_1_opens_and_predicts_the_same():
    expected = json.loads((STORED / "expected.json").read_text())
    images = torch.linspace(-2, 2, 2 * 3 * 32 * 32).sin().reshape(2, 3, 32, 32)
    session = onnxruntime.InferenceSession(STORED / "model.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(load(STORED)(images).detach(), expected, atol=1e-4)
    np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], expected, atol=1e-4)


def places(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from places(inner, (*path, key))


MANIFEST = (STORED / "manifest.json").read_text()


@settings(max_examples=100)
@given(st.sampled_from(list(places(json.loads(MANIFEST)))[1:]), VALUES)
def test_an_edited_manifest_loads_or_is_refused(folder, place, value):
    bundle = shutil.copytree(STORED, folder / "bundle", dirs_exist_ok=True)
    manifest = section = json.loads(MANIFEST)
    for key in place[:-1]:
        section = section[key]
    section[place[-1]] = value
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with suppress(InputError):
        assert isinstance(load(bundle), torch.nn.Module)
