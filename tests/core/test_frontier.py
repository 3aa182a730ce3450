"""The questions that targets ask of one list of candidates."""

from types import SimpleNamespace

import pytest
import torch

from slimgate.core.base.plugins import TASKS
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import FormConfig, ImportanceConfig, PruningConfig, QuantizeConfig, Target, Workload
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.frontier import Candidate, Frontier
from slimgate.core.models.scores import Evaluation, FurtherScore, Quality
from slimgate.core.precision.selection import choose_precision
from slimgate.core.precision.survey import Bench
from slimgate.core.pruning import importance_cache, planner
from slimgate.core.reports.exploration import Exploration
from slimgate.core.run.frontier_stages import choose_target, explore_cuts
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form
from tests.support import bundle_of, make_data, make_teacher, profile_by_macs

FP32, INT8 = PrecisionPlan(name="fp32"), PrecisionPlan(name="int8")


def scores(drop, kl=0.0, expected=None, interval=None, **more):
    teacher, student = (Quality(metric="F1", score=points) for points in (90, 90 - drop))
    steady = {"expected_drop": drop if expected is None else expected, "drop_interval": interval}
    return Evaluation(samples=100, teacher=teacher, student=student, agreement=1, kl=kl, **steady, **more)


def candidate(speedup, drop, kl, precision=INT8, is_cut=True):
    plan = {"site": [0]} if is_cut else {}
    return Candidate(precision=precision, plan=plan, parameters=10**6, speedup=speedup, scores=scores(drop, kl))


TEACHER, ALONE = candidate(1, 0, 0, FP32, is_cut=False), candidate(2, 0.2, 0.01, is_cut=False)
BEATEN, FASTER, FASTEST = candidate(3, 0.1, 0.5), candidate(4, 2.2, 0.2), candidate(8, 12.2, 0.9)
FRONTIER = Frontier(full=FP32, candidates=[FASTEST, BEATEN, TEACHER, FASTER, ALONE])


def aim(candidates, precision, limit, floor=0.05):
    profile = SimpleNamespace(precision=precision, floor=floor)
    return choose_target(Frontier(full=FP32, candidates=candidates), profile, Target(max_drop=limit)).speedup


def test_a_lucky_score_does_not_put_a_candidate_on_the_frontier():
    assert FRONTIER.undominated() == [TEACHER, ALONE, FASTER, FASTEST]
    points = Exploration.of(FRONTIER).frontier
    assert [(x.name, x.training_helps) for x in points[:3]] == [
        ("the teacher", False),
        ("int8 alone", False),
        ("int8, cut to 1 M weights", True),
    ]


@pytest.mark.parametrize(
    ("limit", "speedup"), [(0, 1), (0.25, 1), (1.2, 2 * 2**0.5), (2.2, 4), (7.2, 4 * 2**0.5), (50, 8)]
)
def test_a_limit_aims_between_the_candidates_on_either_side_of_it(limit, speedup):
    """A speed-up of 1 prunes nothing, and so leaves the precision alone."""
    assert aim([TEACHER, ALONE, FASTER, FASTEST], INT8, limit) == pytest.approx(speedup)


def test_the_aim_goes_by_the_precision_that_is_pruned_and_stays_within_reach():
    harmful_int8, cut_in_fp32 = candidate(2.5, 3, 0.05, is_cut=False), candidate(1.6, 8, 0.3, FP32)
    assert aim([TEACHER, harmful_int8, cut_in_fp32], FP32, limit=2) == pytest.approx(1.6**0.25)
    assert 4 < aim([TEACHER, ALONE, FASTEST], INT8, limit=50, floor=0.2) < 5


def test_without_labels_the_loss_is_the_disagreement_that_the_verdict_will_count():
    agreeing = Quality(metric="agreement", score=100)
    steady = {"expected_drop": 0.2, "drop_interval": (1.4, 6.0)}
    found = Evaluation(samples=200, teacher=agreeing, student=agreeing, agreement=0.97, kl=0.01, **steady)
    assert found.likely_drop == pytest.approx(3)


