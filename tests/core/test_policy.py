import numpy as np
import pytest

from slimgate.core.config.recipe import PromotionConfig, Target, Workload
from slimgate.core.reports.contest import Contest, hold_contest, wins
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.tasks.classification import accuracy_gain
from slimgate.core.tasks.text_generation import perplexity_gain
from tests.shipped import colour_reader, make_report
from tests.support import make_data
from tests.texts import text_teacher, write_prose


@pytest.mark.parametrize(
    ("gain", "p_value", "speedup", "by_quality", "by_speed"),
    [
        (2.0, 0.01, 1.0, True, True),
        (2.0, 0.20, 1.0, False, False),
        (2.0, 0.01, 0.8, True, False),
        (0.0, 1.00, 1.2, True, True),
        (-0.1, 0.6, 1.2, False, True),
        (-6.0, 1.0, 1.2, False, False),
        (0.5, 0.30, 1.06, False, False),
    ],
)
def test_only_a_clear_gain_wins(gain, p_value, speedup, by_quality, by_speed):
    interval = (speedup - 0.02, speedup + 0.02)
    contest = Contest(measure="top-1", gain=gain, p_value=p_value, speedup=speedup, speedup_interval=interval)
    assert wins(contest, Target(speedup=2), PromotionConfig()) == by_quality
    assert wins(contest, Target(max_drop=2), PromotionConfig()) == by_speed
    assert wins(contest, Target(speedup=2), PromotionConfig(prefer="speed")) == by_speed
    assert wins(contest, Target(speedup=2), PromotionConfig(significance=0.4, min_speedup=9)) == (gain > 0)


def test_the_tests_of_significance_match_a_hand_count():
    # Seven or more heads in eight throws: (8 + 1) / 256.
    assert accuracy_gain(np.array([1] * 7 + [-1] + [0] * 92)) == pytest.approx((6, 9 / 256))
    assert accuracy_gain(np.zeros(5)) == (0, 1)
    # With one degree of freedom, t = 1 leaves a quarter above it.
    assert perplexity_gain(np.array([0, 2 * np.log(2)])) == pytest.approx((50, 0.25))
    assert perplexity_gain(np.zeros(4)) == (0, 1)


@pytest.mark.parametrize(
    ("max_drop", "setting", "allowed"), [(None, "auto", False), (8, "auto", True), (None, 7, True), (8, 2, False)]
)
def test_a_run_with_no_quality_limit_gets_a_lenient_one(max_drop, setting, allowed):
    report = make_report(drop=6.0, target=Target(speedup=2, max_drop=max_drop))
    assert (not report.broken_limits(PromotionConfig(max_drop=setting))) == allowed


def test_without_labels_the_teacher_is_the_truth(images):
    split = make_data(images / "red").train
    contest = hold_contest(colour_reader(2), colour_reader(3), colour_reader(3), split, Workload(), 3)
    assert (contest.measure, contest.gain) == ("agreement", 100)


def test_language_models_are_compared_by_perplexity(tmp_path):
    # Small weights predict nearly evenly, which beats confident nonsense.
    wild, calm = (export_onnx(text_teacher(tmp_path / str(x), "gpt2", initializer_range=x)) for x in (0.5, 0.01))
    split = make_data(write_prose(tmp_path / "prose.txt"), task="text-generation").holdout
    contest = hold_contest(wild, calm, calm, split, Workload(), 3)
    assert contest.measure == "perplexity"
    assert contest.gain > 10
    assert contest.p_value < 0.001
