"""Against a clock that only the test moves."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from slimgate.core import InputError, Withheld, compress
from slimgate.core.base.clock import Clock
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.recipe import Target, Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.timer import Comparison
from slimgate.core.run import time_budget
from slimgate.core.run.time_budget import Speed, plan_effort
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.training.distill import Distillation, finetune
from tests.simulated import simulate_timer
from tests.support import ARCHITECTURES, BRIEF, make_data, make_limits

FP32 = PrecisionPlan(name="fp32")
USUAL = {"model.id": "resnet18", "data.path": "images", "target.speedup": 2}


@pytest.fixture(autouse=True)
def now(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("slimgate.core.base.clock.time", SimpleNamespace(time=lambda: now.seconds))
    return now


def budgeted(images, budget, **clock):
    return make_data(images).model_copy(update={"clock": Clock(budget=budget, **{"started": 0} | clock)})


@pytest.mark.parametrize(("text", "seconds"), [("20m", 1200), ("1.5 h", 5400), ("90s", 90), ("5min", 300), (45, 45)])
def test_a_budget_is_read_with_its_unit(text, seconds):
    assert make_recipe({}, USUAL | {"time_budget": text}).time_budget == seconds


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"time_budget": "soon"}, "such as 90s, 20m or 1.5h"),
        ({"time_budget": "0m"}, "greater than 0"),
        ({"time_budget": "5m", "effort": 2}, "effort cannot be set beside it"),
        ({"time_budget": "5m", "finetune.steps": 9}, "finetune.steps cannot be set beside it"),
    ],
)
def test_a_budget_that_cannot_hold_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        make_recipe({}, USUAL | settings)


def test_runs_with_any_budget_or_none_share_the_cache(images):
    digests = {budgeted(images, 60).digest, budgeted(images, 90, started=9, reserved=5).digest}
    assert digests == {make_data(images).digest}


def plan(teacher, images, budget, precision=FP32):
    data = budgeted(images, budget)
    return plan_effort(teacher, data, data.holdout, Workload(), Target(speedup=2), precision)


def test_the_search_shrinks_with_the_budget_and_only_too_little_for_a_verdict_is_refused(teacher, images, monkeypatch):
    monkeypatch.setattr(time_budget, "measure_speed", lambda *_: Speed(forward=0.01, export=1, call=0.02, scoring=20))
    assert [plan(teacher, images, 60 * minutes)[0].effort for minutes in (4, 9, 60)] == [0.25, 1, 1]
    data, precision = plan(teacher, images, 600)
    assert data.clock.reserved == pytest.approx(30 + 20 + 1.5 * (20 + 240 * 0.02))
    assert not data.shortcuts_only and not precision.is_enough

    data, precision = plan(teacher, images, 60)
    assert data.shortcuts_only and precision.is_enough
    assert not plan(teacher, images, 60, FP32.model_copy(update={"is_enough": True}))[0].shortcuts_only
    with pytest.raises(InputError, match=r"budget is 0.5 min, .* needs over 0\.6 to be scored and timed"):
        plan(teacher, images, 30)

    # On a busy machine the same command may work later, unless even an idle one would be too slow.
    monkeypatch.setattr(time_budget, "free_share", lambda: 0.5)
    with pytest.raises(Withheld, match="leaves this run 50% of its cores"):
        plan(teacher, images, 30)
    with pytest.raises(InputError, match="needs over"):
        plan(teacher, images, 10)


def test_a_ratio_or_zeros_are_never_cut_without_the_time_to_recover(teacher, images, monkeypatch):
    monkeypatch.setattr(time_budget, "measure_speed", lambda *_: Speed(forward=0.01, export=1, call=0.02, scoring=20))
    data = budgeted(images, 60)
    for precision in (FP32, FP32.model_copy(update={"is_enough": True})):
        with pytest.raises(InputError, match=r"about \d min here\. Give it that, or leave out plain\.ratio"):
            plan_effort(teacher, data, data.holdout, Workload(), Target(speedup=2), precision, allows_shortcuts=False)


@pytest.mark.parametrize(("reading", "efforts"), [(0.0005, [1, 1]), (0.009, [0.25, 1])])
def test_on_a_gpu_the_effort_counts_its_larger_amounts_and_the_decoding(reading, efforts, teacher, images, monkeypatch):
    speed = Speed(forward=0.0002, export=1, call=0.001, scoring=5, reading=reading)
    monkeypatch.setattr(time_budget, "measure_speed", lambda *_: speed)
    monkeypatch.setattr("slimgate.core.feeding.feed.pick_device", lambda _: torch.device("cuda"))
    assert [plan(teacher, images, 60 * minutes)[0].effort for minutes in (3, 20)] == efforts


def test_workers_shorten_the_scoring_that_time_is_kept_for(teacher, feed, monkeypatch):
    monkeypatch.setattr(time_budget, "_seconds", lambda work, calls=2: 1.0)
    monkeypatch.setattr(time_budget, "time_against", lambda *_: SimpleNamespace(baseline=torch.ones(1)))
    splits = (feed.data.holdout.model_copy(update={"workers": workers}) for workers in (0, 4))
    speeds = [time_budget.measure_speed(teacher, feed, split, Workload()) for split in splits]
    assert [(speed.scoring, speed.reading) for speed in speeds] == [(2, 0), (1.25, 0)]


@pytest.mark.parametrize(("budget", "steps"), [(2100, 20), (4100, 30), (150, 4)])
def test_the_finetune_ends_when_its_time_does_though_the_machine_slows(
    budget, steps, teacher, images, now, monkeypatch, messages
):
    end_step = Distillation.end_step

    def timed(self, step):
        now.seconds += 100 if step < 20 else 200
        return end_step(self, step)

    monkeypatch.setattr(Distillation, "end_step", timed)
    student = teacher.pruned(make_limits(teacher, min_keep=0.7).smallest_plan())
    feed = Feed(budgeted(images, budget, reserved=50), teacher)
    _, journal = finetune(teacher, student, feed, FinetuneConfig(batch_size=2))
    assert journal.summary["steps"] == steps
    assert max(step for step, _ in journal.curves["holdout_loss"]) == steps
    assert ("no time to train" in messages.text) == (budget == 150)


def test_a_longer_budget_goes_on_from_the_last_step_of_a_shorter_one(teacher, images, now, monkeypatch, tmp_path):
    end_step, taken = Distillation.end_step, []

    def timed(self, step):
        now.seconds += 100
        taken.append(step)
        return end_step(self, step)

    monkeypatch.setattr(Distillation, "end_step", timed)
    student = teacher.pruned(make_limits(teacher, min_keep=0.7).smallest_plan())
    for budget in (650, 950):
        feed = Feed(budgeted(images, budget, started=now.seconds), teacher)
        finetune(teacher, student, feed, FinetuneConfig(batch_size=2), tmp_path / "state")
    assert taken == list(range(6 + 9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kinds", "is_shrunk"), [({"speedup": 1.5}, "auto", True), ({"speedup": 1.5}, [], False), ({}, [], False)]
)
def test_a_budget_with_no_room_for_a_search_ships_a_shortcut(target, kinds, is_shrunk, images, monkeypatch, messages):
    def time_by_pixels(baseline, candidate, *_, **__):
        return Comparison(np.ones((1, 3)), np.full((1, 3), ((candidate.spec.form.image_size or 32) / 32) ** 2))

    simulate_timer(monkeypatch.setattr, time_by_pixels)
    monkeypatch.setattr("slimgate.core.run.stages.time", SimpleNamespace(time=lambda: 0.0))
    monkeypatch.setattr(time_budget, "measure_speed", lambda *_: Speed(forward=1, export=1, call=0.02, scoring=1))
    for unaffordable in ("pruning.importance_cache.measure_importance", "training.distill.finetune"):
        monkeypatch.setattr(f"slimgate.core.{unaffordable}", None)

    settings = {key: value for key, value in BRIEF.items() if key.startswith(("model", "train_teacher", "workload"))}
    settings |= {"model.args": ARCHITECTURES["basic"][1], "time_budget": 60, "form.kinds": kinds}
    report = compress("resnet18", images, precision="fp32", settings=settings, **target or {"max_drop": 50}).report
    assert "only shortcuts are tried" in messages.text
    assert report.student.parameters == report.teacher.parameters
    assert (report.speedup >= 1.5, report.target_met) == (is_shrunk, is_shrunk or not target)
