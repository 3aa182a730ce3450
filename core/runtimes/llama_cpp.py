"""llama.cpp on a CPU, for language models. It reads a GGUF file."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from slimgate.core.base.errors import InputError
from slimgate.core.base.process_memory import release_freed
from slimgate.core.config.recipe import WEIGHTS_ONLY, Precision, Workload
from slimgate.core.models.model_file import GgufFile
from slimgate.core.runtimes.runtime import Runner, Runtime
from slimgate.core.serving.llama_cpp import Session


class LlamaCpp(Runtime):
    extra = "llama-cpp"

    def precisions(self, device: str) -> tuple[Precision, ...]:
        return ("fp32", *WEIGHTS_ONLY) if device == "cpu" else ()

    def is_installed(self) -> bool:
        return all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))

    def runner(self, model: Any, workload: Workload, example: dict[str, np.ndarray]) -> Runner:
        return _Runner(open_session(model.gguf, workload.threads), example, workload.logits == "all")

    def predictor(self, model: Any, device: str, threads: int) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        session = open_session(model.gguf, threads)
        return lambda arrays: session.run(None, arrays)[0]


def open_session(file: GgufFile, threads: int) -> Session:
    release_freed()  # Writing a file frees about as much memory as its session takes.
    try:
        return Session(file.path, threads)
    except RuntimeError as error:
        raise InputError(str(error)) from error


class _Runner:
    """The tokens that the mask has beyond the ids are in the cache before each call."""

    def __init__(self, session: Session, example: dict[str, np.ndarray], all_logits: bool) -> None:
        self._ids, self._all_logits = example["input_ids"], all_logits
        texts, length = example["attention_mask"].shape
        self._cache, self._cached = session.open_cache(length, texts), length - self._ids.shape[1]
        if self._cached:
            self._cache.decode(np.resize(self._ids, (texts, self._cached)), all_logits=False)

    def run(self) -> None:
        self._cache.keep(self._cached)
        self._cache.decode(self._ids, self._all_logits)

    def synchronize(self) -> None:
        pass
