"""What a head's outputs mean, and whether the teacher knows the data's classes."""

import itertools
import re
import shlex
import unicodedata

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from slimgate.core import InputError, compress
from slimgate.core.base.plugins import TASKS
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.recipe import ImportanceConfig, Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.batch import IMAGES
from slimgate.core.feeding import inference
from slimgate.core.feeding.feed import open_reader
from slimgate.core.feeding.inference import held_out_quality
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.frontier import Frontier
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.sensitivity import rank_sensitivity
from slimgate.core.pruning.importance import score_units
from slimgate.core.reports.contest import hold_contest, why_incomparable
from slimgate.core.run import stages
from slimgate.core.run.recheck import evaluate_stored
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.tasks.teacher_checks import better_outputs, check_teacher, is_significant
from slimgate.core.training.distill import Distillation
from slimgate.pipelines.recipes import parse_yaml
from tests.support import BRIEF, load_model, make_data, make_feed, profile_by_macs, replace_stage, write_images
from tests.texts import LENGTH, save_text_model, write_reviews

PALETTE = list(itertools.product((30, 128, 225), repeat=3))[::2]
DARK, LIGHT = PALETTE[0], PALETTE[-1]
LOOPS = ("train_teacher", "search", "finetune")


def colour_net(outputs, ending=None):
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, outputs)]
    return nn.Sequential(*layers, *([getattr(nn, ending)(), nn.Flatten()] if ending else []))


@torch.no_grad()
def write_net(folder, colours, one_logit=False, **args):
    """The `model` section for a net that answers the nearest of these colours."""
    torch.manual_seed(0)
    centres = torch.tensor(colours) / 255
    weight, bias = 20 * centres, -10 * centres.square().sum(1)
    if one_logit:
        weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
    net = colour_net(len(bias))
    net[0].weight[:3], net[0].bias[:3] = torch.eye(3)[:, :, None, None] / 9, 0
    net[4].weight.mul_(0.01)[:, :3] = weight
    net[4].bias.copy_(bias)
    save_file(net.state_dict(), folder / "net.safetensors")
    build = {"architecture": f"{__name__}:colour_net", "args": {"outputs": len(bias)} | args}
    return {"id": str(folder / "net.safetensors"), "mean": [0, 0, 0], "std": [1, 1, 1], **build}


def load(model, classes, **options):
    config = {key: value for key, value in model.items() if key != "id"}
    return load_model(model["id"], classes, image_size=32, **config | options)[0]


def checked(model, folder, **options):
    teacher = load(model, make_data(folder).classes, **options)
    check_teacher(teacher, feed := make_feed(teacher, folder), trained_here=False)
    return held_out_quality(teacher, feed).accuracy


def printed_labels(model, folder):
    with pytest.raises(InputError, match="wrong order") as caught:
        checked(model, folder)
    (assignment,) = shlex.split(re.search("--set ('.*')", str(caught.value))[1])
    return parse_yaml(assignment.removeprefix("model.labels="), "--set")


def shifted(teacher, by):
    model = teacher.working_copy(torch.device("cpu"))
    model[4].bias.detach().add_(by)
    return export_onnx(teacher.with_model(model))


@pytest.fixture
def binary(tmp_path):
    write_images(tmp_path / "data", {"0": DARK, "1": LIGHT})
    return write_net(tmp_path, [DARK, LIGHT], one_logit=True)


@pytest.mark.parametrize("labelled", [True, False])
def test_one_logit_is_scored_and_contested_by_its_sign(binary, tmp_path, labelled):
    split = make_data(tmp_path / "data").train
    if not labelled:
        split = split.model_copy(update={"samples": [sample._replace(label=None) for sample in split.samples]})
    teacher = load(binary, ["0", "1"] if labelled else [])
    broken = shifted(teacher, 100)
    scores = evaluate(teacher, broken, split, "cpu")
    assert (scores.agreement, scores.drop) == (0.5, 50)
    assert scores.student.per_class == ({"0": 0, "1": 1} if labelled else None)
    assert hold_contest(broken, shifted(teacher, 0), teacher, split, Workload(), 3).gain == 50


def test_one_logit_is_ranked_and_distilled_as_its_two_logit_twin(binary, tmp_path):
    one, two = load(binary, ["0", "1"]), load(binary, ["0", "1"], train=True, pretrained=False)
    state = one.model.state_dict()
    two.model.load_state_dict(state | {x: torch.cat([0 * state[x], state[x]]) for x in ("4.weight", "4.bias")})
    results = []
    for teacher in (one, two):
        feed = make_feed(teacher, tmp_path / "data")
        config, student = FinetuneConfig(whiten=False), teacher.pruned({"0": list(range(1, 17))})
        losses = Distillation(teacher, student, feed, config).losses(feed.batch("test", 0, 8))
        damage = score_units(teacher, feed, ImportanceConfig(samples=32))["0"]
        results.append((losses, damage / damage.max(), rank_sensitivity(teacher, "int8", feed)))
    assert results[0][0]["kd"] > 0.01
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=0.05, atol=1e-3)
    assert results[0][2] == results[1][2]
    assert why_incomparable(one.spec, Workload(), two.spec, Workload()) == "gives another number of logits"


