"""Eager PyTorch on CPU and CUDA."""

import torch

from slimgate.core.export.bundle import Bundle
from slimgate.core.hardware import pick_device
from slimgate.core.models.folding import folded_copy
from slimgate.core.recipe import Workload


class TorchRunner:
    def __init__(self, bundle: Bundle, workload: Workload) -> None:
        self._device = pick_device(workload.device)
        self._threads = workload.threads
        dtype = torch.float16 if bundle.precision == "fp16" else torch.float32
        self._model = folded_copy(bundle, self._device).to(dtype)
        self._input = bundle.example(workload.batch_size).to(self._device, dtype)

    def run(self) -> None:
        # The thread count is global, and training wants its own back.
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.inference_mode():
                self._model(self._input)
        finally:
            torch.set_num_threads(threads)

    def synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
