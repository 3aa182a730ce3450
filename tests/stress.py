"""Random kills, runs that start at once, and promotion races. Too slow for `make test`: `make stress` runs them."""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from slimgate.core.export.bundle import Stored
from slimgate.pipelines.workspace import Workspace
from slimgate.steps.tracking import runs
from slimgate.steps.tracking.aliases import Aliases, registered_names
from slimgate.steps.tracking.queries import get_version
from slimgate.steps.tracking.versions import proven
from tests.pipeline.project import NEVER_CACHED, Project, free_port, mlflow_server
from tests.pipeline.registry import decide, submit
from tests.shipped import colour_reader
from tests.support import make_data, write_images

KILLS = RACES = 20
HEADINGS = 15  # A run that is not cached prints so many.


def kills(folder, rng):
    """Each kill comes at a random time after a random step has begun, or while a new workspace is set up."""
    project, done, seed = Project(folder, "vit"), 0, 0
    os.environ["MLFLOW_TRACKING_URI"] = project.uri
    while done < KILLS:
        seed += 1
        settings = {"seed": seed, "finetune.steps": 40, "finetune.checkpoint_every": 10, "promotion.max_drop": 100}
        # Timing is noisy here, and a model that misses its target would never be champion.
        command, steps_left = project.command(**settings, **{"probes.margin": 0.2}), HEADINGS
        while steps_left and done < KILLS:
            steps, how = (
                rng.randint(1, min(4, steps_left)) if done else 0,
                rng.choice([signal.SIGKILL] * 2 + [signal.SIGTERM]),
            )
            status, last, seen = _attempt(project, command, steps, rng.uniform(0, 1.5), how)
            if status in (0, 3):
                break
            assert status in (-signal.SIGKILL, -signal.SIGTERM, 143), project.output
            done, steps_left = done + 1, max(1, steps_left - seen + 1)
            print(f"{done}: {how.name} in: {last}; champion: {_check_what_is_served(folder)}", flush=True)
        else:
            project.call(command)
        assert "Files:" in project.output, project.output
        print(f"finished; champion: {_check_what_is_served(folder)}", flush=True)

    twice = project.zenml("SELECT name FROM step_run WHERE status = 'completed' GROUP BY cache_key HAVING COUNT(*) > 1")
    assert {name for (name,) in twice} <= NEVER_CACHED, f"Finished steps ran again: {twice}"
    for table in ("pipeline_run", "step_run"):
        assert not project.zenml(
            f"SELECT id FROM {table} WHERE status NOT IN ('completed', 'cached', 'failed', 'stopped')"
        )
    assert not [run for run in project.runs() if run.info.status == "RUNNING"]
    assert _check_what_is_served(folder)
    print(f"{done} kills: no finished step ran again, no run is left running, and the champion always worked.")


def _attempt(project, command, steps, delay, how):
    """Signals the run `delay` seconds after it has begun so many steps, not counting the fingerprint."""
    lines, begun = [], []
    with project.start(command) as process:
        timer = threading.Timer(delay, process.send_signal, [how])
        if not steps:
            while not (project.folder / ".slimgate" / "zenml.unfinished").exists():
                time.sleep(0.01)
            time.sleep(3)
            timer.start()
        for line in process.stdout:
            lines.append(line)
            if line[0].isupper() and not line.startswith("Fingerprinting") and ":" not in line:
                begun.append(line.strip())
                if len(begun) == steps:
                    timer.start()
    timer.cancel()
    project.output = "".join(lines)
    return process.returncode, begun[-1] if begun else "start-up", len(begun)


def _check_what_is_served(folder):
    if (folder / "out").exists():
        Stored.open(folder / "out")
    has_registry = (folder / ".slimgate" / "mlflow.db").exists() and not list(folder.glob(".slimgate/*.unfinished"))
    champion = Aliases("colours").champion() if has_registry and "colours" in registered_names() else None
    if champion:
        with proven(get_version("colours", champion)):
            pass
    return champion


def at_once(folder, rng):
    """Two of the four are the same run, and all write to one folder."""
    project = Project(folder, "vit")
    processes = [project.start(project.command(seed=seed)) for seed in (0, 0, 1, 2)]
    for process in processes:
        output = process.communicate()[0]
        assert process.returncode in (0, 3), output
    assert [run.info.status for run in project.runs()] == ["FINISHED"] * 4
    Stored.open(folder / "out")
    print("Four runs at once in a new workspace all finished.")


def races(folder, rng):
    """Three processes promote at the same moment: half of the races in a workspace, and half on a server."""
    split, models = make_data(write_images(folder / "data")).train, {x: colour_reader(x) for x in (1, 2, 3)}
    workspace = Workspace.at(folder / "workspace")
    workspace.activate()
    workspace.open_experiment("slimgate")
    with ExitStack() as stack:
        server = stack.enter_context(mlflow_server(folder, free_port()))
        context = multiprocessing.get_context("spawn")
        barrier, pool = (
            stack.enter_context(context.Manager()).Barrier(3),
            stack.enter_context(ProcessPoolExecutor(3, context)),
        )
        for race in range(RACES):
            uri, name = (workspace.mlflow_uri, server)[race % 2], f"race-{race}"
            _point_at(uri)
            numbers = {classes: submit(name, models[classes]) for classes in rng.sample(list(models), 3)}
            entries = [pool.submit(_race, uri, name, x, models[3], split, barrier) for x in numbers.values()]
            decisions = dict(zip(numbers, (entry.result() for entry in entries), strict=True))
            assert Aliases(name).champion() == numbers[3], json.dumps(decisions)
    print(f"The best of three models was champion in all {RACES} races.")


def _point_at(uri):
    os.environ.update(MLFLOW_TRACKING_URI=uri, MLFLOW_REGISTRY_URI=uri)


def _race(uri, name, number, teacher, split, barrier):
    _point_at(uri)
    runs.open_experiment("slimgate")
    barrier.wait()
    return decide(name, number, teacher, split).decision


if __name__ == "__main__":
    parts = {"races": races, "at-once": at_once, "kills": kills}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_LOGGING_LEVEL="ERROR", MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false"
    )
    for part in arguments.only:
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
            os.environ.pop(name, None)
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch).resolve(), random.Random(arguments.seed))
