"""A simulated machine for the timer."""

from contextlib import contextmanager

from slimgate.core.config.recipe import Workload
from slimgate.core.measure.timer import compare


class Machine:
    """Its teacher takes 20 ms and its student 10. As on a GPU, work reaches the clock when it is synchronised.

    Each of these takes the number of a call: `slowdown` stretches its CPU time, `queued` gives the seconds that its
    worker waits for a core while the caller spins, and `stopped` those for which the caller has no core.
    """

    has_fine_cpu_clock = True
    gpu_shared_until = 0.0

    def __init__(self, slowdown=lambda call: 1, queued=lambda call: 0, stopped=lambda call: 0):
        self.wall = self.cpu = self.in_queue = self.rested = 0.0
        self.calls, self.is_first, self.slowdown, self.queued, self.stopped = [], False, slowdown, queued, stopped

    def now(self):
        return self.wall

    def cpu_time(self):
        return self.cpu

    def waited(self):
        return self.in_queue

    def gpu_load(self):
        return float(self.wall < self.gpu_shared_until)

    def sleep(self, seconds):
        self.wall, self.rested = self.wall + seconds, seconds

    @contextmanager
    def precedence(self):
        self.is_first = True
        yield
        self.is_first = False

    def runner(self, name, seconds):
        machine = self

        class Runner:
            cold = 100

            def run(self):
                machine.calls.append(name)

            def synchronize(self):
                call = len(machine.calls) - 1
                call += (call % 2 == 0) != (name == "teacher")  # The teacher's are even.
                queued = machine.queued(call)
                on_core, self.cold = seconds * self.cold * machine.slowdown(call) + queued, 1
                machine.cpu += on_core
                machine.in_queue += queued
                machine.wall += on_core + machine.stopped(call)

        return Runner()

    def compare(self, pairs, seconds=0.0, **workload):
        return compare(
            lambda: [self.runner("teacher", 0.02), self.runner("student", 0.01)],
            Workload(**workload),
            pairs,
            self,
            least_seconds=seconds,
        )
