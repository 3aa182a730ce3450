"""OpenVINO on a CPU. It reads the ONNX file, which has only standard operators."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.config.recipe import Precision, Workload
from slimgate.core.models.onnx_file import OnnxFile, join_outputs
from slimgate.core.runtimes.decoder.last_logits import with_all_logits
from slimgate.core.runtimes.onnx_runtime import with_blank_cache
from slimgate.core.runtimes.runtime import Runner, Runtime
from slimgate.core.serving.graphs import PAST
from slimgate.core.serving.open_vino import Session, has_bf16


class OpenVino(Runtime):
    extra = "openvino"

    def precisions(self, device: str) -> tuple[Precision, ...]:
        return ("fp32", "bf16", "int8") if device == "cpu" else ()

    def is_installed(self) -> bool:
        return importlib.util.find_spec("openvino") is not None

    def has_hardware_for(self, precision: Precision) -> bool:
        return precision != "bf16" or has_bf16()

    def runner(self, model: Any, workload: Workload, example: dict[str, np.ndarray]) -> Runner:
        return self.runners(model, workload, [example])[0]

    def runners(self, model: Any, workload: Workload, examples: list[dict[str, np.ndarray]]) -> list[Runner]:
        session = open_session(model.onnx, model.precision, workload.threads)
        return [_Runner(session, with_blank_cache(session, example)) for example in examples]

    def predictor(self, model: Any, device: str, threads: int) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        session = open_session(with_all_logits(model.onnx), model.precision, threads)
        answers = slice(1 if any(x.name.startswith(PAST) for x in session.get_inputs()) else None)
        return lambda arrays: join_outputs(session.run(None, with_blank_cache(session, arrays))[answers])


def open_session(file: OnnxFile, precision: Precision, threads: int) -> Session:
    try:
        return Session(file.path, precision, threads)
    except Exception as error:  # Its errors have no other common base.
        cause = str(error).strip().rpartition("\n")[2] or first_line(error)
        raise InputError(f"OpenVINO cannot run this model: {cause}") from error


@dataclass(frozen=True)
class _Runner:
    session: Session
    inputs: dict[str, np.ndarray]

    def run(self) -> None:
        self.session.run(None, self.inputs)

    def synchronize(self) -> None:
        pass
