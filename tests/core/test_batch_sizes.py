import pytest
import torch

from slimgate.core import InputError
from slimgate.core.base.errors import Fault
from slimgate.core.config.options import ThroughputConfig
from slimgate.core.measure.throughput import Trial, find_best
from slimgate.core.training import loop
from slimgate.core.training.batch_size import largest_batch, measure_peak
from tests.core.test_training import Probe, distil, run
from tests.support import same_weights


def test_the_largest_batch_under_the_cap_is_found_without_trying_one_above():
    tried = []
    assert largest_batch(lambda size: tried.append(size) or 100 + 10 * size, 700, 2, 500) == 32
    assert tried == [2, 4, 8, 16, 32]
    assert largest_batch(lambda size: size, 700, 2, 100) == 64
    with pytest.raises(InputError, match=r"a batch of 2 takes 3\.00 GB"):
        largest_batch(lambda size: 3e9, 1e9, 2, 100)


def test_the_search_survives_a_real_failure_to_allocate():
    def peak_of(size):
        return measure_peak(lambda: torch.empty(2**60 if size > 8 else 1, dtype=torch.uint8), torch.device("cpu"))

    assert largest_batch(peak_of, 1e15, 2, 500) == 8


def test_the_trials_leave_no_trace_and_a_resumed_run_keeps_their_result(teacher, feed, monkeypatch, tmp_path):
    measured = iter([10**9, 2 * 10**9, 4 * 10**9])
    monkeypatch.setattr(loop, "measure_peak", lambda work, _: (work(), next(measured))[1])
    settings = {"batchnorm": "recalibrate", "checkpoint_every": 2}
    fixed = distil(teacher, feed, **settings)
    for _ in range(2):
        found = distil(teacher, feed, tmp_path / "state", batch_size="auto", memory_gb=5, **settings)
        assert found[2] == fixed[2]
        assert found[2].summary["batch_size"] == 8


def test_out_of_memory_splits_the_batch_and_changes_no_result(feed, monkeypatch, messages):
    whole, losses, room = run(feed, batch_size=8)[0], Probe.losses, 3

    def cramped(self, batch):
        if len(batch) > room and self.step >= 5:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return losses(self, batch)

    monkeypatch.setattr(Probe, "losses", cramped)
    split = run(feed, batch_size=8)[0]
    torch.testing.assert_close(split.state_dict(), whole.state_dict())
    assert not same_weights(split, run(feed, batch_size=2)[0])
    assert "each batch in 4 parts" in messages.text
    room = 0
    with pytest.raises(Fault, match="One sample is too much"):
        run(feed, batch_size=8)


@pytest.mark.parametrize(
    ("limits", "tried", "best"),
    [
        ({"max_latency_ms": 6}, [1, 2, 4, 8], 4),
        ({"max_memory_mb": 2.5}, [1, 2, 4], 2),
        ({"max_batch_size": 6}, [1, 2, 4, 6], 6),
        ({"max_latency_ms": 1000}, [1, 2, 4, 8, 16, 32], 8),
        ({"max_latency_ms": 1}, [1], None),
    ],
)
def test_the_best_throughput_inside_the_limits(limits, tried, best):
    def measure(size):
        """Above 8 the caches overflow, and above 32 the memory."""
        if size > 32:
            raise MemoryError
        time = 2 + size * (1 if size <= 8 else 2)
        return Trial(batch_size=size, median_ms=time, samples_per_second=size / time, peak_memory_bytes=size * 10**6)

    result = find_best(measure, ThroughputConfig(**limits))
    assert [trial.batch_size for trial in result.trials] == tried
    assert (result.best and result.best.batch_size) == best
