"""Answer raw inputs with a stored bundle, as its registered version does."""

from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.hardware import pick_device
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.timer import check_installed
from slimgate.core.models.bundle import Stored
from slimgate.core.run.recheck import earlier_report
from slimgate.core.runtimes import onnx_runtime, open_vino
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.serving.served import Served
from slimgate.core.serving.tasks import open_served


def open_for_requests(folder: Path) -> Served:
    stored, report = Stored.open(folder), earlier_report(folder)
    workload = report.workload if report else Workload()
    if stored.onnx is None:
        raise InputError(f"{folder} has no ONNX file.")
    check_installed(workload)
    if workload.runtime == "openvino":
        precision = stored.precision if find_runtime("openvino").has_hardware_for(stored.precision) else "fp32"
        if precision != stored.precision:
            log.warning("This CPU has no instructions for %s, so the model runs in fp32.", stored.precision)
        session = open_vino.open_session(stored.onnx, precision, workload.threads)
    else:
        device = pick_device("auto").type if workload.device == "cuda" else "cpu"
        if device != workload.device:
            log.warning("This model is for a GPU, and this machine has none, so it runs on the CPU.")
        session = onnx_runtime.open_session(stored.onnx, device, workload.threads)
    if served := open_served(folder, session, workload.batch_size):
        return served
    raise InputError(f"This model does {stored.spec.architecture.task}, and takes only tensors.")
