"""What the tests do in a process of its own, as ZenML keeps one configuration for each. It starts in the project."""

import json
import shutil
import sys
from pathlib import Path

from zenml.client import Client
from zenml.orchestrators.step_runner import StepRunner
from zenml.utils import source_utils
from zenml.utils.pagination_utils import depaginate

from slimgate import steps
from slimgate.pipelines import load_recipe
from slimgate.pipelines.cli.main import main
from tests.released.expected import as_much_as


def open_records():
    """Gives the types of the artifacts that it has loaded."""
    kinds = set()
    for step in depaginate(Client().list_run_steps, hydrate=True):
        assert source_utils.load(step.spec.source) is getattr(steps, step.name)
    for artifact in depaginate(Client().list_artifact_versions, hydrate=True):
        value, record = artifact.load(), Path(artifact.uri, "record.json")
        assert isinstance(value, source_utils.load(artifact.data_type))
        if record.exists():
            stored = json.loads(record.read_bytes())
            assert as_much_as(stored, value if isinstance(value, bool) else value.model_dump(mode="json")) == stored
        kinds.add(artifact.data_type.import_path)
    return sorted(kinds)


def fingerprint(*recipes_and_runs):
    """Gives the hashes of teacher and data, which the guard on a rolled-back model rests on: as stored, and now."""

    def hashes(source, data, reporting, *_):
        return [source.weights_sha256, data.train.digest, data.holdout.digest, reporting.digest]

    then, now = {}, {}
    for recipe, run in (argument.split("=") for argument in recipes_and_runs):
        outputs = Client().get_pipeline_run(run).steps["fingerprint"].outputs
        then[recipe] = hashes(*(outputs[x][0].load() for x in ("teacher_source", "training_data", "reporting_data")))
        now[recipe] = hashes(*steps.fingerprint.entrypoint(load_recipe(recipe)))
    return then, now


def reopen(*recipes_and_runs):
    """Both at once, since a process takes long to start."""
    print(json.dumps([open_records(), *fingerprint(*recipes_and_runs)]))


def resume(*arguments):
    """The command line. New code has new cache keys, so each step is handed its checkpoint from an old run."""
    old_run, *command = arguments
    client, run_step = Client(), StepRunner.run
    folder, old = Path(client.active_stack.artifact_store.path, "checkpoints"), client.get_pipeline_run(old_run).steps

    def run_with_checkpoint(self, *args, step_run, **kwargs):
        if step_run.name in ("train_teacher", "kd_finetune"):
            stored, wanted = (folder / f"{step.cache_key}.safetensors" for step in (old[step_run.name], step_run))
            if stored.exists() and stored != wanted:  # A teacher that came trained has none.
                shutil.copyfile(stored, wanted)
        return run_step(self, *args, step_run=step_run, **kwargs)

    StepRunner.run = run_with_checkpoint
    sys.exit(main(command))


def run_job():
    source_utils.set_custom_source_root(str(Path(".slimgate/zenml/repository").resolve()))
    {job.__name__: job for job in (reopen, resume)}[sys.argv[1]](*sys.argv[2:])
