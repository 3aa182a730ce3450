"""The number of threads follows the free cores. The machine is simulated, so nothing here depends on its load."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from slimgate.core.base import cpu_quota, threads
from slimgate.core.base.cpu_load import Reading, take_reading
from slimgate.core.base.cpu_quota import Quota, tightest_quota
from slimgate.core.base.threads import FollowingSession, ThreadCount, fixed_threads, follow_now, following_free_cores


class Machine:
    """Shares its cores evenly among all threads that want one, as Linux does."""

    def __init__(self, cores, hogs=0, quota=None):
        self.hogs = hogs
        self.reading = Reading(0.0, dict.fromkeys(range(cores), 0.0), 0.0, 0.0, quota and Quota(quota, 0.0))

    def run(self, own_threads, hogs_give_way=False, hogs_in_quota=False):
        """For one second."""
        last, cores = self.reading, len(self.reading.busy)
        all_work = min(cores, own_threads + self.hogs)
        own = own_threads if hogs_give_way else all_work * own_threads / (own_threads + self.hogs)
        used = all_work if hogs_in_quota else own
        self.reading = Reading(
            clock=last.clock + 1,
            busy={core: seconds + all_work / cores for core, seconds in last.busy.items()},
            own=last.own + own,
            waited=last.waited + own_threads - own,
            quota=last.quota and Quota(last.quota.cores, last.quota.used_seconds + used),
        )
        return self.reading


def settle(count, machine, readings=5, **how):
    for _ in range(readings):
        count.update(machine.run(count.wanted, **how))
    return count.wanted


@pytest.mark.parametrize(
    ("cores", "hogs", "left"), [(2, 0, 2), (2, 1, 1), (2, 4, 1), (4, 1, 3), (8, 4, 4), (16, 8, 8), (64, 1, 63)]
)
def test_the_count_goes_to_the_free_cores_and_comes_back(cores, hogs, left):
    machine = Machine(cores)
    count = ThreadCount(cores, machine.reading)
    assert settle(count, machine) == cores
    machine.hogs = hogs
    assert settle(count, machine) == left
    machine.hogs = 0
    assert settle(count, machine, readings=1) == cores


def test_one_reading_is_enough_on_two_cores():
    machine = Machine(2, hogs=1)
    count = ThreadCount(2, machine.reading)
    assert [settle(count, machine, readings=1) for _ in range(4)] == [1, 1, 1, 1]
    assert count.free_share == pytest.approx((4 / 3 + 3) / 8)


def test_a_light_load_costs_no_thread():
    machine = Machine(2, hogs=0.2)
    assert settle(ThreadCount(2, machine.reading), machine) == 2


def test_the_ceiling_holds_on_an_idle_machine():
    machine = Machine(16)
    count = ThreadCount(3, machine.reading)
    assert (settle(count, machine), count.free_share) == (3, 1)


def test_others_that_give_way_cost_no_thread_even_while_the_run_uses_only_one():
    machine = Machine(16, hogs=40)
    count = ThreadCount(4, machine.reading)
    count.update(machine.run(1, hogs_give_way=True))
    assert count.wanted == 4


def test_a_system_that_does_not_count_waiting_goes_by_the_load_alone():
    machine = Machine(2, hogs=1)
    count = ThreadCount(2, replace(machine.reading, waited=None))
    count.update(replace(machine.run(2), waited=None))
    assert count.wanted == 1


@pytest.mark.parametrize(("quota", "left"), [(0.5, 1), (1.5, 1), (1.9, 2), (4, 4)])
def test_a_quota_holds_from_the_start(quota, left):
    machine = Machine(64, quota=quota)
    count = ThreadCount(64, machine.reading)
    assert (count.wanted, settle(count, machine)) == (left, left)


def test_a_neighbour_in_the_same_container_draws_on_the_quota():
    machine = Machine(64, hogs=1, quota=4)
    count = ThreadCount(64, machine.reading)
    assert (settle(count, machine), settle(count, machine, hogs_in_quota=True)) == (4, 3)


def test_cores_that_are_taken_away_during_a_run():
    machine = Machine(8)
    count = ThreadCount(8, machine.reading)
    count.update(replace(machine.run(2), busy={0: 1.0, 1: 1.0}))
    assert count.wanted == 2


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000", "cpu.stat": "usage_usec 2000000\nuser_usec 1"}, (1.5, 2)),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000"}, (2, None)),
        ("1:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100000"}, None),
        (
            "2:memory:/\n1:cpu,cpuacct:/docker/abc",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000", "cpu/cpuacct.usage": "3000000000"},
            (0.5, 3),
        ),
    ],
)
def test_quotas_of_both_versions_of_cgroups(membership, files, expected, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(cpu_quota, "_ROOT", tmp_path)
    monkeypatch.setattr(cpu_quota, "_MEMBERSHIP", tmp_path / "membership")
    assert tightest_quota() == expected


def test_a_real_reading_covers_this_process_and_its_cores():
    before = take_reading()
    while time.process_time() < before.own + 0.05:
        pass
    after = take_reading()
    assert after.busy.keys() == os.sched_getaffinity(0)
    assert after.own - before.own >= 0.05
    assert sum(after.busy.values()) > sum(before.busy.values())


@pytest.fixture
def machine(monkeypatch):
    """Has two cores, which the watcher reads every millisecond."""
    machine, usual = Machine(2), torch.get_num_threads()
    monkeypatch.setattr(threads, "take_reading", lambda: machine.run(2))
    monkeypatch.setattr(threads, "_SECONDS_BETWEEN_READINGS", 0.001)
    torch.set_num_threads(2)
    yield machine
    torch.set_num_threads(usual)


def reaches(count, ask=torch.get_num_threads):
    deadline = time.monotonic() + 10
    while ask() != count and time.monotonic() < deadline:
        time.sleep(0.001)
    return ask() == count


def test_pytorch_follows_in_any_code_and_gets_its_count_back(machine):
    before = threading.active_count()
    with following_free_cores(), following_free_cores():
        for machine.hogs, count in [(1, 1), (0, 2), (1, 1)]:
            assert reaches(count)
        assert threads.most_threads() == 2
    assert (torch.get_num_threads(), threading.active_count()) == (2, before)


def test_a_run_outside_the_main_thread_follows_too(machine):
    @following_free_cores()
    def run():
        machine.hogs = 1
        return reaches(1, follow_now)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run).result()


def test_a_timing_keeps_its_threads(machine):
    with following_free_cores():
        with fixed_threads():
            machine.hogs = 1
            time.sleep(0.05)
            assert follow_now() == 2
        assert reaches(1)


@pytest.mark.parametrize(("life", "expected"), [(0, [2, 1, 2]), (1e12, [2, 2, 2])])
def test_a_session_is_opened_again_unless_that_costs_too_much(machine, monkeypatch, life, expected):
    monkeypatch.setattr(threads, "_SESSION_LIFE", life)
    with following_free_cores():
        session, used = FollowingSession(lambda count: lambda _: count), []
        for machine.hogs, count in [(0, 2), (1, 1), (0, 2)]:
            assert reaches(count)
            used.append(session(None))
    assert used == expected
