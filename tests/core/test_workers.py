"""Images that other processes decode."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from slimgate.core import InputError
from slimgate.core.base import hardware
from slimgate.core.config.loops import FinetuneConfig, RefitConfig
from slimgate.core.config.recipe import DataConfig, ImportanceConfig
from slimgate.core.config.settings import make_recipe
from slimgate.core.data import images as image_module
from slimgate.core.data import workers as worker_module
from slimgate.core.data.batch import IMAGES
from slimgate.core.data.workers import count_workers
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.feeding.inference import held_out_logits
from slimgate.core.measure.evaluation import Judge, evaluate
from slimgate.core.measure.innovations import measure_inputs
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.tasks.plugin import check_task
from slimgate.core.training.distill import finetune
from tests.core.test_training import run
from tests.support import index_data, make_data, make_limits, same_weights

USUAL = {"model.id": "resnet18", "data.path": "images", "target.speedup": 2}


def data_with(workers, folder):
    train, holdout, _ = index_data(DataConfig(path=str(folder), holdout=0.5, workers=workers))
    return make_data(folder).model_copy(update={"train": train, "holdout": holdout})


def values(batches):
    return [(x.inputs.tensors[IMAGES].numpy().tobytes(), x.labels.tolist(), x.indices) for x in batches]


@pytest.fixture(autouse=True)
def new_workers():
    """No test may leave any."""
    before = set(multiprocessing.active_children())
    held_out_logits.cache_clear()
    yield (new := lambda: set(multiprocessing.active_children()) - before)
    assert not new()


@pytest.fixture
def decoders(monkeypatch, tmp_path):
    """For each image that was decoded since the last call, the process that did it."""
    notes, open_image = tmp_path / "decoders", image_module.open_image

    def noted(*args):
        with notes.open("a") as file:
            print(os.getpid(), file=file)
        return open_image(*args)

    def collect():
        found = [int(line) for line in notes.read_text().split()]
        notes.write_text("")
        return found

    notes.touch()
    monkeypatch.setattr(image_module, "open_image", noted)
    return collect


@pytest.mark.parametrize("workers", [1, 2])
def test_any_number_of_workers_gives_the_same_samples(workers, teacher, images):
    alone, feed, state = (
        Feed(data_with(0, images), teacher),
        Feed(data_with(workers, images), teacher),
        torch.get_rng_state(),
    )
    second_of_two_ranks_resumed = range(5, 19, 2)
    expected = values(alone.batch("x", number, 7) for number in second_of_two_ranks_resumed)
    assert values(feed.batches("x", second_of_two_ranks_resumed, 7)) == expected
    assert values(feed.batches("x", range(3), 7, mixed=True)) == values(alone.batches("x", range(3), 7, mixed=True))
    assert values([feed.batch("large", 1, 70)]) == values([alone.batch("large", 1, 70)])
    assert (
        values(feed.holdout) == values(feed.holdout) == values(map(alone.holdout.reader.collate, alone.holdout.groups))
    )
    assert [x.samples for x in feed.inputs("x", 40)] == [16, 16, 8]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_run_that_resumes_with_workers_equals_one_without(teacher, images, tmp_path):
    straight, history = run(Feed(data_with(0, images), teacher), tmp_path / "state", dropout=0.3)
    resumed, resumed_history = run(Feed(data_with(2, images), teacher), tmp_path / "state", dropout=0.3)
    assert same_weights(resumed, straight)
    assert resumed_history == history


def test_no_pass_decodes_in_the_process_that_computes(teacher, images, decoders):
    student, data = teacher.pruned(make_limits(teacher, min_keep=0.7).smallest_plan()), data_with(2, images)
    passes = {
        "held-out": lambda feed: Judge(teacher, feed)(student.model),
        "importance": lambda feed: score_units(teacher, feed, ImportanceConfig(samples=32)),
        "refit": lambda feed: refit_layers(teacher, student, feed, RefitConfig(rounds=1, samples=48)),
        "training": lambda feed: finetune(teacher, student, feed, FinetuneConfig(steps=2, batch_size=4)),
        "scoring": lambda feed: evaluate(teacher, export_onnx(teacher), data.holdout, "cpu"),
    }
    for name, work in passes.items():
        work(Feed(data, teacher, reread=False))
        assert len(found := set(decoders())) >= 2 and os.getpid() not in found, name


def test_workers_send_bytes_which_are_pinned_and_copied_without_waiting_for_a_gpu(teacher, images, monkeypatch):
    reader, asked, copies = open_reader(data_with(1, images).train, teacher.spec, torch.device("cuda")), {}, []
    loader = worker_module.DataLoader
    monkeypatch.setattr(
        worker_module, "DataLoader", lambda work, **x: asked.update(x) or loader(work, **x | {"pin_memory": False})
    )
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: copies.append((x.dtype, "pinned")) or x)
    monkeypatch.setattr(torch.Tensor, "to", lambda x, device, **how: copies.append((x.dtype, device.type, how)) or x)
    next(iter(reader.batches())).pin_memory()
    assert (asked["pin_memory"], asked["prefetch_factor"]) == (True, 2)
    assert copies[:2] == [(kind, "cuda", {"non_blocking": True}) for kind in (torch.uint8, torch.int64)]
    assert [how for _, how in copies[2:]] == ["pinned"] * 2


def test_what_one_pass_has_decoded_serves_the_workers_of_the_next(teacher, images, decoders):
    feed = Feed(data_with(2, images), teacher)
    for purpose, decoded in (("first", feed.size), ("second", 0)):
        list(feed.inputs(purpose, feed.size, 4))
        assert len(decoders()) == decoded


@pytest.mark.parametrize(("kept", "again"), [(2, 0), (1, 16), (0, 48)])
def test_held_out_batches_are_decoded_again_only_if_they_do_not_fit(
    kept, again, teacher, images, decoders, monkeypatch
):
    monkeypatch.setattr("slimgate.core.feeding.feed._HELD_OUT_BYTES", kept * 32 * 3 * 32 * 32)
    holdout = Feed(data_with(2, images), teacher).holdout
    first = values(holdout)
    assert len(decoders()) == 48
    assert values(holdout) == first
    assert len(decoders()) == again


def test_an_image_that_is_damaged_later_gives_the_same_error_in_a_worker(teacher, images, tmp_path):
    folder, messages = shutil.copytree(images, tmp_path / "data"), []
    feeds = [Feed(data_with(workers, folder), teacher) for workers in (0, 2)]
    (folder / (name := feeds[0].data.train.samples[5].name)).write_bytes(b"")
    for feed in feeds:
        with pytest.raises(InputError) as caught:
            run(feed)
        messages.append(str(caught.value))
    assert messages == [f"Cannot read {name} of {folder}: it is empty."] * 2


def test_workers_end_with_a_failure_while_its_traceback_lives(teacher, images, new_workers, monkeypatch):
    monkeypatch.setattr("slimgate.core.feeding.feed._HELD_OUT_BYTES", 0)
    feed, seen = Feed(data_with(2, images), teacher), []
    judge, broken = Judge(teacher, feed), teacher.working_copy(feed.device)

    def fail(*_):
        seen.append(len(new_workers()))
        raise ZeroDivisionError

    broken.register_forward_pre_hook(fail)
    for work in (
        lambda: run(feed, scale=fail),
        lambda: judge(broken),
        lambda: measure_inputs(broken, [], feed.inputs("x", 64), "off"),
    ):
        with pytest.raises(ZeroDivisionError) as caught:
            work()
        assert caught.traceback and not new_workers()
    assert seen == [2, 2, 2]


@pytest.mark.parametrize(
    ("cores", "quota", "variables", "workers"),
    [
        (8, None, {}, 7),
        (128, "max 100000", {}, 16),
        (128, "450000 100000", {}, 3),
        (128, None, {"OMP_NUM_THREADS": "6"}, 5),
        (4, None, {"OMP_NUM_THREADS": "64"}, 3),
        (32, None, {"LOCAL_WORLD_SIZE": "4"}, 7),
        (128, None, {"LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "3"}, 2),
        (2, None, {"LOCAL_WORLD_SIZE": "4"}, 0),
    ],
)
def test_auto_takes_a_ranks_cores_less_one_beside_a_gpu(cores, quota, variables, workers, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "_visible_cores", lambda: cores)
    monkeypatch.setattr("slimgate.core.base.cpu_quota._group_folders", lambda: [tmp_path])
    monkeypatch.setattr(os, "environ", variables)
    if quota:
        (tmp_path / "cpu.max").write_text(quota + "\n")
    assert (count_workers("auto", "cuda"), count_workers("auto", "cpu"), count_workers(3, "cpu")) == (workers, 0, 3)


def test_a_daemonic_process_starts_none(monkeypatch):
    monkeypatch.setattr(worker_module, "usable_cores", lambda: 8)
    monkeypatch.setattr(multiprocessing, "current_process", lambda: SimpleNamespace(daemon=True))
    assert count_workers("auto", "cuda") == 0
    with pytest.raises(InputError, match=r"data\.workers must be 0"):
        count_workers(2, "cpu")


def test_fewer_start_where_shared_memory_is_short(teacher, images, decoders, monkeypatch, messages, tmp_path):
    feed = Feed(data_with(2, images), teacher)
    monkeypatch.setattr(worker_module, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * 8 * 3 * 32 * 32))
    list(feed.inputs("x", 32, 8))
    assert len(set(decoders())) == 1
    assert "room for the batches of 1 of the 2 workers" in messages.text


def test_the_number_is_in_no_digest(images):
    none, two = data_with(0, images), data_with(2, images)
    assert (none.train.workers, two.holdout.workers) == (0, 2)
    assert (none.digest, none.train.digest) == (two.digest, two.train.digest)


@pytest.mark.parametrize("task", ["text-classification", "text-generation"])
def test_text_refuses_the_key(task):
    with pytest.raises(InputError, match=r"data\.workers is for image-classification"):
        check_task(make_recipe({}, USUAL | {"data.workers": 2}), task)


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once(images, tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"""
import os
from slimgate.core import compress
from tests.support import BRIEF
print("started", flush=True)
os.register_at_fork(after_in_parent=lambda: print("forked", flush=True))
settings = BRIEF | {{"data.workers": 2, "finetune.steps": 2}}
compress("test_resnet", {str(images)!r}, speedup=1, precision="fp32", settings=settings)
print("ended")
"""
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    lines = subprocess.check_output([sys.executable, script], env=environment, text=True).split()
    assert (lines.count("started"), "forked" in lines, lines[-1]) == (1, True, "ended")
