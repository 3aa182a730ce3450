"""What this machine's GPU offers, and how much of the time it works."""

import functools
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from slimgate.pipelines.doctor.machine import check_compute

Readings = list[tuple[float, float]]  # The time, and the share of the moment before in which a kernel ran.


@functools.cache
def _findings() -> dict[str, str | None]:
    return {x.subject: None if x.state == "ok" else f"{x.subject}: {x.detail}" for x in check_compute(True)}


def lack_of(provider: str) -> str | None:
    """Why ONNX Runtime cannot use `CUDA` or `TensorRT` here."""
    return _findings()["GPU"] or _findings()[f"{provider} provider"]


@contextmanager
def watching(uuid: str) -> Iterator[Readings]:
    readings: Readings = []
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100", f"--id=GPU-{uuid}"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as process:

        def read() -> None:
            for line in process.stdout or ():
                if line.strip().isdecimal():  # A partitioned card says N/A.
                    readings.append((time.time(), int(line) / 100))

        (reader := threading.Thread(target=read)).start()
        try:
            yield readings
        finally:
            process.terminate()
            reader.join()


def idle_share(readings: Readings, start: float, end: float) -> float | None:
    busy = [share for moment, share in readings if start <= moment <= end]
    return round(1 - sum(busy) / len(busy), 3) if busy else None
