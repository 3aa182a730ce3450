"""The manual's commands on the quickstart, word for word, with slimgate installed outside the checkout."""

import json
import os
import re
import shlex
import site
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
# Each page goes on with what those before it have left in the workspace.
PAGES = ("getting-started", "usage", "outputs", "serving", "registry")
# The first two never end, and the others download a model. Other tests run them, on free ports and small models.
RUN_ELSEWHERE = ("ui", "serve", "explore", "inspect")


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
    lines = re.findall(r"^slimgate (.*)", "".join(blocks), re.MULTILINE)
    commands = [shlex.split(line, comments=True) for line in lines]
    return [command for command in commands if command[0] not in RUN_ELSEWHERE]


def install(source, folder):
    """Gives the `slimgate` of a new environment. It borrows the libraries of this one, which take gigabytes."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip, python = [sys.executable, "-m", "pip"], folder / "bin" / "python"
    subprocess.run([*pip, "--python", python, "install", "--quiet", "--no-deps", source], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    where = [python, "-c", "import slimgate.core; print(slimgate.core.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(packages))
    return folder / "bin" / "slimgate"


def build_wheel(folder):
    """It is built from a clone, so that the build leaves nothing in the checkout."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "clone"]
    subprocess.run(command, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    Image.new("RGB", (40, 32)).save(folder / "photo.jpg")
    return folder


def run(slimgate, command, project):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OMP_NUM_THREADS")}
    result = subprocess.run([slimgate, *command], cwd=project, env=environment, capture_output=True, text=True)
    # The manual times a model on more threads than it was made for, where it may rightly miss its target.
    statuses = (0, 3) if command[0] == "benchmark" else (0,)
    assert result.returncode in statuses, f"{shlex.join(command)}\n{result.stdout}\n{result.stderr}"


def test_a_git_url_runs_the_quickstart(project, tmp_path):
    slimgate = install(f"slimgate @ git+file://localhost{ROOT}", tmp_path / "environment")
    run(slimgate, ["run", "quickstart"], project)
    assert json.loads((project / "out" / "report.json").read_text())["target_met"]


def test_a_wheel_runs_the_quickstart_and_each_command_that_follows(project, tmp_path):
    slimgate = install(build_wheel(tmp_path), tmp_path / "environment")
    for page in PAGES:
        assert commands_of(page)
        for command in commands_of(page):
            run(slimgate, command, project)
    assert (project / "cut" / "manifest.json").exists()
