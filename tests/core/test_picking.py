"""The cheapest model that is good enough ships, and no run ends with a miss while it holds a pass."""

import numpy as np
import onnxruntime
import pytest
import torch

from slimgate.core import compress, load
from slimgate.core.measure.timer import Comparison
from slimgate.core.precision.shipping import ship
from slimgate.core.reports.pick import Decision, Pick
from slimgate.core.reports.report_page import render_report
from slimgate.core.run.stages import kd_finetune
from tests.own_modules import fit, rows, table
from tests.simulated import simulate_timer
from tests.support import profile_by_macs, replace_stage, same_weights
from tests.tasks import GATED

UNTIMED = {"probes.enabled": False}


@pytest.fixture
def int8_gain(monkeypatch):
    """Latency follows the number of weights, and int8 is faster by the factor in this list."""
    gain = [5.0]

    def time_against(baseline, candidate, *_, **__):
        teacher_ms, ms = (sum(x.numel() for x in y.model.parameters()) for y in (baseline, candidate))
        ms /= gain[0] if candidate.precision == "int8" else 1
        return Comparison(np.ones((1, 3)), np.full((1, 3), ms / teacher_ms))

    simulate_timer(monkeypatch.setattr, time_against)
    monkeypatch.setattr("slimgate.core.precision.survey.rank_sensitivity", lambda *_: [])
    return gain


@pytest.fixture
def pruning_in_fp32(monkeypatch, int8_gain):
    """int8 seems too harmful to be chosen, so the run prunes in fp32 and int8 is only a rival."""
    for question in ("is_negligible", "may_be_negligible"):
        monkeypatch.setattr(f"slimgate.core.models.scores.Evaluation.{question}", False)
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    return UNTIMED | {"quantize.kl_per_doubling": 1e-12}


@torch.no_grad()
def halve(model):
    for parameter in model.parameters():
        parameter.mul_(0.5)


def harm_the_student(monkeypatch):
    def finetune(teacher, pruned, *rest):
        student, journal = kd_finetune(teacher, pruned, *rest)
        halve(student.model)
        return student, journal

    replace_stage(monkeypatch, "kd_finetune", finetune)


def run(settings, out=None, **target):
    return compress(table(), rows(1000), **target, metric=fit, settings=GATED | settings, out=out)


def test_a_precision_that_is_enough_ships_with_no_search_whatever_the_price(int8_gain, monkeypatch):
    monkeypatch.setattr("slimgate.core.run.cut_stages.Planner", None)
    monkeypatch.setattr("slimgate.core.measure.latency_profile.fit_cost_model", None)
    result = run({"quantize.kl_per_doubling": 1e-12}, speedup=4.9)
    assert (result.report.precision, result.report.target_met, result.report.warnings[:-1]) == ("int8", True, [])
    assert same_weights(result.model, table())


def test_a_candidate_replaces_a_worse_student_and_the_report_describes_it(pruning_in_fp32, monkeypatch, tmp_path):
    harm_the_student(monkeypatch)
    result, (numbers, kind, prices) = run(pruning_in_fp32, tmp_path, speedup=1.1), rows()
    report = result.report
    assert (report.precision, report.student.parameters) == ("int8", report.teacher.parameters)
    assert (report.speedup, report.precision_speedup) == pytest.approx((5, 5))
    assert same_weights(result.model, table())
    assert same_weights(load(tmp_path, architecture=table()), table())
    assert "was the worse one on held-out data. So what ships is int8 alone" in report.shortcut_warning
    assert [step.name for step in report.history] == ["export"]
    assert report.history[0].after.score == pytest.approx(report.shortcuts[0].score)

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (served,) = session.run(["price"], {"numbers": numbers.numpy(), "kind": kind.numpy()})
    assert fit({"price": torch.from_numpy(served)}, prices) > report.teacher.score - 5


def test_a_precision_that_just_missed_in_the_survey_is_tried_if_the_benchmark_finds_it_fast_enough(
    int8_gain, monkeypatch
):
    def finetune(teacher, pruned, *rest):
        halve((student := pruned.with_model(pruned.working_copy(torch.device("cpu")))).model)
        int8_gain[0] = 1.7
        return student, kd_finetune(teacher, pruned, *rest)[1]

    replace_stage(monkeypatch, "kd_finetune", finetune)
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    int8_gain[0] = 1.5
    report = run(UNTIMED, speedup=1.6).report
    assert report.target_met and "So what ships is int8 alone" in report.shortcut_warning


def test_a_student_that_is_better_than_its_rival_ships(pruning_in_fp32, monkeypatch):
    def ship_harmed(model, *rest):
        harmed = model.with_model(model.working_copy(torch.device("cpu")))
        halve(harmed.model)
        return ship(harmed, *rest)

    monkeypatch.setattr("slimgate.core.precision.survey.ship", ship_harmed)
    report = run(pruning_in_fp32, speedup=1.1).report
    assert (report.precision, report.shortcut_warning) == ("fp32", None)
    assert report.student.parameters < report.teacher.parameters
    assert report.shortcuts[0].speedup == pytest.approx(5)


def test_a_limit_alone_falls_back_on_the_fastest_cut_that_passes(int8_gain, monkeypatch):
    int8_gain[0] = 1
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    harm_the_student(monkeypatch)
    report = run(UNTIMED, max_drop=5).report
    assert report.target_met
    assert "missed the target: the quality dropped" in report.shortcut_warning
    assert report.speedup > 1.2
    # It was built again from its recipe, and is the very model that was measured.
    (measured,) = [x for x in report.shortcuts if f"what ships is {x.name}," in report.shortcut_warning]
    assert measured.speedup == pytest.approx(report.speedup)
    assert report.drop < 5


def test_a_true_miss_says_what_was_reachable(pruning_in_fp32, int8_gain, monkeypatch):
    int8_gain[0] = 1
    harm_the_student(monkeypatch)
    report = run(pruning_in_fp32, speedup=1.5, max_drop=1).report
    assert not report.target_met
    accepted = float(report.advice.split("`--max-drop ")[1].partition("`")[0])
    assert report.drop <= accepted < report.drop + 0.1
    assert "<code>--max-drop 1</code> with no other target" in render_report(report)


def test_a_model_with_zeros_is_never_replaced(pruning_in_fp32, monkeypatch):
    harm_the_student(monkeypatch)
    report = run(pruning_in_fp32 | {"sparsity.zeros": 0.5}, speedup=1.1).report
    assert report.precision == "fp32"
    assert report.student.zeros > 0.3


def test_the_student_is_not_stored_a_second_time(tmp_path):
    Pick(Decision(shortcuts=[])).save(tmp_path)
    assert Pick.open(tmp_path) == Pick(Decision(shortcuts=[]))
    assert [path.name for path in tmp_path.iterdir()] == ["decision.json"]
