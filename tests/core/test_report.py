import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from slimgate.core import InputError, Withheld, compress, load
from slimgate.core.config.recipe import PruningConfig, Target, Workload
from slimgate.core.measure.benchmark import benchmark
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.timer import Comparison
from slimgate.core.models.bundle import Bundle
from slimgate.core.reports.output import check_output, read_report
from slimgate.core.reports.report_page import render_report
from slimgate.core.reports.verdict import build_report
from slimgate.core.run import stages
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form
from tests.machine import Machine
from tests.shipped import colour_reader, make_report
from tests.simulated import simulate_timer
from tests.support import ARCHITECTURES, BRIEF, IMAGE_TASK, make_data, profile_by_macs, replace_stage, same_weights

TINY = BRIEF | {"model.args": ARCHITECTURES["basic"][1], "workload.batch_size": 8}


def test_scores_match_a_hand_count():
    student = torch.tensor([[6.0, 5, 4, 3, 2, 1]]).repeat(4, 1)
    teacher = torch.eye(6)[[0, 0, 4, 5]]
    truth = torch.tensor([0, 1, 4, 5])
    result = IMAGE_TASK.score(
        [(student[part], teacher[part], truth[part]) for part in (slice(1), slice(1, 4))], list("abcdef")
    )
    assert (result.student.accuracy, result.student.top5, result.teacher.accuracy) == (0.25, 0.75, 0.75)
    assert result.student.per_class == {"a": 1, "b": 0, "e": 0, "f": 0}
    assert (result.agreement, result.drop) == (0.5, 50)
    assert IMAGE_TASK.score([(student, torch.eye(6)[[0, 0, 0, 5]], None)], list("abcdef")).drop == 25


def test_only_a_loss_beyond_chance_is_listed_and_by_its_name():
    labels = ["n02085620", *map(str, range(1, 200))]
    truth = torch.tensor([0] * 40 + list(range(1, 200)))
    answers = truth.clone()
    answers[:20] = answers[45:55] = 199  # Half of a large class is lost, and the only photo of ten others.
    result = IMAGE_TASK.score([(torch.eye(200)[answers], torch.eye(200)[truth], truth)], labels)
    assert [tuple(dict(x).values()) for x in result.class_losses] == [("Chihuahua (n02085620)", 40, 1, 0.5)]


def test_the_samples_that_differ_most_are_shown_with_both_answers(images):
    reporting = make_data(images).holdout
    found = evaluate(replace(colour_reader(3), onnx=None), colour_reader(2), reporting, "cpu").disagreements
    assert [(x.sample[:4], x.label, x.teacher[:4], "red" in x.student) for x in found] == [
        ("red/", "red", "red,", False)
    ] * 6
    assert found[0].divergence > found[-1].divergence
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(found[0].thumbnail)))).mean((0, 1)).argmax() == 0
    page = render_report(make_report(disagreements=[found[0].model_copy(update={"text": "<script>"})]))
    assert ("&lt;script&gt;" in page, "<script>" in page, found[0].sample in page) == (True, False, True)


def test_a_graph_has_one_speed_up_in_a_report(teacher, fixed_profile, monkeypatch):
    timings = iter([Comparison(np.full((1, 3), speedup), np.ones((1, 3))) for speedup in (4.0, 2.79)])
    monkeypatch.setattr("slimgate.core.measure.benchmark.time_against", lambda *_, **__: next(timings))
    evaluation = IMAGE_TASK.score([(torch.eye(3), torch.eye(3), None)], [])
    plan = PrecisionPlan(name="int8", alone=evaluation.as_shortcut("int8 alone", 3.17))
    timing = benchmark(teacher, student := teacher.formed(Form(image_size=24)), plan, Workload(), 3)
    report = build_report(Target(speedup=2), student, plan, timing, timing, evaluation, {}, None, None)
    assert (report.speedup, report.precision_speedup, report.shortcuts[0].speedup) == (4, 2.79, 2.79)


