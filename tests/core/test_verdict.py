"""What the data can show about a drop, and the settings that do nothing."""

import numpy as np
import pytest
import torch

from slimgate.core.base.journal import Shortcut
from slimgate.core.config.recipe import Target, Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.measure.benchmark import benchmark
from slimgate.core.models.bundle import State, Transformation
from slimgate.core.reports.report import side_by_side
from slimgate.core.reports.report_page import render_report
from slimgate.core.reports.verdict import build_report, lost_to_shortcut
from slimgate.core.run import stages
from slimgate.core.runtimes.quantize import PrecisionPlan
from tests.machine import Machine
from tests.shipped import make_report
from tests.support import ARCHITECTURES, IMAGE_TASK


def scored(student, teacher, truth=None):
    student, teacher = (torch.eye(3)[torch.tensor(answers)] for answers in (student, teacher))
    return IMAGE_TASK.score([(student, teacher, None if truth is None else torch.tensor(truth))], list("abc"))


@pytest.fixture
def verdict(teacher, monkeypatch):
    monkeypatch.setattr("slimgate.core.measure.benchmark.time_against", lambda *_, **__: Machine().compare(3))
    plan = PrecisionPlan(name="fp32")
    timing = benchmark(teacher, teacher, plan, Workload(), 3)
    return lambda target, *answers: build_report(
        target, teacher, plan, timing, timing, scored(*answers), {}, None, None
    )


@pytest.mark.parametrize("figure", ["score", "accuracy", "agreement"])
@pytest.mark.parametrize(
    ("speedup", "points", "kl", "wins"),
    [(3, 80, 0.1, True), (1.6, 80, 0.1, True), (1.4, 80, 0.1, False), (3, 70.5, 0.1, False), (3, 80, 0.9, False)],
)
def test_a_shortcut_that_meets_the_target_and_keeps_more_is_named(verdict, figure, speedup, points, kl, wins):
    def quality(points):
        return {"agreement": 0.5, figure: points if figure == "score" else points / 100}

    student = State(parameters=1, size_bytes=1, median_ms=1, kl=0.5, **quality(70))
    found = {
        "history": [Transformation(name="cut", before=student, after=student)],
        "shortcuts": [Shortcut(name="int8 alone", speedup=speedup, kl=kl, **quality(points))],
    }
    report = verdict(Target(speedup=1.5), [0, 1] * 20, [0, 1] * 20).model_copy(update=found)
    warning = (
        f"A shortcut beats this student: int8 alone runs at {speedup:.2f}× and keeps 80.0 points "
        "on held-out data, where the student keeps 70.0 at 2.00×."
    )
    assert lost_to_shortcut(report) == (warning if wins else None)
    assert warning in render_report(report.model_copy(update={"shortcut_warning": warning}))


@pytest.mark.parametrize(
    ("milliseconds", "shown"), [(0.60249, "0.602 ms"), (33.64, "33.6 ms"), (999.7, "1000 ms"), (1034.2, "1034 ms")]
)
def test_a_latency_is_shown_without_an_exponent(milliseconds, shown):
    model = make_report().student.model_copy(update={"median_ms": milliseconds})
    assert dict(side_by_side(model))["latency, median"] == shown


def test_the_interval_of_disagreement_is_wilsons():
    assert scored([0, 1] * 45 + [2] * 10, [0, 1] * 50).drop_interval == pytest.approx((5.52, 17.44), abs=0.01)


@pytest.mark.parametrize(("samples", "lost", "won"), [(40, 0.02, 0), (200, 0.05, 0.03), (500, 0.2, 0.1)])
def test_the_interval_holds_the_true_drop_19_times_in_20(samples, lost, won):
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        outcome = rng.choice(3, samples, p=[lost, won, 1 - lost - won])
        low, high = scored((outcome == 0) * 1, (outcome == 1) * 1, [0] * samples).drop_interval
        held.append(low <= 100 * (lost - won) <= high)
    assert np.mean(held) >= 0.92


@pytest.mark.parametrize(
    ("answers", "why"),
    [
        (([0] * 500, [0] * 500), "constant answer"),
        (([0] * 500, [0] * 497 + [1] * 3), "constant answer"),
        (([0, 0, 0, 1] * 99, [0, 0, 0, 1] * 99, [0] * 396), "one class"),
        (([0, 1] * 99, [0, 1] * 99, [1, 0] * 99), "top-1 is only 0.0%"),
        (([0, 1, 2], [0, 1, 2], [0, 1, 2]), "only 3 samples"),
    ],
)
def test_a_limit_that_could_not_fail_is_not_met(verdict, answers, why):
    (miss,) = verdict(Target(max_drop=1), *answers).missed
    assert why in miss


def test_a_rare_class_that_the_student_keeps_is_no_blind_spot(verdict):
    report = verdict(Target(max_drop=1), *[[0] * 990 + [1] * 10] * 3)
    assert (report.target_met, report.quality_warning) == (True, None)


def test_data_that_is_too_small_to_show_the_limit_says_so(verdict):
    report = verdict(Target(max_drop=1), *[[0, 1] * 50] * 3)
    assert report.target_met
    assert "too few to show that the limit of 1 holds: the drop may be as much as 3.70" in render_report(report)
    assert "0.00 points (95% interval -3.70 to 3.70)" in render_report(report)


@pytest.mark.parametrize(
    ("kind", "settings", "idle"),
    [
        ("basic", {"precision": "fp32", "quantize.samples": 8}, ["quantize.samples"]),
        ("basic", {"workload.runtime": "pytorch", "quantize.kl_per_doubling": 1}, ["quantize.kl_per_doubling"]),
        ("basic", {"finetune.features": 0, "finetune.feature_loss": "kl"}, ["finetune.feature_loss"]),
        ("vit", {"finetune.batchnorm": "recalibrate"}, ["finetune.batchnorm"]),
        ("basic", {"finetune.steps": 0, "finetune.whiten": False}, ["finetune.whiten"]),
        ("basic", {"probes.enabled": False, "probes.every": 3, "probes.margin": 0.1}, ["probes.every"]),
        ("basic", {"finetune.batchnorm": "recalibrate", "quantize.samples": 8, "finetune.feature_loss": "kl"}, []),
    ],
)
def test_a_setting_that_does_nothing_gets_a_warning(images, messages, kind, settings, idle):
    name, args = ARCHITECTURES[kind]
    base = {"model": {"id": name, "args": args, "pretrained": False}, "data": {"path": str(images)}}
    stages.fingerprint(make_recipe(base, {"target.speedup": 2} | settings))
    assert [line.split()[0] for line in messages.messages if "has no effect" in line] == idle
