"""Two ranks on the CPU, under the real torchrun."""

import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from slimgate.core import InputError, compress
from slimgate.core.config.loops import FinetuneConfig, SearchConfig
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import ImportanceConfig, ProbeConfig, PruningConfig, Target, Workload
from slimgate.core.run import cut_stages, stages
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.training.checkpoint import load_checkpoint
from tests.support import gate_widths, make_data, make_limits, make_teacher, profile_by_macs

EXACT = {"mixed_precision": "off", "checkpoint_every": 8}


def assert_alike(two, one, start):
    """Within a thousandth of the way that training has come."""
    two, one, start = (torch.cat([x.flatten().float() for x in values.values()]) for values in (two, one, start))
    assert (two - one).norm() < 1e-3 * (one - start).norm()


def assert_same_curves(two, one):
    assert two.curves.keys() == one.curves.keys()
    for name in one.curves:
        assert dict(two.curves[name]) == pytest.approx(dict(one.curves[name]), rel=1e-3, abs=1e-6), name


@contextmanager
def listening_addresses():
    addresses, ended = set(), threading.Event()

    def watch():
        while not ended.wait(0.1):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    ours = "slimgate.core.distributed.worker" in process.cmdline()
                    sockets = process.net_connections() if ours else ()
                    addresses.update(x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN)

    threading.Thread(target=watch).start()
    try:
        yield addresses
    finally:
        ended.set()


def search(images, checkpoint=None, probes=False, **settings):
    teacher, data, target = make_teacher(), make_data(images), Target(speedup=1.6)
    profile = profile_by_macs(teacher, Workload(), PrecisionPlan(name="fp32"), None, PruningConfig(multiple=4))
    start = gate_widths(teacher, data, profile, target, ImportanceConfig(samples=16))
    config, probing = SearchConfig(steps=12, **EXACT | settings), ProbeConfig(enabled=probes, every=5)
    return start, *cut_stages.lagrangian_train(start, data, profile, target, config, probing, teacher, checkpoint)


def finetune(images, checkpoint=None, workers=0, **settings):
    teacher = make_teacher()
    start = teacher.pruned(make_limits(teacher, min_keep=0.7, max_dropped_blocks=0).smallest_plan())
    config = FinetuneConfig(steps=12, validate_every=6, label_loss=0, **EXACT | settings)
    data = make_data(images)
    data = data.model_copy(update={"train": data.train.model_copy(update={"workers": workers})})
    return start, *stages.kd_finetune(teacher, start, data, config, MaskedConfig(), checkpoint)


@pytest.mark.slow
def test_two_ranks_search_as_one_does_with_twice_the_batch_and_listen_on_loopback(images):
    with listening_addresses() as addresses:
        start, two, shared = search(images, gpus=2, batch_size=4)
    _, one, alone = search(images, batch_size=8)
    assert_alike(two.logits, one.logits, start.logits)
    assert_alike(*(x.bundle.model.state_dict() for x in (two, one, start)))
    assert_same_curves(shared, alone)
    assert len(alone.curves["lambda"]) > 3
    assert addresses == {"127.0.0.1"}


@pytest.mark.slow
def test_two_ranks_with_workers_resume_and_distil_as_one_does_with_twice_the_batch(images, tmp_path, messages, capfd):
    start, one, alone = finetune(images, tmp_path / "state", batch_size=8)
    assert load_checkpoint(tmp_path / "state")["done"] == 8
    _, two, shared = finetune(
        images, tmp_path / "state", workers=2, gpus=2, batch_size=4, accumulation=2, checkpoint_every=10
    )
    assert capfd.readouterr().err.count("Resuming finetune at step 8") == 1
    assert load_checkpoint(tmp_path / "state")["done"] == 10
    assert shared.summary["best_step"] == 12
    assert_alike(*(x.model.state_dict() for x in (two, one, start)))
    assert dict(shared.curves["holdout_kl"]) == pytest.approx(dict(alone.curves["holdout_kl"]), rel=1e-3)


@pytest.mark.slow
def test_a_rank_that_diverges_gives_the_usual_error(images):
    """After a search for the batch size, which the first rank makes alone."""
    with pytest.raises(FloatingPointError, match="not finite"):
        search(images, gpus=2, learning_rate=1e30, memory_gb=64)


def test_missing_gpus_are_refused_before_any_work():
    with pytest.raises(InputError, match="train on 99 GPUs"):
        compress("resnet18", "nowhere", speedup=2, settings={"finetune.gpus": 99})
