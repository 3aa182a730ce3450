"""Load a model into the workload's runtime, and time two of them."""

from slimgate.core.data.batch import IDS, Inputs
from slimgate.core.base.errors import InputError
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.base.hardware import identify_hardware, pick_device, yield_gpu_memory
from slimgate.core.measure.host import Host
from slimgate.core.runtimes.onnx_runtime import OnnxRunner
from slimgate.core.measure.timer import Comparison, Runner, compare
from slimgate.core.runtimes.pytorch import TorchRunner
from slimgate.core.config.recipe import Workload


def check_workload(workload: Workload) -> None:
    pick_device(workload.device)
    if workload.threads > (cores := identify_hardware().cores):
        raise InputError(f"workload.threads is {workload.threads}, but this machine has {cores} cores to time on.")


def timed_inputs(bundle: Bundle | Stored, workload: Workload) -> Inputs:
    """In decoding, all tokens but the last are in the cache."""
    inputs = bundle.spec.preprocessing.example(workload.batch_size)
    return Inputs(inputs.tensors | {IDS: inputs.tensors[IDS][:, -1:]}) if workload.phase == "decode" else inputs


def open_runner(exported: Bundle | Stored, workload: Workload) -> Runner:
    inputs = timed_inputs(exported, workload)
    if workload.runtime == "pytorch":
        assert isinstance(exported, Bundle)
        return TorchRunner(exported, workload, inputs)
    assert exported.onnx is not None
    return OnnxRunner(exported.onnx, exported.precision, workload, inputs.arrays())


def time_against(baseline: Bundle | Stored, candidate: Bundle | Stored, workload: Workload, pairs: int) -> Comparison:
    yield_gpu_memory()
    return compare(lambda: [open_runner(model, workload) for model in (baseline, candidate)], workload, pairs, Host())
