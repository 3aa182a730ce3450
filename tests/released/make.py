"""Writes the fixtures of the newest release. It must run on that release's code: see docs/compatibility.md."""

import contextlib
import io
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import onnxruntime
import yaml

from slimgate.pipelines.cli.main import main
from slimgate.pipelines.workspace import Workspace
from tests.released.archive import HERE, RELEASES, bundle_folder, pack
from tests.released.expected import BUNDLES, outputs_of, tensors_of
from tests.released.project import write_project

RELEASE = RELEASES[-1]
WITHHELD_OR_MISSED = 3

# A fixed ratio and a target that any machine meets, so that no decision rests on a timing.
COMMON = {
    "target": {"latency_ms": 1000},
    "precision": "fp32",
    "plain": {"ratio": 0.25},
    "pruning": {"multiple": 2},
    "refit": {"rounds": 1, "samples": 32},
    "finetune": {"steps": 10, "checkpoint_every": 5},
    "benchmark": {"pairs": 6},
    "promotion": {"max_drop": 100},
}
TEXT = COMMON | {"workload": {"sequence_length": 12}}
GATED = COMMON | {
    "target": {"speedup": 2.5},
    "plain": {},
    "profile": {"plans": 4, "pairs": 6},
    "importance": {"samples": 16},
    "probes": {"enabled": False},
    "search": {"steps": 10},
    "promotion": {"mode": "off"},
}


def recipe(base, model, data, name, **changes):
    return base | {"model": {"id": model}, "data": {"path": data}, "tracking": {"model_name": name}} | changes


PRICES = recipe(COMMON, "", "pricing:samples", "prices") | {"model": {"id": "pricing:model", "task": "pricing:Pricing"}}
# In the order of their runs.
RECIPES = {
    "photos": recipe(GATED, "vit", "photos", "photos", workload={"batch_size": 8}),
    "prices": PRICES,
    "rounded": PRICES | {"precision": "int8", "plain": {"ratio": 0.5}, "promotion": {"mode": "off"}},
    "vectors": recipe(TEXT, "embedder", "pairs.csv", "vectors"),
    "prompts": recipe(TEXT, "prompted", "pairs.csv", "prompts"),
    "tags": recipe(TEXT, "tagger", "tags.conll", "tags"),
    "answers": recipe(TEXT, "answerer", "questions.jsonl", "answers", workload={"sequence_length": 16}),
    "stories": recipe(TEXT, "llama", "stories.txt", "stories"),
}

# This has more tokens than the workload, and fewer than the teachers can read.
LONG = "the film is the plot was this film very very is the plot was this witty film the plot was very dull"
# The arguments of `slimgate predict` after the model. A module of one's own takes no raw inputs.
REQUESTS = {
    "photos": [["photos/red/0.png", "photos/green/1.png"]],
    "vectors": [["the film was witty", LONG]],
    "prompts": [["the film was witty", LONG, *role] for role in ([], ["--with=role=query"], ["--with=role=document"])],
    "tags": [["the film was witty", LONG]],
    "answers": [["the film was", f"--with=context={context}"] for context in ("this plot is weak", LONG)],
    "stories": [["the film", LONG, "--with=max_new_tokens=3"]],
}


def printed_by(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(printed.getvalue())


def keep_bundle(name):
    folder = shutil.copytree(f"out/{name}", bundle_folder(RELEASE, name), ignore=shutil.ignore_patterns(".*"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    record = {output: values.tolist() for output, values in outputs_of(session).items()}
    record["tensors"] = tensors_of(session)
    record["scores"] = printed_by("evaluate", folder, *BUNDLES[RELEASE][name])
    record["served"] = [{"arguments": x, "answers": printed_by("predict", folder, *x)} for x in REQUESTS.get(name, [])]
    folder.with_suffix(".json").write_text(json.dumps(record) + "\n")


def keep_checkpoints():
    """As those of a killed run stay."""
    workspace = Workspace.at(".slimgate")
    workspace.activate()
    workspace.open_zenml()
    from slimgate.steps import publishing

    publishing.remove_checkpoints = lambda: None


def overrule_timings():
    """Tiny models gain nothing from int8 or from a form, so the two choices that go by timings are made here."""
    from slimgate.core.precision import selection
    from slimgate.core.pruning import planner
    from slimgate.core.pruning.trades import Offer
    from slimgate.core.pruning.views import View
    from slimgate.core.structure.form import Form

    ranks = {"model.vit.layers.0.mlp.fc1": 8}
    view = View(Form(crop=28, image_size=24), 0.0)
    mix = planner.Mix(view, Offer(0.9, 0.0, tokens=[0.5, 0.0]), Offer(0.9, 0.0, ranks=ranks), Offer(0.9, 0.0))
    planner.factorable_layers = lambda teacher, multiple: list(ranks)
    planner.Planner.choose = lambda self, target: self._try(mix, target)
    selection._LEAST_GAIN = 0.0


def run(name):
    Path(f"{name}.yaml").write_text(yaml.safe_dump(RECIPES[name]))
    status = main(["run", f"{name}.yaml", "--out", f"out/{name}"])
    assert status in (0, WITHHELD_OR_MISSED) and Path("out", name, "report.json").exists()


def make(project):
    # The registry's history records both.
    os.environ["MLFLOW_TRACKING_USERNAME"], socket.gethostname = "someone", lambda: "somewhere"
    sys.dont_write_bytecode = True
    write_project()
    keep_checkpoints()
    overrule_timings()
    for name in RECIPES:
        run(name)
    for name in BUNDLES[RELEASE]:
        keep_bundle(name)
    shutil.rmtree("out")
    pack(project, RELEASE)


if __name__ == "__main__":
    if (HERE / RELEASE / "project.tar.xz").exists():
        sys.exit(f"The fixtures of {RELEASE} exist, and are never written again.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make(Path.cwd())
