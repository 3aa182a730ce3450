"""Eager PyTorch on CPU and CUDA."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from slimgate.core.base.hardware import pick_device
from slimgate.core.config.recipe import Precision, Workload
from slimgate.core.data.batch import Inputs
from slimgate.core.feeding.inference import folded_copy
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.runtime import Runner, Runtime
from slimgate.core.tasks.plugin import Arrays


class PyTorch(Runtime):
    runs_module = True

    def precisions(self, device: str) -> tuple[Precision, ...]:
        return ("fp32", "fp16") if device == "cuda" else ("fp32",)

    def runner(self, model: Bundle, workload: Workload, example: Arrays) -> Runner:
        return self.runners(model, workload, [example])[0]

    def runners(self, model: Bundle, workload: Workload, examples: list[Arrays]) -> list[Runner]:
        module = _loaded(model, workload.device)
        return [_TorchRunner(model, module, workload, example) for example in examples]

    def predictor(self, model: Bundle, device: str, threads: int) -> Callable[[Arrays], np.ndarray]:
        module = _loaded(model, device)
        return torch.no_grad()(lambda arrays: module(*_inputs_of(module, arrays)).float().cpu().numpy())


def _loaded(bundle: Bundle, device: str) -> nn.Module:
    # It moves last, so that a card never holds the fp32 weights of an fp16 model.
    module = folded_copy(bundle, torch.device("cpu"))
    module = module.float() if bundle.spec.architecture.compact else module
    for layer in module.modules() if bundle.precision == "fp16" else ():
        # Rounded, rotary frequencies turn late tokens by the wrong angle.
        if not any(name.endswith("inv_freq") for name, _ in layer.named_buffers(recurse=False)):
            layer._apply(lambda x: x.half() if x.is_floating_point() else x, recurse=False)
    return module.to(pick_device(device))


def _inputs_of(module: nn.Module, arrays: Arrays) -> Inputs:
    weight, tensors = next(module.parameters()), {name: torch.from_numpy(x) for name, x in arrays.items()}
    return Inputs({name: x.to(weight if x.is_floating_point() else weight.device) for name, x in tensors.items()})


class _TorchRunner:
    def __init__(self, bundle: Bundle, module: nn.Module, workload: Workload, example: Arrays) -> None:
        self._threads = workload.threads
        self._model, self._inputs = bundle.spec.task.timed_module(module, _inputs_of(module, example), workload)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if workload.device == "cuda" else []

    def run(self) -> None:
        # The thread count is global, and training wants its own back.
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.inference_mode():
                self._mark(0)
                self._model(*self._inputs)
                self._mark(1)
        finally:
            torch.set_num_threads(threads)

    def synchronize(self) -> float | None:
        if not self._events:
            return None
        start, end = self._events
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def _mark(self, event: int) -> None:
        if self._events:
            self._events[event].record()
