"""What `auto` stands for."""

import weakref
from types import SimpleNamespace

import pytest

from slimgate.core.config.loops import FinetuneConfig, SearchConfig
from slimgate.core.config.recipe import ImportanceConfig, Workload
from slimgate.core.feeding.effort import Effort
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models.architecture import Architecture
from slimgate.core.pruning import signals
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.search import lagrangian_train
from slimgate.core.pruning.student import GatedStudent, initial_logits
from slimgate.core.run import stages
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.training import loop
from slimgate.core.training.loop import count_steps
from slimgate.pipelines import load_recipe
from tests.core.test_training import Probe
from tests.support import bundle_of, mac_cost, make_feed, make_limits
from tests.texts import LENGTH, text_teacher, write_prose


def make_heavy(monkeypatch, macs):
    monkeypatch.setattr("slimgate.core.feeding.effort._macs", lambda teacher: macs)


@pytest.fixture
def heavy(monkeypatch):
    make_heavy(monkeypatch, 15e9)


def amounts(feed):
    """Gives the steps of the search and of the fine-tune, and the samples of a pass that usually takes 512."""
    steps = [count_steps(config, feed) for config in (SearchConfig(), FinetuneConfig())]
    return *steps, feed.effort.count("auto", usual=512, least=96)


def test_all_light_teachers_get_the_same_amounts(teacher, images, monkeypatch):
    tiny = amounts(make_feed(teacher, images))
    make_heavy(monkeypatch, 1e9)
    assert amounts(make_feed(teacher, images)) == tiny
    assert tiny[-1] == 512


def test_heavier_teachers_get_less_on_a_cpu_down_to_a_floor(teacher, images, monkeypatch):
    feeds = []
    for macs in (1e9, 4e9, 15e9, 1e12):
        make_heavy(monkeypatch, macs)
        feeds.append(make_feed(teacher, images))
    trained = [count_steps(FinetuneConfig(), x) * x.effort.batch_size_of(FinetuneConfig()) for x in feeds]
    assert trained[0] > trained[1] > trained[2] >= trained[3] > 0
    assert amounts(feeds[-1])[-1] == 96


def test_a_number_holds_however_heavy_the_teacher(heavy, feed):
    assert (count_steps(FinetuneConfig(steps=900), feed), feed.effort.count(7, usual=512, least=96)) == (900, 7)
    assert feed.effort.batch_size_of(FinetuneConfig(accumulation=12)) == 12


def test_larger_batches_are_timed_less_often(heavy, teacher):
    one, two = (Effort.of_timing(teacher, Workload(batch_size=x)).count("auto", usual=240, least=10) for x in (1, 2))
    assert 240 > one == 2 * two


def test_short_texts_come_in_larger_numbers_and_long_ones_in_smaller_batches():
    short, usual = Effort(1, length=16), Effort(1, length=128)
    assert short.batch_size > usual.batch_size > Effort(0.01, length=4096).batch_size == 1
    assert short.count("auto", usual=512, least=96) > usual.count("auto", usual=512, least=96)


def test_the_effort_key_scales_the_amounts(teacher, feed, images):
    usual = {"model.id": "resnet18", "model.pretrained": False, "data.path": str(images), "target.speedup": 2}
    tripled = Feed(stages.fingerprint(load_recipe(None, usual | {"effort": 3, "device": "cpu"}))[1], teacher)
    assert amounts(tripled)[1:] == tuple(3 * amount for amount in amounts(feed)[1:])


# The values that the layers write for a sample, and the weights.
RESNET18, RESNET50, VIT_B, LARGE = (2.5e6, 12e6), (11e6, 25e6), (22e6, 86e6), (60e6, 1.1e9)


@pytest.fixture
def on_gpu(monkeypatch, teacher):
    def effort(sizes, length=None, factor=1):
        monkeypatch.setattr("slimgate.core.feeding.effort._sizes", lambda teacher: sizes)
        return Effort.of_training(teacher, "cuda", length, factor)

    return effort


@pytest.mark.parametrize(
    ("sizes", "trained", "passed"), [(RESNET18, 128, 32), (RESNET50, 64, 32), (VIT_B, 32, 16), (LARGE, 8, 4)]
)
def test_a_gpu_takes_the_batches_that_fit_and_more_samples_however_heavy_the_teacher(sizes, trained, passed, on_gpu):
    effort = on_gpu(sizes)
    assert (effort.batch_size_of(FinetuneConfig()), effort.batch_size) == (trained, passed)
    assert (effort.count("auto", usual=512, least=96), effort.count(7, usual=512, least=96)) == (2048, 7)
    assert [effort.batch_size_of(FinetuneConfig(**x)) for x in ({"batch_size": 5}, {"accumulation": 200})] == [5, 200]


