"""A checkout on machines that have next to nothing."""

import json
import shutil
import subprocess

import pytest

from benchmarks import gpu_check, gpu_pack
from tests.image.containers import BARE, NO_COMPILER, ROOT, WITH_PYTHON, access_to_packages


@pytest.fixture
def checkout(tmp_path):
    listed = subprocess.check_output(
        ["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in listed.splitlines():
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "checkout" / name, follow_symlinks=False)
    yield tmp_path / "checkout"
    shutil.rmtree(tmp_path / "checkout/.venv", ignore_errors=True)  # It takes 7 GB.


def test_the_readmes_commands_work_on_a_bare_debian(containers, checkout):
    mounts = access_to_packages() | {"/checkout": checkout}
    output = containers.output(BARE, f"cd /checkout; {NO_COMPILER}; make quickstart; make test", mounts=mounts)
    assert json.loads((checkout / "out/report.json").read_text())["target_met"]
    assert " passed" in output.splitlines()[-1]


def test_the_gpu_check_runs_from_its_pack_with_no_network(containers, checkout, tmp_path):
    subprocess.run(["make", "gpu-pack", "OPTIONS=--python 3.11"], cwd=ROOT, check=True)
    shutil.move(gpu_pack.PACK, checkout)
    (tmp_path / "own").mkdir()
    mounts = access_to_packages() | {"/checkout": checkout, "/own": tmp_path / "own"}
    install = f"python -m venv /own; /own/bin/pip install --quiet --no-compile {' '.join(gpu_pack.EXPECTED)}"
    containers.output(WITH_PYTHON, install, mounts=mounts)
    rehearse = "cd /checkout; make gpu-check PYTHON=/own/bin/python OPTIONS='--rehearse --minutes 40'"
    try:
        containers.output(WITH_PYTHON, rehearse, mounts=mounts, offline=True)
    finally:
        shutil.rmtree(tmp_path / "own")

    found = json.loads((checkout / "gpu-check.json").read_text())
    assert {run["model"] for run in found["runs"]} == set(gpu_check.FAMILIES)
    steps = {job["job"]: job["steps"] for job in found["jobs"]}
    assert list(steps) == list(gpu_check.JOBS)
    assert {"explore_cuts", "pick_best"} <= set(steps["limit"]) and "plan_effort" in steps["deadline"]
