"""Prometheus metrics, by which the promised latency can be checked in service."""

import threading
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

# These are in seconds, from 0.1 ms to 2 min. Each bound is a fifth above the last, so a median is known to about a
# tenth.
_BUCKETS = [float(f"{1e-4 * 1.2**step:.3g}") for step in range(78)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Histogram(
            "slimgate_request_seconds",
            "From a request's arrival to the end of its answer.",
            ["version", "route", "status"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.calls = Histogram(
            "slimgate_model_seconds",
            "What the verdict has timed: one call of a graph or, in the phase `request`, all that write one text.",
            ["version", "phase"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.promised = Gauge(
            "slimgate_promised_seconds",
            "The latency in the verdict of the version that now answers.",
            ["version", "percentile"],
            registry=registry,
        )
        self.failed_changes = Counter(
            "slimgate_failed_changes", "Tries to follow the alias that have failed.", registry=registry
        )


class TimedSession:
    """Times each call. Calls beyond what the cores can hold wait their turn, as they would only slow each other."""

    def __init__(self, session: Any, metrics: Metrics, version: str, turns: threading.Semaphore) -> None:
        self._session, self._metrics, self._version = session, metrics, version
        self._turns = turns

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, names: None, arrays: dict[str, Any]) -> Any:
        with self._turns, self._metrics.calls.labels(self._version, _phase(arrays)).time():
            return self._session.run(names, arrays)


def _phase(arrays: dict[str, Any]) -> str:
    if not any(name.startswith("past_key_values") for name in arrays):
        return "whole"
    return "decode" if arrays["input_ids"].shape[1:] == (1,) else "prefill"