def test_the_sizes_come_from_the_model():
    resnet50 = bundle_of(Architecture(name="resnet50", args={"num_classes": 3}), image_size=224)
    effort = Effort.of_training(resnet50, "cuda", None, 1)
    assert (effort.values, effort.room) == pytest.approx((11.1e6, 12e9 - 28 * 23.5e6), rel=0.01)


def test_the_pass_for_importance_holds_one_batch_at_a_time(teacher, feed, monkeypatch):
    earlier, alive, made, predict = [], [], signals.Signals, signals.predict
    monkeypatch.setattr(signals, "Signals", lambda *x: (earlier.append(weakref.ref(found := made(*x))), found)[1])
    monkeypatch.setattr(signals, "predict", lambda *x: (alive.append(any(ref() for ref in earlier)), predict(*x))[1])
    score_units(teacher, feed, ImportanceConfig(samples=32))
    assert alive == [False] * 4


def test_long_windows_come_in_fewer_numbers_on_a_gpu(on_gpu):
    effort = on_gpu((800e6, 135e6), length=2048)
    assert (effort.batch_size_of(FinetuneConfig()), effort.batch_size) == (1, 1)
    assert 2048 * effort.count("auto", usual=512, least=96) == 128 * 2048


@pytest.mark.parametrize(
    ("samples", "settings", "steps"),
    [
        (100, {}, 700),
        (32_000, {}, 5000),  # Ten epochs.
        (250_000, {}, 7813),  # Two.
        (1_280_000, {}, 20_000),  # One.
        (1_280_000, {"batch_size": 256}, 5000),
        (10**8, {}, 50_000),
        (32_000, {"epochs": 2}, 1000),
        (32_000, {"steps": 9}, 9),
    ],
)
def test_a_gpus_finetune_sees_all_the_data(samples, settings, steps, on_gpu):
    feed = SimpleNamespace(effort=on_gpu(RESNET50), size=samples)
    assert (count_steps(FinetuneConfig(**settings), feed), count_steps(SearchConfig(), feed)) == (steps, 60)


def test_effort_and_ranks_scale_a_gpus_amounts(on_gpu, monkeypatch):
    feed = SimpleNamespace(effort=on_gpu(RESNET50, factor=3), size=1_280_000)
    assert (count_steps(FinetuneConfig(), feed), feed.effort.count("auto", usual=512, least=96)) == (60_000, 6144)
    monkeypatch.setattr("slimgate.core.distributed.ranks.count", lambda: 8)
    assert count_steps(FinetuneConfig(), feed) == 7500


def test_the_epochs_are_those_of_the_batch_that_memory_gb_chose(on_gpu, feed, monkeypatch):
    monkeypatch.setitem(loop.USUAL_STEPS, FinetuneConfig, 1)
    monkeypatch.setattr(loop._Trainer, "fit_batch_size", lambda self, cap: feed.size)
    feed.effort, config = on_gpu(RESNET18), FinetuneConfig(memory_gb=1)
    assert loop.train(Probe(config), feed, config).summary["steps"] == 10


def test_a_gpu_judges_on_more_but_a_file_on_a_cpu_on_a_spread_part_of_them(on_gpu, tmp_path):
    teacher = text_teacher(tmp_path, "llama")
    feed = make_feed(teacher, write_prose(tmp_path / "prose.txt", lines=8000))
    feed.effort = on_gpu(RESNET18, factor=0.096)
    judge, first = Judge(teacher, feed), feed.holdout.groups[: feed.held_out_for_cpu]
    assert (sum(map(len, feed.holdout.groups)), sum(map(len, first))) == (384, 96)
    assert first[-1][-1] > 0.98 * len(feed.holdout.reader)
    scored = judge.score_file(export_onnx(teacher), "onnxruntime", "cpu")
    assert (scored.samples, scored.kl) == (96 * (LENGTH - 1), pytest.approx(0, abs=1e-3))


def test_a_heavy_teachers_gates_train_long_enough_to_settle(heavy, teacher, feed):
    limits, cost = make_limits(teacher), mac_cost(teacher)
    damage = {site.name: site.channels(list(range(site.size))) + 1.0 for site in limits.sites}
    student = GatedStudent(teacher, initial_logits(damage, cost, 0.5, limits), cost)
    assert lagrangian_train(student, feed, 0.5, limits, SearchConfig(), None, 5)[1].summary["steps"] == 25
