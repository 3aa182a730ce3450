"""All options at once, from a recipe."""

import itertools
import json

import pytest
import torch
from safetensors.torch import save_file

from slimgate import core
from slimgate.core.structure.layers import weighted_layers
from tests.pipeline.project import SLIMGATE, Project, patched, ran
from tests.support import BRIEF, make_teacher

pytestmark = pytest.mark.slow

STAGES = ["cut", "sparsity", "masked", "fine-tune", "qat", "export"]
SETTINGS = {
    key: value for key, value in BRIEF.items() if not key.startswith(("profile", "importance", "probes", "search"))
} | {
    "plain.ratio": 0.3,
    "form.kinds": "auto",  # The project's own value would be refused beside a plain cut.
    "sparsity.zeros": "2:4",
    "sparsity.scores": "scores",
    "masked.mode": "before",
    "masked.steps": 4,
    "masked.vocabulary": 8,
    "finetune.memory_gb": 64,
    "qat.steps": 4,
    "precision": "int8",
    "throughput.max_batch_size": 2,
    "target.speedup": 1,
}
# int8 is refused where it is no faster, and on so small a model that depends on the machine.
ANY_GAIN = "from slimgate.core.measure import frontier; frontier.LEAST_GAIN = 0"


def run(project, seed):
    layers = weighted_layers(make_teacher("vit").model)
    generator = torch.Generator().manual_seed(seed)
    scores = {f"{name}.weight": torch.rand(x.weight.shape, generator=generator) for name, x in layers.items()}
    save_file(scores, project.folder / "scores")
    assignments = [f"{key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    status = project.call([*patched(ANY_GAIN), "run", "recipe.yaml", "--set", *assignments])
    assert status in (0, 3), project.output
    return json.loads((project.folder / "out" / "report.json").read_text())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("toolbox"), "vit")
    project.first, project.report = run(project, 0), run(project, 1)
    return project


def test_each_option_is_a_step_with_its_own_curves(project):
    options = {"prune_plain", "sparsify", "recover_masked", "train_quantized", "sweep_batch_sizes"}
    assert ran(project.first) >= options and "profile_latency" not in project.first["steps"]
    metrics = project.runs()[-1].data.metrics
    assert {
        "masked/masked_token_accuracy",
        "masked/masked_latents",
        "qat/kd",
        "throughput.batch_size",
    } <= metrics.keys()
    assert metrics["finetune/final_batch_size"] == 64
    assert 0.3 < project.report["student"]["zeros"] < 0.55
    assert [trial["batch_size"] for trial in project.report["throughput"]["trials"]] == [1, 2]


def test_new_scores_run_only_what_follows_from_them(project):
    assert "sparsify" in ran(project.report)
    assert not ran(project.report) & {"train_teacher", "choose_precision", "prune_plain", "benchmark_pruned"}


def test_the_manifest_tells_each_transformation(project):
    history, report = json.loads((project.folder / "out" / "manifest.json").read_text())["history"], project.report
    assert [entry["name"] for entry in history] == STAGES
    assert all(earlier["after"] == later["before"] for earlier, later in itertools.pairwise(history))
    for state, model in ((history[0]["before"], "teacher"), (history[-1]["after"], "student")):
        assert all(state[key] == report[model][key] for key in ("parameters", "size_bytes", "median_ms"))
    assert history[0]["after"]["size_bytes"] > 1.5 * history[-1]["after"]["size_bytes"]
    assert [entry["after"]["kl"] for entry in history[1:]] == [report["stages"][name]["kl"] for name in STAGES[1:]]


def test_the_model_of_a_stage_can_be_fetched(project):
    fetch = [SLIMGATE, "fetch", project.report["mlflow_run_id"][:8]]
    assert project.call([*fetch, "cut", "--out", "cut"]) == 0, project.output
    cut, final = (core.load(project.folder / name).get_parameter("blocks.0.mlp.fc1.weight") for name in ("cut", "out"))
    assert cut.shape == final.shape and cut.all() and not final.all()
    assert (project.folder / "cut" / "model.onnx").exists()
    assert project.call([*fetch, "refit", "--out", "cut"]) == 2
    assert f"It has: teacher, {', '.join(STAGES)}." in project.output