@pytest.mark.parametrize(
    ("given", "classes", "expected"),
    [
        (None, [], ["0", "1"]),
        (None, ["-1", "1"], ["-1", "1"]),
        (None, ["1", "2"], ["1", "2"]),
        (None, ["cat", "dog"], ["cat", "dog"]),
        (["Cat"], ["cat", "dog"], ["dog", "cat"]),
        (["cat"], [], ["not cat", "cat"]),
        (["dog", "cat"], ["cat", "dog"], ["dog", "cat"]),
    ],
)
def test_one_logit_has_two_labels_and_keeps_its_head(binary, given, classes, expected):
    spec = load(binary, classes, labels=given).spec
    assert (spec.labels, spec.architecture.heads) == (expected, {"4": 1})


def test_a_wrong_guess_at_the_positive_class_is_caught(binary, tmp_path):
    folder = write_images(tmp_path / "swapped", {"cat": LIGHT, "dog": DARK})
    assert printed_labels(binary, folder) == ["dog", "cat"]


def test_an_earlier_bundle_with_one_label_for_its_logit_is_scored_and_contested(binary, tmp_path):
    teacher = export_onnx(load(binary, []))
    earlier = Bundle(teacher.model, teacher.spec.model_copy(update={"labels": ["0"]}), teacher.onnx)
    earlier.save(tmp_path / "bundle")
    assert evaluate_stored(tmp_path / "bundle", {"data.path": str(tmp_path / "data")}).per_class == {"0": 1, "1": 1}
    assert why_incomparable(earlier.spec, Workload(), teacher.spec, Workload()) is None


def test_a_whole_run_ships_one_logit_and_enters_no_autocast_when_that_is_off(binary, tmp_path, monkeypatch):
    entered, enter = [], torch.autocast.__enter__
    monkeypatch.setattr(inference, "cpu_features", lambda: {"avx512_bf16"})
    monkeypatch.setattr(
        torch.autocast, "__enter__", lambda x: (enter(x), entered.append(torch.is_autocast_enabled("cpu")))
    )
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    replace_stage(monkeypatch, "survey_precisions", lambda *_: Frontier(full=PrecisionPlan(name="fp32")))
    replace_stage(monkeypatch, "choose_precision", lambda *_: PrecisionPlan(name="int8"))
    settings = BRIEF | {f"model.{key}": value for key, value in binary.items()} | {"model.pretrained": True}
    settings |= {f"{loop}.mixed_precision": "off" for loop in LOOPS} | {"probes.enabled": False, "device": "cpu"}
    settings["form.kinds"] = ["rank"]
    settings = {key: value for key, value in settings.items() if key == "probes.enabled" or "probes" not in key}
    result = compress(binary["id"], tmp_path / "data", speedup=1.5, precision="int8", settings=settings)
    assert entered
    assert not any(entered)
    assert result.model[4].in_features < 32
    assert result.report.student.per_class == {"0": 1, "1": 1}
    images = np.stack([np.zeros((3, 32, 32), np.float32), np.ones((3, 32, 32), np.float32)])
    assert (
        onnxruntime.InferenceSession(result.onnx, providers=["CPUExecutionProvider"]).run(None, {IMAGES: images})[0] > 0
    ).tolist() == [[False], [True]]


@pytest.mark.parametrize("loop", [*LOOPS, None])
def test_off_in_any_loop_holds_outside_the_loops(binary, tmp_path, loop):
    base = {"model": binary, "data": {"path": str(tmp_path / "data")}, "target": {"speedup": 2}}
    _, data, _ = stages.fingerprint(make_recipe(base, {f"{loop}.mixed_precision": "off"} if loop else {}))
    assert data.mixed_precision == ("off" if loop else "auto")


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_text_model_with_one_output_needs_a_sign_that_it_classifies(tmp_path, problem):
    model = save_text_model(tmp_path, "bert", id2label={0: "LABEL_0"}, problem_type=problem)
    with pytest.raises(InputError, match=r"reranker.*model\.labels"):
        load_model(tmp_path, [])
    assert load_model(tmp_path, [], labels=["bad", "good"])[0].spec.labels == ["bad", "good"]
    teacher, untaught = load_model(tmp_path, ["bad", "good"], image_size=LENGTH)
    assert not untaught
    split = make_data(write_reviews(tmp_path / "reviews.csv", 40), task="text-classification").train
    (batch,) = open_reader(split, teacher.spec, torch.device("cpu")).batches()
    logits = model(**batch.inputs.tensors).logits[:, 0]
    expected = nn.functional.binary_cross_entropy_with_logits(logits, batch.targets.float()).item()
    assert evaluate(teacher, export_onnx(teacher), split, "cpu").student.cross_entropy == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("problem", "outputs"), [("regression", 1), ("regression", 2), ("multi_label_classification", 2)]
)
def test_scores_and_several_labels_are_not_taken_for_classes(tmp_path, problem, outputs):
    save_text_model(tmp_path, "bert", id2label=dict(enumerate("ab"[:outputs])), problem_type=problem)
    with pytest.raises(InputError, match=f"Its model.task is text-{problem[:5]}"):
        load_model(tmp_path, ["a", "b"], labels=["a", "b"], task="text-classification")


