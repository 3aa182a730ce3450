"""Answer raw inputs with a stored bundle, as its registered version does."""

from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.timer import check_installed
from slimgate.core.models.bundle import Stored
from slimgate.core.run.recheck import earlier_report
from slimgate.core.runtimes import onnx_runtime, open_vino
from slimgate.core.serving.served import Served
from slimgate.core.serving.tasks import open_served


def open_for_requests(folder: Path) -> Served:
    stored, report = Stored.open(folder), earlier_report(folder)
    workload = report.workload if report else Workload()
    if stored.onnx is None:
        raise InputError(f"{folder} has no ONNX file.")
    check_installed(workload)
    if workload.runtime == "openvino":
        session = open_vino.open_session(stored.onnx, stored.precision, workload.threads)
    else:
        session = onnx_runtime.open_session(stored.onnx, workload.device, workload.threads)
    if served := open_served(folder, session, workload.batch_size):
        return served
    raise InputError(f"This model does {stored.spec.architecture.task}, and takes only tensors.")
