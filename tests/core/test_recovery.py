"""Importance, and the refit that it assumes."""

import copy

import numpy as np
import pytest
import torch

from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.measure.innovations import Innovations, measure_inputs
from slimgate.core.pruning.gates import gated, hard_gates
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.structure.sites import Span
from tests.support import ARCHITECTURES, make_feed, make_limits, make_teacher, same_weights

SITE, CONSUMER = "layer1.0.conv1", "layer1.0.conv2"


@pytest.fixture
def twins(teacher):
    """Channels 0 and 1 of the site are equal and loud, and channel 2 is never read."""
    block = teacher.model.layer1[0]
    with torch.no_grad():
        block.bn1.bias[0] = 1
        for tensor in (block.conv1.weight, *block.bn1.parameters(), block.bn1.running_mean, block.bn1.running_var):
            tensor[1] = tensor[0]
        block.conv2.weight[:, :2] *= 3
        block.conv2.weight[:, 2] = 0
    return teacher


def test_importance_sees_redundancy_that_magnitude_misses(twins, feed):
    before = copy.deepcopy(twins.model)
    second_order = score_units(twins, feed, ImportanceConfig(samples=64))[SITE].argsort().tolist()
    assert second_order[0] == 2
    assert min(second_order.index(0), second_order.index(1)) < 8 <= max(second_order.index(0), second_order.index(1))
    assert set(score_units(twins, feed, ImportanceConfig(method="magnitude"))[SITE].argsort()[-2:].tolist()) == {0, 1}
    assert same_weights(twins.model, before)


def test_the_refit_hands_a_removed_channels_work_to_its_twin(twins, feed):
    cut = twins.pruned({SITE: [0, *range(2, 16)]})
    inputs = feed.batch("check", 0, 16).inputs
    refitted = refit_layers(twins, cut, feed, RefitConfig(rounds=2, samples=128, ridge=1e-3))
    before, after = ((bundle.model(*inputs) - twins.model(*inputs)).abs().mean() for bundle in (cut, refitted))
    assert after < 0.1 * before


def test_innovation_gates_are_the_teacher_when_open_and_read_only_kept_channels(twins, feed):
    inputs, structure = feed.batch("check", 0, 4).inputs, twins.structure
    moments = measure_inputs(twins.model, [CONSUMER], feed.inputs("moments", 64), "auto")[CONSUMER]
    kept = [0, *range(2, 16)]
    innovations = {Span(CONSUMER): Innovations.of(moments, torch.tensor([*kept, 1]))}

    def run(plan, compensation):
        with gated(twins.model, structure, {SITE: hard_gates(structure, plan)[SITE]}, compensation):
            return twins.model(*inputs)

    expected = twins.model(*inputs)
    torch.testing.assert_close(run({}, innovations), expected)
    closed = run({SITE: kept}, innovations)
    assert (closed - expected).abs().mean() < 0.1 * (run({SITE: kept}, None) - expected).abs().mean()
    with torch.no_grad():
        twins.model.layer1[0].conv1.weight[1] *= -1
    torch.testing.assert_close(run({SITE: kept}, innovations), closed, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_refit_recovers_most_of_a_random_cut(kind, images):
    teacher = make_teacher(kind)
    feed = make_feed(teacher, images)
    plan = make_limits(teacher, max_dropped_blocks=0).random_plan(np.random.default_rng(0), 0.7)
    blocks = [site.name for site in teacher.structure.sites if site.kind == "block"]
    cut = teacher.pruned(plan | {block: [] for block in blocks[:1]})
    before, inputs = copy.deepcopy(cut.model), feed.batch("check", 0, 32).inputs
    refitted = refit_layers(teacher, cut, feed, RefitConfig(rounds=1, samples=128))
    errors = [(bundle.model(*inputs) - teacher.model(*inputs)).square().mean() for bundle in (cut, refitted)]
    assert errors[1] < 0.3 * errors[0]
    assert same_weights(cut.model, before)
