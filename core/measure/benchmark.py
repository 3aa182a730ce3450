"""The figures of a student beside its teacher, on the user's workload."""

import gzip
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from slimgate.core.base.hardware import Hardware, identify_hardware
from slimgate.core.base.progress import log
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import WEIGHTS_ONLY, Precision, Workload
from slimgate.core.config.section import Count
from slimgate.core.feeding.effort import Effort, count_macs, count_work
from slimgate.core.measure.memory import peak_memory
from slimgate.core.measure.timer import BUSY_ABOVE, Comparison, export_for_timing, time_against, timed_inputs
from slimgate.core.models.bundle import WEIGHTS, Bundle
from slimgate.core.models.memory_needs import count_weights
from slimgate.core.runtimes.export import DRAFT, export_baseline, exporter_of
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import Execution, find_runtime

_LATENCIES_KEPT = 200


class Performance(Record):
    median_ms: float
    p95_ms: float
    spread_ms: float  # The interquartile range.
    samples_per_second: float
    peak_memory_bytes: int
    size_bytes: int
    parameters: int
    macs: int  # These are for one sample.
    # Medians of a language model: for all tokens at once, and for the last one with the others in the cache.
    prefill_ms: float | None = None
    decode_ms: float | None = None
    # Only where the student is sparse.
    zeros: float | None = None
    compressed_bytes: int | None = None
    latencies_ms: list[float] = []  # Timed calls in rising order, thinned evenly.

    def latency_ms(self, workload: Workload) -> float:
        """The one that a target is for."""
        return self.p95_ms if workload.percentile == 95 else self.median_ms


class Benchmark(Record):
    workload: Workload
    hardware: Hardware
    execution: Execution | None = None  # This says how the student was run.
    pairs: int
    speedup: float
    speedup_interval: tuple[float, float]
    # Of the unpruned teacher at the student's precision, where that is not fp32.
    precision_speedup: float | None
    teacher: Performance
    student: Performance
    timing_warning: str | None = None
    baseline_precision: Precision = "fp32"


def benchmark(
    teacher: Bundle, student: Bundle, precision: PrecisionPlan, workload: Workload, pairs: Count
) -> Benchmark:
    """Times the student's own file or, briefly, a quick export if it has none yet."""
    pairs = Effort.of_timing(teacher, workload).verdict_pairs(pairs)
    is_teacher = student.is_whole and not student.file and precision.is_exact
    shipped = student if student.file or is_teacher else export_for_timing(student, precision, workload.runtime)
    # By the student's exporter, so that a speed-up is never that of the exporter.
    baseline = export_baseline(
        teacher, workload.runtime, precision.baseline, exporter_of(shipped.onnx) if shipped.onnx else DRAFT
    )
    shipped, few = baseline if is_teacher else shipped, max(3, pairs // 4)
    if workload.tensorrt and shipped.onnx and any(node.domain for node in shipped.onnx.graph().graph.node):
        log.warning("This file was not made for TensorRT, which leaves its fused operators to the CUDA provider.")
    comparison = time_against(
        baseline, shipped, workload, pairs if student.file else few, is_verdict=bool(student.file)
    )
    others = {x: workload.model_copy(update={"phase": x}) for x in teacher.spec.task.phases}
    phases = {x: comparison if y == workload else time_against(baseline, shipped, y, few) for x, y in others.items()}
    precision_speedup = None
    if not precision.is_exact and student.has_teacher_graph:
        precision_speedup = comparison.speedup
    elif not precision.is_exact:
        converted = export_for_timing(teacher, precision, workload.runtime)
        draft = export_baseline(teacher, workload.runtime, precision.baseline)
        precision_speedup = time_against(draft, converted, workload, few).speedup

    runtime, example = find_runtime(workload.runtime), timed_inputs(teacher.spec, workload)
    execution = runtime.describe(shipped, workload, example)
    if execution and (nodes := execution.cpu_nodes):
        log.warning(
            "%d nodes fell back to the CPU, such as %s. The timing includes their copies.", len(nodes), nodes[0]
        )
    shares = np.linspace(0, 1, min(comparison.baseline.size, _LATENCIES_KEPT))
    peaks: dict[int, int] = {}

    def performance(exported: Bundle, role: str) -> Performance:
        milliseconds = getattr(comparison, role)
        low, median, high, p95 = np.quantile(milliseconds, [0.25, 0.5, 0.75, 0.95]).tolist()
        with tempfile.TemporaryDirectory() as folder:
            exported.save(Path(folder))
            assert exported.file is not None
            size = Path(folder, WEIGHTS).stat().st_size if runtime.runs_module else exported.file.size
            if id(exported) not in peaks:  # Each takes a new process, and an unpruned student is the baseline itself.
                peaks[id(exported)] = peak_memory(Path(folder), workload, example)
        medians: dict[str, Any] = {
            f"{phase}_ms": float(np.median(getattr(timed, role))) for phase, timed in phases.items()
        }
        return Performance(
            median_ms=median,
            p95_ms=p95,
            spread_ms=high - low,
            samples_per_second=1000 * workload.batch_size / milliseconds.mean(),
            peak_memory_bytes=peaks[id(exported)],
            size_bytes=size,
            parameters=count_weights(exported.model),
            macs=count_macs(
                count_work(teacher.formed(exported.spec.form)), exported.structure.fractions(exported.spec.plan)
            ),
            latencies_ms=np.quantile(milliseconds, shares, method="nearest").round(5).tolist(),
            **(describe_zeros(exported) if student.spec.sparse else {}) | medians,
        )

    return Benchmark(
        workload=teacher.spec.sized(workload),
        hardware=identify_hardware(),
        execution=execution,
        pairs=comparison.baseline.size,
        speedup=comparison.speedup,
        speedup_interval=comparison.speedup_interval(),
        precision_speedup=precision_speedup,
        teacher=performance(baseline, "baseline"),
        student=performance(shipped, "candidate"),
        timing_warning=_timing_warning(comparison),
        # A GGUF file holds the teacher's weights as they are, and those of a large model are in bf16.
        baseline_precision="bf16" if baseline.gguf and teacher.spec.architecture.compact else "fp32",
    )


def _timing_warning(comparison: Comparison) -> str | None:
    if comparison.disturbed <= BUSY_ABOVE:
        return None
    return (
        f"The machine was busy: up to {comparison.disturbed:.0%} of the timed calls waited for a core or the GPU. "
        "The figures leave that out, but shared caches can still add to the milliseconds."
    )


def describe_zeros(exported: Bundle) -> dict[str, Any]:
    """The share counts every matrix and kernel in the file, those that were left dense too."""
    assert exported.onnx is not None
    tensors = (x for x in onnx.load(exported.onnx.path).graph.initializer if len(x.dims) > 1)
    matrices: Iterable[Any] = map(onnx.numpy_helper.to_array, tensors)
    if exported.precision in WEIGHTS_ONLY:  # There a zero has another code.
        matrices = (x.detach().float().numpy() for x in exported.model.parameters() if x.ndim > 1)
    zeros, total = np.sum([[(x == 0).sum(), x.size] for x in matrices], axis=0)
    return {
        "zeros": float(zeros / total),
        "compressed_bytes": sum(len(gzip.compress(x, 6)) for x in exported.onnx.contents()),
    }
