import os
import time

import numpy as np
import pytest

from slimgate.core import Withheld
from slimgate.core.measure.host import Host
from tests.machine import Machine


def teacher_only(seconds):
    """A longer call is interrupted more often, which made a model of 2× measure 4×."""
    return lambda call: seconds * (call % 2 == 0)


def test_the_timer_alternates_synchronises_and_discards_warm_up():
    machine = Machine()
    comparison = machine.compare(60)
    assert machine.calls == ["teacher", "student"] * (len(machine.calls) // 2)
    assert (comparison.baseline.size, comparison.disturbed) == (60, 0)
    np.testing.assert_allclose(comparison.baseline, 20)
    np.testing.assert_allclose(comparison.candidate, 10)


def test_a_machine_that_slows_down_does_not_change_the_ratio():
    assert Machine(lambda call: 1 + call // 20).compare(60).speedup == pytest.approx(2)


def test_the_interval_holds_the_true_ratio_and_widens_with_noise():
    def interval(noise):
        rng = np.random.default_rng(0)
        return Machine(lambda call: rng.lognormal(0, noise)).compare(120).speedup_interval()

    (low, high), (wide_low, wide_high) = interval(0.02), interval(0.2)
    assert wide_low < low < 2 < high < wide_high


def test_a_spread_timing_lasts_and_its_interval_covers_a_neighbour_that_comes_late():
    def slowdown(call):
        return 1.25 if call % 2 == 0 and call > 500 else 1

    brief, spread = Machine(slowdown).compare(60), (machine := Machine(slowdown)).compare(60, seconds=45)
    assert brief.speedup_interval() == pytest.approx((2, 2))
    assert 45 <= machine.wall < 55 and spread.speedup_interval() == pytest.approx((2, 2.5))


def test_one_thread_is_timed_rightly_although_every_pair_waits():
    comparison = Machine(stopped=teacher_only(0.02)).compare(60)
    assert (comparison.speedup, np.median(comparison.baseline), comparison.disturbed) == pytest.approx((2, 20, 1))


@pytest.mark.parametrize("cause", ["queued", "stopped"])
def test_several_threads_count_only_the_pairs_that_did_not_wait(cause):
    comparison = Machine(**{cause: lambda call: 0.02 * (call % 2 == 0 and call % 40 >= 16)}).compare(60, threads=2)
    assert comparison.baseline.shape == (2, 30)
    np.testing.assert_allclose(comparison.baseline, 20)


def test_a_wait_that_is_booked_late_spoils_the_pair_before_it():
    machine = Machine(lambda call: 1.9 if call % 20 == 0 else 1, lambda call: 0.02 * (call % 20 == 2))
    np.testing.assert_allclose(machine.compare(60, threads=2).baseline, 20)


@pytest.mark.parametrize("workload", [{"threads": 2}, {"device": "cuda"}])
def test_lasting_load_is_waited_out_for_a_bounded_time_and_then_withheld(workload):
    machine = Machine(queued=teacher_only(0.02))
    with pytest.raises(Withheld, match="too busy"):
        machine.compare(60, **workload)
    assert 60 <= machine.wall < 70
    assert not machine.is_first


def test_a_gpu_that_another_process_uses_is_waited_for_and_never_timed():
    machine = Machine(slowdown=lambda call: 3 if machine.gpu_load() else 1)
    machine.gpu_shared_until = 30
    np.testing.assert_allclose(machine.compare(60, device="cuda").baseline, 20)

    machine.gpu_shared_until = np.inf
    with pytest.raises(Withheld, match="too busy"):
        machine.compare(60, device="cuda")
    assert machine.compare(60).speedup == pytest.approx(2)


@pytest.mark.parametrize("workload", [{"threads": 2}, {"device": "cuda"}])
def test_a_quick_baseline_does_not_pay_for_the_timers_own_pause(workload):
    class ColdAfterEachReading(Machine):
        last_reading = 0

        def waited(self):
            self.last_reading = len(self.calls)
            return 0.0

    def slowdown(_):
        return 0.125 if len(machine.calls) == machine.last_reading + 1 else 0.1

    machine = ColdAfterEachReading(slowdown)
    assert machine.compare(60, **workload).speedup == pytest.approx(2)


def test_load_that_ends_is_outlasted():
    machine = Machine(queued=lambda call: teacher_only(0.02)(call) * (machine.wall < 30))
    assert machine.compare(60, threads=2).speedup == pytest.approx(2)


def test_precedence_gets_past_other_processes_and_is_given_back():
    machine = Machine(queued=lambda call: teacher_only(0.02)(call) * (not machine.is_first))
    assert (machine.compare(60, threads=2).speedup, machine.rested, machine.is_first) == (pytest.approx(2), 0, False)


def test_rests_get_past_a_quota():
    machine = Machine(stopped=lambda call: teacher_only(0.02)(call) * (machine.rested < 0.05))
    assert machine.compare(60, threads=2).speedup == pytest.approx(2)


def test_scattered_ratios_on_a_busy_machine_are_repeated_until_they_agree_or_withheld():
    def timed(noise, pairs=30):
        rng = np.random.default_rng(0)
        return Machine(lambda call: rng.lognormal(0, noise), stopped=teacher_only(0.02)).compare(pairs)

    assert timed(0.1, pairs=16).baseline.size == 16
    comparison = timed(0.2)
    assert comparison.baseline.size > 30
    assert comparison.speedup == pytest.approx(2, rel=0.05)
    with pytest.raises(Withheld):
        timed(1.5)


def test_a_cpu_clock_that_counts_in_ticks_is_not_used():
    machine = Machine()
    machine.cpu_time, machine.has_fine_cpu_clock = lambda: machine.cpu // 0.03 * 0.03, False
    np.testing.assert_allclose(machine.compare(60).candidate, 10)


def test_a_cpu_clock_that_counts_in_ticks_still_shows_a_busy_session():
    machine = Machine(stopped=teacher_only(0.02))
    machine.cpu_time, machine.has_fine_cpu_clock = lambda: machine.cpu // 0.01 * 0.01, False
    with pytest.raises(Withheld):
        machine.compare(60)


def test_the_real_host_counts_no_sleep_as_work_and_restores_its_priority():
    host, usual = Host(), os.getpriority(os.PRIO_PROCESS, 0)
    with host.precedence():
        assert os.getpriority(os.PRIO_PROCESS, 0) in (usual, -20)
        start, cpu, waited = host.now(), host.cpu_time(), host.waited()
        time.sleep(0.05)
    assert host.cpu_time() - cpu < host.now() - start
    assert host.waited() >= waited >= 0
    assert os.getpriority(os.PRIO_PROCESS, 0) == usual
