"""Load a model into the workload's runtime, and time two of them."""

from slimgate.core.base.errors import InputError
from slimgate.core.base.hardware import identify_hardware, pick_device, yield_gpu_memory
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.host import Host
from slimgate.core.measure.timer import Comparison, compare
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.models.task import Arrays
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime


def check_workload(workload: Workload) -> None:
    pick_device(workload.device)
    if workload.threads > (cores := identify_hardware().cores):
        raise InputError(f"workload.threads is {workload.threads}, but this machine has {cores} cores to time on.")


def timed_inputs(spec: ModelSpec, workload: Workload) -> Arrays:
    return spec.task.timed_inputs(spec.preprocessing.example(workload.batch_size), workload).arrays()


def time_against(baseline: Bundle | Stored, candidate: Bundle | Stored, workload: Workload, pairs: int) -> Comparison:
    yield_gpu_memory()
    runtime, models = find_runtime(workload.runtime), (baseline, candidate)
    return compare(
        lambda: [runtime.runner(x, workload, timed_inputs(x.spec, workload)) for x in models], workload, pairs, Host()
    )


def export_for_timing(bundle: Bundle, plan: PrecisionPlan, runtime: str = "onnxruntime") -> Bundle:
    # Calibration ranges do not change the latency, so one random input will do.
    return find_runtime(runtime).export(export_onnx(bundle), plan, [bundle.example(1)])
