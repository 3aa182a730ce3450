"""What a wheel holds, and what happens without an extra."""

import importlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.models.libraries import hugging_face

ROOT = Path(__file__).parents[2]
PACKAGES = ("core", "steps", "pipelines")


def test_the_wheel_holds_every_source_file_and_recipe_and_adds_only_slimgate(tmp_path):
    for name in (*PACKAGES, "benchmarks", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "work", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    sources = [path for name in PACKAGES for path in (tmp_path / name).rglob("*") if path.is_file()]
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {f"slimgate/{path.relative_to(tmp_path)}" for path in sources}
    assert "slimgate/pipelines/recipes/quickstart.yaml" in held


def test_a_model_of_transformers_without_its_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"`transformers` extra.*: pip install .*'tokenizers>=.*'transformers.*'$"):
        hugging_face.library.__wrapped__()


def test_an_extra_that_builds_on_another_names_the_packages_of_both():
    with pytest.raises(InputError, match=r"pip install 'boto3.* 'kfp") as raised, needs_extra("kubeflow"):
        raise ModuleNotFoundError(name="kfp")
    assert "slimgate[" not in str(raised.value)


def test_the_extra_for_clusters_brings_the_library_of_the_slack_alerter():
    with pytest.raises(InputError, match="slack-sdk"), needs_extra("cluster"):
        raise ModuleNotFoundError(name="kubernetes")
    assert importlib.import_module("zenml.integrations.slack.alerters.slack_alerter").SlackAlerter
