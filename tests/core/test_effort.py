"""What `auto` stands for."""

import pytest

from slimgate.core.config.recipe import FinetuneConfig, SearchConfig, Workload
from slimgate.core.models.effort import Effort
from slimgate.core.models.feed import Feed
from slimgate.core.pruning.search import lagrangian_train
from slimgate.core.pruning.student import GatedStudent, initial_logits
from slimgate.core.run import stages
from slimgate.core.training.loop import count_steps
from slimgate.pipelines import load_recipe
from tests.support import mac_cost, make_limits


@pytest.fixture
def heavy(monkeypatch):
    monkeypatch.setattr("slimgate.core.models.effort._macs", lambda teacher: 15e9)


def test_a_light_teacher_gets_the_usual_amounts(feed):
    assert [count_steps(config, feed) for config in (SearchConfig(), FinetuneConfig())] == [60, 700]
    assert (feed.effort.batch_size, feed.effort.count("auto", usual=512, least=96)) == (16, 512)


def test_a_heavy_teacher_gets_fewer_on_a_cpu_but_a_number_always_holds(heavy, teacher, feed):
    assert (count_steps(FinetuneConfig(), feed), feed.effort.batch_size) == (140, 8)
    assert feed.effort.count("auto", usual=512, least=96) == 96
    assert (count_steps(FinetuneConfig(steps=900), feed), feed.effort.count(7, usual=512, least=96)) == (900, 7)
    assert feed.effort.batch_size_of(FinetuneConfig(accumulation=12)) == 12
    assert Effort.of_training(teacher, "cuda", None, 1).steps(700) == 700
    assert Effort.of_timing(teacher, Workload(batch_size=2)).count("auto", usual=240, least=10) == 32


def test_short_texts_come_in_larger_numbers_and_long_ones_in_smaller_batches():
    assert (Effort(1, length=16).batch_size, Effort(1, length=16).count("auto", usual=512, least=96)) == (32, 768)
    assert Effort(0.01, length=4096).batch_size == 1


def test_the_effort_key_scales_the_amounts(teacher, images):
    usual = {"model.id": "resnet18", "model.pretrained": False, "data.path": str(images), "target.speedup": 2}
    feed = Feed(stages.fingerprint(load_recipe(None, usual | {"effort": 3}))[1], teacher)
    assert (count_steps(FinetuneConfig(), feed), feed.effort.count("auto", usual=512, least=96)) == (2100, 1536)


def test_a_heavy_teachers_gates_train_long_enough_to_settle(heavy, teacher, feed):
    limits, cost = make_limits(teacher), mac_cost(teacher)
    damage = {site.name: site.channels(list(range(site.size))) + 1.0 for site in limits.sites}
    student = GatedStudent(teacher, initial_logits(damage, cost, 0.5, limits), cost)
    assert lagrangian_train(student, feed, 0.5, limits, SearchConfig(), None, 5)[1].summary["steps"] == 25