def test_files_that_are_not_ours_are_never_overwritten(tmp_path):
    (tmp_path / "model.onnx").write_text("precious")
    with pytest.raises(InputError, match="not from slimgate"):
        check_output(tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        check_output(tmp_path / "model.onnx" / "inside")


@pytest.fixture
def fixed_profile(monkeypatch):
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    simulate_timer(monkeypatch.setattr)


@pytest.mark.parametrize(("teacher_ms", "busy"), [(1.1, False), (1.6, True)])
def test_a_miss_says_when_the_machine_was_slower_than_in_the_profile(
    teacher, fixed_profile, monkeypatch, teacher_ms, busy
):
    timed = Comparison(np.full((1, 3), teacher_ms), np.full((1, 3), 1.0))
    monkeypatch.setattr("slimgate.core.measure.benchmark.time_against", lambda *_, **__: timed)
    plan = PrecisionPlan(name="fp32")
    profile = profile_by_macs(teacher, Workload(), plan, None, PruningConfig())
    timing, evaluation = (
        benchmark(teacher, teacher, plan, Workload(), 3),
        IMAGE_TASK.score([(torch.eye(3), torch.eye(3), None)], []),
    )
    (miss,) = build_report(Target(speedup=2), teacher, plan, timing, timing, evaluation, {}, profile, None).missed
    assert ("seems busy" in miss) == busy


@pytest.mark.parametrize(("waited", "busy"), [(0.05, False), (0.5, True)])
def test_a_target_that_is_met_says_when_its_timing_shared_a_core(teacher, fixed_profile, monkeypatch, waited, busy):
    timed = Comparison(np.full((1, 3), 3.0), np.full((1, 3), 1.0), waited)
    monkeypatch.setattr("slimgate.core.measure.benchmark.time_against", lambda *_, **__: timed)
    plan, evaluation = PrecisionPlan(name="fp32"), IMAGE_TASK.score([(torch.eye(3), torch.eye(3), None)], [])
    timing = benchmark(teacher, teacher, plan, Workload(), 3)
    report = build_report(Target(latency_ms=2), teacher, plan, timing, timing, evaluation, {}, None, None)
    assert report.target_met
    assert ("50% of the timed calls waited" in str(report.timing_warning)) == busy
    assert ("The machine was busy" in render_report(report)) == busy


def run(images, out=None, target=None, **settings):
    settings = TINY | {"probes.enabled": False} | settings
    return compress("resnet18", images, precision="fp32", out=out, settings=settings, **target or {"speedup": 2})


@pytest.mark.slow
def test_without_probes_the_same_seed_gives_the_same_weights(images, fixed_profile, tmp_path):
    first, second, other = run(images, tmp_path), run(images), run(images, seed=1)
    assert same_weights(first.model, second.model)
    assert first.onnx == second.onnx == (tmp_path / "model.onnx").read_bytes()
    assert not same_weights(first.model, other.model)
    assert same_weights(load(tmp_path), first.model)


def test_the_verdict_is_on_the_final_file(images, fixed_profile, tmp_path, monkeypatch):
    def export_onnx(teacher, model, data, precision, config, device, *options):
        with torch.no_grad():
            model.model.fc.bias[0] = 1e4
        return stages.export_onnx(teacher, Bundle(model.model, model.spec), data, precision, config, device, *options)

    replace_stage(monkeypatch, "export_onnx", export_onnx)
    (tmp_path / "notes.txt").write_text("mine")
    # With no smaller image to fall back on.
    report = run(images, tmp_path, {"speedup": 2, "max_drop": 5}, **{"form.kinds": []}).report
    assert report.student.accuracy == pytest.approx(1 / 3)
    assert not report.target_met
    assert "quality dropped" in report.missed[-1]
    assert json.loads((tmp_path / "report.json").read_text())["target_met"] is False
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_a_quality_limit_alone_finds_a_smaller_model_inside_it(images, fixed_profile):
    report = run(images, target={"max_drop": 10}).report
    assert "choose_target" in report.steps
    assert report.target_met
    assert report.student.macs < 0.7 * report.teacher.macs


def test_a_speedup_of_one_ships_the_teacher_and_needs_no_labels(images, fixed_profile):
    report = run(images / "red", target={"speedup": 1}).report
    assert report.target_met
    assert report.student.parameters == report.teacher.parameters
    assert (report.origin.teacher, report.origin.data) == ("resnet18", str(images / "red"))
    assert (report.origin.summary, sum(report.origin.samples.values())) == (
        "slimgate exported the teacher as it is.",
        40,
    )
    assert (report.teacher.accuracy, report.student.accuracy, report.agreement) == (None, None, 1)


def test_training_that_was_undone_is_not_told_as_done(images, fixed_profile, monkeypatch):
    # The smaller image alone is all but the same model, and could ship in the student's place by a tie.
    monkeypatch.setattr("slimgate.core.run.picking._promising", lambda *_: [])
    harmful = {"finetune.learning_rate": 0.03, "finetune.steps": 2}
    report = run(images, **harmful).report
    assert [x.was_undone for x in report.history if x.name == "fine-tune"] == [True]
    assert report.origin.summary.startswith("slimgate shrank the images")
    assert "trained" not in report.origin.summary


def test_a_withheld_verdict_raises_and_keeps_the_trained_model(images, fixed_profile, tmp_path, monkeypatch):
    def time_against(baseline, candidate, *_, **__):
        if (tmp_path / "cut was timed").exists():
            raise Withheld("The timing is withheld.")
        (tmp_path / "cut was timed").touch()
        return Machine().compare(3)

    monkeypatch.setattr("slimgate.core.measure.benchmark.time_against", time_against)
    with pytest.raises(Withheld):
        run(images, tmp_path)
    assert load(tmp_path)(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
    assert not (tmp_path / "report.json").exists()


def test_a_report_with_keys_of_a_later_release_is_read(tmp_path):
    report = make_report()
    content = report.model_dump(mode="json") | {"energy": "low"}
    content["student"]["joules"] = content["workload"]["watts"] = 95
    (tmp_path / "report.json").write_text(json.dumps(content))
    assert (read_report(tmp_path), content["format_version"]) == (report, 1)
