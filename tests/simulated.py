"""Stand-ins for the measurements of a whole run, so that its decisions do not depend on the machine's noise."""

import numpy as np

from slimgate.core.feeding.effort import count_macs, count_work
from slimgate.core.measure import benchmark, latency_profile
from slimgate.core.measure.timer import Comparison
from slimgate.core.precision import survey, tune

INT8_GAIN = 1.5


def time_by_macs(baseline, candidate, *_, **__):
    def milliseconds(bundle):
        macs = count_macs(count_work(bundle), bundle.structure.fractions({}))
        return np.full((1, 3), 1e-6 * macs / (INT8_GAIN if bundle.precision == "int8" else 1))

    return Comparison(milliseconds(baseline), milliseconds(candidate))


def simulate_timer(assign=setattr, timer=time_by_macs):
    """By default, latency follows arithmetic. Within a test's own process, `assign` is `monkeypatch.setattr`."""
    for module in (benchmark, latency_profile, survey, tune):
        assign(module, "time_against", timer)


def skip_peak_memory():
    """A run would start four more interpreters for it, which is a third of a tiny run's time."""
    benchmark.peak_memory = lambda *_: 1