@pytest.mark.parametrize(
    ("found", "is_negligible"),
    [
        (scores(1.5, expected=0.3, interval=(-0.5, 3.5)), True),
        (scores(3, expected=0.3, interval=(1, 5)), False),
        (scores(-1, expected=0.8, interval=(-3, 1)), False),
        (scores(0, further=[FurtherScore(where="on its index", metric="F1", teacher=90, student=88)]), False),
    ],
)
def test_a_loss_is_negligible_by_its_steady_estimate_unless_the_labels_prove_more(found, is_negligible):
    assert found.is_negligible == is_negligible


@pytest.mark.parametrize(("task", "speedup", "spared"), [("module", 1.5, 4), ("module", 3, 1), ("usual", 1.5, None)])
def test_a_modules_precision_is_judged_by_its_metric_and_not_by_a_price(task, speedup, spared):
    """The figures are like DETR's, whose divergence is huge though its detections hardly change."""

    def rounded(spared, speedup, drop, kl, interval):
        precision = INT8.model_copy(update={"float_layers": [str(layer) for layer in range(spared)]})
        return Candidate(precision=precision, parameters=1, speedup=speedup, scores=scores(drop, kl, None, interval))

    found = [
        rounded(0, 2.2, 2.6, 1.7, (0.6, 4.5)),
        rounded(1, 2.1, 1.5, 1.4, (-0.9, 4.0)),
        rounded(4, 2.0, 0.6, 1.0, (-0.9, 2.0)),
        rounded(16, 1.9, 6.0, 0.8, (-1.0, 13.0)),
    ]
    spec = SimpleNamespace(task=TASKS["module" if task == "module" else "text-embedding"])
    teacher = SimpleNamespace(spec=spec, structure=SimpleNamespace(sites=["one that can be pruned"]))
    asked = ("auto", Target(speedup=speedup), Workload(), QuantizeConfig())
    chosen = choose_precision(teacher, None, *asked, Frontier(full=FP32, candidates=found))
    assert (len(chosen.float_layers) if chosen.name == "int8" else None) == spared
    assert chosen.is_enough == (spared == 4)


def test_each_explored_cut_is_built_again_from_its_recipe_after_importance_was_measured_once(
    images, monkeypatch, tmp_path
):
    teacher, data, measured = make_teacher("vit"), make_data(images), []
    measure, file = importance_cache.measure_importance, tmp_path / "importance"
    monkeypatch.setattr(importance_cache, "measure_importance", lambda *given: measured.append(1) or measure(*given))
    profile = profile_by_macs(teacher, Workload(), FP32, None, PruningConfig(multiple=4))
    importance, refit, form = ImportanceConfig(samples=16), RefitConfig(samples=32), FormConfig(kinds=["rank"])
    settings = (importance, refit, QuantizeConfig(), form)
    frontier = explore_cuts(teacher, data, Frontier(full=FP32), profile, *settings, False, file)
    first, *cuts = Frontier.model_validate_json(frontier.model_dump_json()).candidates
    assert first.is_teacher
    assert len(cuts) == 4
    assert cuts[0].parameters > cuts[-1].parameters

    again = planner.Planner(teacher, Feed(data, teacher), profile, form, importance, planner.UNTIMED, refit, file)
    bench = Bench(teacher, data, Workload(), QuantizeConfig(), FP32)
    for cut in (cuts[0], cuts[-1]):
        assert bench.measure(again.rebuild(cut.form, cut.plan), FP32).scores.kl == pytest.approx(cut.scores.kl)
    assert len(measured) == 1
    importance_cache.cached_importance(teacher, Feed(data, teacher), ImportanceConfig(samples=8), [], file)
    assert len(measured) == 2


def test_a_candidate_on_smaller_images_has_its_head_scaled_and_keeps_its_answers(teacher, images):
    teacher = bundle_of(teacher.spec.architecture.model_copy(update={"heads": {"fc": 3}}))
    bench = Bench(teacher, make_data(images), Workload(), QuantizeConfig(), FP32)
    unsure = teacher.formed(Form(image_size=30))
    with torch.no_grad():
        for parameter in unsure.model.fc.parameters():
            parameter.mul_(0.7)
    before, after = (bench.judge(model.model) for model in (unsure, bench.calibrated(unsure)))
    assert after.kl < 0.5 * before.kl
    assert after.agreement == before.agreement
    assert bench.calibrated(teacher) is teacher
