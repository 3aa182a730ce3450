"""Eager PyTorch on CPU and CUDA."""

import torch

from slimgate.core.data.batch import Inputs
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.kv_cache import CachedStep
from slimgate.core.base.hardware import pick_device
from slimgate.core.models.folding import folded_copy
from slimgate.core.config.recipe import Workload


class TorchRunner:
    def __init__(self, bundle: Bundle, workload: Workload, inputs: Inputs) -> None:
        self._device = pick_device(workload.device)
        self._threads = workload.threads
        dtype = torch.float16 if bundle.precision == "fp16" else torch.float32
        self._model = folded_copy(bundle, self._device).to(dtype)
        if workload.phase == "decode":
            self._model = step = CachedStep(self._model.model)
            inputs = step.with_blank_cache(inputs)
        self._inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs.to(self._device)]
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