@pytest.mark.parametrize(
    ("ending", "one"), [("Sigmoid", False), ("Hardsigmoid", False), ("Sigmoid", True), ("Tanh", True)]
)
def test_outputs_that_are_no_logits_are_refused(tmp_path, ending, one):
    with pytest.raises(InputError, match=f"ends in a {ending.lower()}"):
        load(write_net(tmp_path, [DARK, LIGHT], one, ending=ending), [])


def test_features_are_not_taken_for_logits():
    settings = {"pretrained": False, "args": {"num_classes": 0}, "task": "image-classification"}
    with pytest.raises(InputError, match="no classifier"):
        load_model("mobilenetv3_small_050", [], image_size=32, **settings)


@pytest.mark.parametrize("labels", [None, ["ham", "spam"], ["-1", "1"]])
@pytest.mark.parametrize("task", ["image-classification", "text-classification"])
def test_minus_one_and_one_are_the_two_outputs(labels, task):
    assert TASKS[task].vocabulary(labels, 2, True).match(["-1", "1"]) == {"-1": 0, "1": 1}
    assert TASKS[task].vocabulary(["1", "-1"], 2, True).match(["+1", "-1"]) == {"+1": 0, "-1": 1}
    assert TASKS[task].vocabulary(None, 3, True).match(["-1", "0", "1"]) == {"0": 0, "1": 1}


def test_names_match_in_any_case_and_unicode_form():
    decomposed = unicodedata.normalize("NFD", "CAFÉ")
    vocabulary = TASKS["text-classification"].vocabulary(["straße", "café"], 2, True)
    assert vocabulary.match([decomposed, "STRASSE"]) == {decomposed: 1, "STRASSE": 0}


@pytest.mark.parametrize("order", [sorted(range(11), key=str), [0, 1, 2, 7, 4, 5, 6, 3, 8, 9, 10]])
def test_classes_in_another_order_stop_the_run_and_the_printed_labels_mend_it(tmp_path, order):
    folder = write_images(tmp_path / "data", {str(number): PALETTE[number] for number in range(11)}, count=10)
    model = write_net(tmp_path, [PALETTE[number] for number in order])
    labels = printed_labels(model, folder)
    assert labels == list(map(str, order))
    assert checked(model, folder, labels=labels) == 1


@pytest.mark.parametrize(("classes", "each", "skill"), [(1000, 1, 0.7), (1000, 5, 0.3), (11, 32, 0.1), (2, 8, 0.6)])
def test_an_honest_teachers_mistakes_are_no_other_order(classes, each, skill):
    rng = np.random.default_rng(0)
    twins = np.eye(classes)[np.minimum(np.arange(classes) ^ 1, classes - 1)]
    chances = skill * np.eye(classes) + 0.8 * min(skill, 1 - skill) * twins
    chances += (1 - chances.sum(1, keepdims=True)) / classes
    for _ in range(3 if classes > 100 else 50):
        counts = rng.multinomial(each, chances)
        assert not ((moves := better_outputs(counts)) and is_significant(counts, moves, classes))


def test_a_constant_teacher_is_stopped_with_labels_and_warned_of_without(tmp_path, messages):
    model = write_net(tmp_path, [DARK, LIGHT, PALETTE[1]])
    folder = write_images(tmp_path / "data", {"0": DARK, "2": DARK})
    with pytest.raises(InputError, match="answers 0 to every sample"):
        checked(model, folder, keep_all=True)
    checked(model, folder / "0")
    assert "agreement with it shows nothing" in messages.text


def test_a_rare_class_runs_even_if_its_one_held_out_sample_is_missed(binary, tmp_path, messages):
    for split, colour, count in (("train", LIGHT, 3), ("val", DARK, 1), ("test", LIGHT, 1)):
        write_images(tmp_path / "rare" / split, {"0": DARK}, count=19, seed=len(split))
        write_images(tmp_path / "rare" / split, {"1": colour}, count=count, seed=10 + len(split))
    assert checked(binary, tmp_path / "rare") == 0.95
    assert "Always answering 0 scores as well" in messages.text


def test_one_class_is_refused_or_warned_of(binary, messages):
    with pytest.raises(InputError, match="one class"):
        load(binary, ["1"])
    assert load(binary, ["1"], keep_all=True).spec.labels == ["0", "1"]
    assert "shows no damage to any other" in messages.text
