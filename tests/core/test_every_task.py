"""Each task with a metric of its own, in the stages that its whole job in fp32 does not reach."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from slimgate.core.config.loops import FinetuneConfig, RefitConfig
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import ImportanceConfig, QuantizeConfig, Workload
from slimgate.core.feeding.feed import Feed
from slimgate.core.feeding.inference import held_out_logits
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.precision.sensitivity import rank_sensitivity
from slimgate.core.precision.shipping import ship
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.reports.contest import hold_contest
from slimgate.core.run import stages
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from tests import photos
from tests.core import test_answering, test_image_embedding, test_tagging, test_value_tasks
from tests.families import cut
from tests.second_device import SECOND, Generator, SecondDevice
from tests.support import write_images
from tests.tasks import open_run, write_jsonl
from tests.texts import LENGTH, save_embedder, save_text_model, write_pairs

pytestmark = pytest.mark.slow
KINDS = ["tagger", "answerer", "multi-label", "regressor", "prompted", "dinov2", "table", "signal", "detr", "unet"]


def write_subject(kind, folder):
    model, short = folder / "model", {"workload.sequence_length": LENGTH}
    if kind == "tagger":
        (folder / "tags.conll").write_text(test_tagging.as_conll(test_tagging.sentences(80)))
        return test_tagging.save_tagger(model), folder / "tags.conll", short
    if kind == "answerer":
        save_text_model(model, "distilbert", transformers.AutoModelForQuestionAnswering)
        rows = [row | {"answers": [row["context"]]} for row in test_answering.questions(80)]
        return model, write_jsonl(folder / "rows.jsonl", rows), short
    if kind in ("multi-label", "regressor"):
        problem = test_value_tasks.MULTI if kind == "multi-label" else test_value_tasks.REGRESSION
        data = test_value_tasks.write_texts(folder / "data", test_value_tasks.NAMES, list)
        taught = {"train_teacher.enabled": True, "train_teacher.steps": 100}  # A whole run refuses one at chance.
        return test_value_tasks.save_model(model, problem, test_value_tasks.NAMES), data, short | taught
    if kind == "prompted":
        save_embedder(model, general={"prompts": {"plain": "this is "}, "default_prompt_name": "plain"})
        return model, write_pairs(folder / "pairs.csv"), short
    if kind == "dinov2":
        test_image_embedding.save_backbone(model, kind)
        return model, write_images(folder / "data"), {"data.workers": 2}
    if kind in ("detr", "unet"):
        return photos.subject(kind, folder)
    if kind == "table":
        return "tests.own_modules:table", "tests.own_modules:rows", {"model.task": "tests.own_modules:Pricing"}
    return "tests.own_modules:Signal", "tests.core.test_any_module:signals", {"model.pretrained": False}


@pytest.fixture(scope="module", params=KINDS)
def subject(request, tmp_path_factory):
    model, data, settings = write_subject(request.param, tmp_path_factory.mktemp(request.param))
    teacher, _, training, reporting = open_run(model, data, **settings, effort=0.05, device="cpu")
    return teacher, cut(teacher, np.random.default_rng(0)), training, reporting


def test_int8_is_nearer_to_the_teacher_than_a_cut_and_the_contest_gains_what_the_cut_lost(subject):
    teacher, damaged, data, reporting = subject
    feed, damaged = Feed(data, teacher), export_onnx(damaged)
    plan = PrecisionPlan(name="int8", float_layers=rank_sensitivity(teacher, "int8", feed)[:1])
    rounded = evaluate(teacher, ship(teacher, plan, feed, QuantizeConfig(samples=32)), reporting, "cpu")
    lost, in_pytorch = (evaluate(teacher, damaged, reporting, "cpu", runtime) for runtime in ("onnxruntime", "pytorch"))
    assert 0 < rounded.kl < lost.kl / 3
    assert in_pytorch.kl == pytest.approx(lost.kl, rel=1e-2)
    contest = hold_contest(damaged, export_onnx(teacher), teacher, reporting, Workload(), 3)
    assert (contest.measure, contest.gain) == (lost.student.metric, pytest.approx(lost.drop, abs=1e-3))


def recover_on(device, subject):
    """The sites that were ranked, and the KL after a refit and two steps, all with the amounts of a CPU."""
    teacher, damaged, data, _ = subject
    held_out_logits.cache_clear()
    with mock.patch("slimgate.core.feeding.effort.GpuEffort.of", return_value=Feed(data, teacher).effort):
        placed = data.model_copy(update={"device": device, "mixed_precision": "off"})
        feed, loop = Feed(placed, teacher), FinetuneConfig(steps=2, batch_size=4, accumulation=2, mixed_precision="off")
        scores = score_units(teacher, feed, ImportanceConfig(samples=8))
        refitted = refit_layers(teacher, damaged, feed, RefitConfig(rounds=1, samples=32))
        journal = stages.kd_finetune(teacher, refitted, placed, loop, MaskedConfig())[1]
    held_out_logits.cache_clear()
    return set(scores), journal.summary["holdout_kl"]


def test_a_second_device_gives_what_the_cpu_does(subject, monkeypatch):
    sites, kl = recover_on("cpu", subject)
    monkeypatch.setattr(torch, "Generator", Generator)
    with SecondDevice() as mode:
        assert recover_on(str(SECOND), subject) == (sites, pytest.approx(kl, rel=0.05))
    assert mode.operations > 100
