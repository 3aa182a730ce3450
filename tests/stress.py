"""Random kills, runs that start at once, and promotion races. Too slow for `make test`: `make stress` runs them."""

import argparse
import json
import logging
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

from slimgate.core.models.bundle import Stored
from slimgate.pipelines.libraries import own_the_terminal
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
# How the steps announce themselves. The last two change the registry, and get most of the kills.
WORK = ("Fingerprinting", "Loading", "Training the teacher", "Profiling", "Building", "Training the gates", "Cutting")
WORK += ("Distilling", "Exporting", "Evaluating")
REGISTRY = ("Publishing", "Deciding")


def kills(folder, rng):
    """Four recipes, each faster than the last and so worth promoting. Each is killed five times, then finishes."""
    project, done = Project(folder, "vit"), 0
    os.environ["MLFLOW_TRACKING_URI"] = project.uri
    for seed, speedup in enumerate((1.2, 1.5, 1.9, 2.4)):
        settings = {"seed": seed, "target.speedup": speedup, "finetune.steps": 40, "finetune.checkpoint_every": 10}
        command = project.command(**settings, **{"probes.margin": 0.1})
        moments = sorted(rng.sample(WORK, 2), key=WORK.index) + sorted(rng.choices(REGISTRY, k=3), key=REGISTRY.index)
        for moment in moments if seed else [None, *moments[:-1]]:
            how, longest = rng.choice([signal.SIGKILL] * 2 + [signal.SIGTERM]), 0.8
            # A signal that comes too late does not count.
            while (status := _attempt(project, command, moment, rng.uniform(0, longest), how)) in (0, 3, 75):
                moment, longest = REGISTRY[0], longest / 2
            assert status in (-signal.SIGKILL, -signal.SIGTERM, 143), project.output
            done += 1
            print(
                f"{done}: {how.name} after {moment or 'start-up'}; champion {_check_what_is_served(folder)}", flush=True
            )
        assert project.call(command) in (0, 3), project.output
        print(f"finished; champion {_check_what_is_served(folder)}", flush=True)

    twice = project.zenml("SELECT name FROM step_run WHERE status = 'completed' GROUP BY cache_key HAVING COUNT(*) > 1")
    assert {name for (name,) in twice} <= NEVER_CACHED, f"Finished steps ran again: {twice}"
    for table in ("pipeline_run", "step_run"):
        assert not project.zenml(
            f"SELECT id FROM {table} WHERE status NOT IN ('completed', 'cached', 'failed', 'stopped')"
        )
    assert not [run for run in project.runs() if run.info.status == "RUNNING"]
    assert _check_what_is_served(folder)
    print(f"{done} kills: no finished step ran again, no run is left running, and the champion always worked.")


def _attempt(project, command, moment, delay, how):
    """Signals the run `delay` seconds after that step or a later one has begun, or while it makes its database."""
    order, lines = WORK + REGISTRY, []
    with project.start(command) as process:
        timer = threading.Timer(delay, process.send_signal, [how])
        if moment is None:
            while not list(project.folder.rglob("zenml.db")):
                time.sleep(0.01)
            timer.start()
        for line in process.stdout:
            lines.append(line)
            if timer.ident is None and line.startswith(order[order.index(moment) :]):
                timer.start()
    timer.cancel()
    project.output = "".join(lines)
    return process.returncode


def _check_what_is_served(folder):
    if (folder / "out" / "report.json").exists():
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
        assert process.returncode in (0, 3, 75), output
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
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
    own_the_terminal(verbose=False)
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    for part in arguments.only:
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
            os.environ.pop(name, None)
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch).resolve(), random.Random(arguments.seed))
