"""Distillation of an automatic length ends when it no longer pays."""

import pytest
import torch

from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.measure.evaluation import Judge
from slimgate.core.training import loop, plateau
from slimgate.core.training.distill import Distillation, finetune
from slimgate.core.training.plateau import WeightAverage, has_plateaued
from tests.support import interrupt_at, make_limits, same_weights


@pytest.mark.parametrize(
    ("losses", "is_flat"),
    [
        ({100: 1.0}, False),
        ({20: 1.0, 40: 1.0}, False),  # It is too early to tell.
        ({100: 1.0, 200: 0.9}, False),
        ({100: 1.0, 200: 0.99}, True),
        ({100: 1.0, 200: 1.1}, True),
        ({100: 1.0, 200: 0.9, 300: 0.8, 400: 0.95}, False),  # One bad check is no plateau.
        ({100: 1.0, 200: 0.8, 300: 0.79, 400: 0.78}, True),
    ],
)
def test_a_plateau_is_a_doubling_of_the_steps_that_gains_under_three_percent(losses, is_flat):
    assert has_plateaued(losses, divergence=1.0) == is_flat


def test_the_mean_weights_are_lent_and_training_goes_on_from_its_own():
    model = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(model)
    for values, mean in (((1, 2, 6), 3), ((10, 20), 15)):
        for value in values:
            model.weight.data.fill_(value)
            average.add()
        with average.applied():
            assert model.weight.item() == pytest.approx(mean)
        assert model.weight.item() == values[-1]


@pytest.fixture
def distil(teacher, feed, monkeypatch):
    monkeypatch.setitem(loop.USUAL_STEPS, FinetuneConfig, 3)
    monkeypatch.setattr(plateau, "FEWEST_STEPS", 2)
    student = teacher.pruned(make_limits(teacher, min_keep=0.7, max_dropped_blocks=0).smallest_plan())
    usual = {"batch_size": 8, "mixed_precision": "off", "label_loss": 0, "validate_every": 1}
    return lambda checkpoint=None, **own: finetune(teacher, student, feed, FinetuneConfig(**usual | own), checkpoint)


def test_training_that_gains_nothing_ends_early_unless_its_length_is_set(distil):
    assert distil(learning_rate=1e-9)[1].summary["steps"] == 2
    assert distil(learning_rate=1e-9, steps=3)[1].summary["steps"] == 3


def test_a_resumed_run_equals_an_uninterrupted_one(distil, teacher, feed, tmp_path, monkeypatch):
    settings = {"learning_rate": 2e-3, "validate_every": 2, "checkpoint_every": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, Distillation, 1)
        distil(tmp_path / "state", **settings)
    (resumed, journal), (straight, straight_journal) = (distil(x, **settings) for x in (tmp_path / "state", None))
    assert same_weights(resumed.model, straight.model) and journal == straight_journal
    assert Judge(teacher, feed)(resumed.model).kl == pytest.approx(journal.summary["holdout_kl"], rel=0.05)
