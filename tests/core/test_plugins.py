"""A family from another package, added exactly as docs/developing.md shows."""

import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from slimgate.core import InputError, load
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.plugins import plugin_sources
from slimgate.core.models import architecture
from slimgate.core.pruning.checks import check_supported
from tests.support import make_limits, same_weights
from tests.texts import text_teacher

PAGE = (Path(__file__).parents[2] / "docs" / "developing.md").read_text(encoding="utf-8")


def install(folder):
    code, project = (re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1] for language in ("python", "toml"))
    ((group, entries),) = tomllib.loads(project)["project"]["entry-points"].items()
    information = folder / "my_families-1.dist-info"
    information.mkdir(parents=True)
    (information / "METADATA").write_text("Name: my_families\nVersion: 1\n")
    (information / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{x} = {y}\n" for x, y in entries.items()))
    (folder / "my_families.py").write_text(code)


def test_an_added_family_is_pruned_exported_reloaded_and_part_of_the_cache_key(tmp_path, monkeypatch):
    install(tmp_path / "site")
    without_it = hash_parts(plugin_sources())
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "site")
        teacher = text_teacher(tmp_path / "model", "gemma")
        assert {site.kind for site in teacher.structure.sites} == {"heads", "mlp", "block"}
        check_supported(teacher)
        pruned = teacher.pruned(make_limits(teacher).random_plan(np.random.default_rng(0), 0.5))
        pruned.save(tmp_path / "bundle")
        assert same_weights(load(tmp_path / "bundle"), pruned.model)
        before = hash_parts(plugin_sources())
        with (tmp_path / "site" / "my_families.py").open("a") as file:
            file.write("# An edit.\n")
        assert len({without_it, before, hash_parts(plugin_sources())}) == 3
        del sys.modules["my_families"]
    architecture._structure.cache_clear()
    with pytest.raises(InputError, match="no description"):
        load(tmp_path / "bundle")
