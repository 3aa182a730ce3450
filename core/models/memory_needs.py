"""Refuse a model that will not fit into memory, before the work."""

import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.hardware import usable_memory
from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.base.progress import log
from slimgate.core.models.graphs.module import graph_in
from slimgate.core.structure.compact import is_compact
from slimgate.core.structure.layers import is_language_model

LARGE = 2.1e9  # This counts bytes in fp32. Smaller models are always tried.
# Each weight is held as teacher, student, gradient, two moments, whitening's start and the best state.
TRAINING_BYTES = 28
_COPIES = 6  # Teacher, student, their files and sessions.
_PROCESS_BYTES, _SESSION_BYTES = 2e9, 6  # The second is for each weight, of the teacher and the student together.


def count_weights(model: nn.Module) -> int:
    if graph := graph_in(model):
        return graph.facts.weights
    return sum(parameter.numel() for parameter in model.parameters())


def check_size(model: nn.Module, runtime: str = "onnxruntime") -> None:
    size, memory = 4 * count_weights(model), usable_memory()
    needed = _untrained(model, runtime) if is_language_model(model) else _COPIES * size
    if size > LARGE and needed > memory:
        raise InputError(
            f"This model takes {size / 1e9:.1f} GB in fp32. A run needs about {needed / 1e9:.0f} GB, "
            f"and this machine has {memory / 1e9:.0f}."
        )


def announce_memory(language_model: nn.Module, runtime: str) -> None:
    rounding, training = _untrained(language_model, runtime), TRAINING_BYTES * count_weights(language_model)
    log.info("This run needs about %.0f GB, or %.0f if it must prune.", rounding / 1e9, (rounding + training) / 1e9)


def why_untrainable(model: nn.Module, device: torch.device) -> str | None:
    """On a GPU, the loops have ways of their own to make room."""
    needed, memory = _untrained(model) + TRAINING_BYTES * count_weights(model), usable_memory()
    if device.type != "cpu" or not is_language_model(model) or 4 * count_weights(model) <= LARGE or needed <= memory:
        return None
    return f"To be pruned or trained, this model needs about {needed / 1e9:.0f} GB, of {memory / 1e9:.0f} here."


def check_training_memory(model: nn.Module, device: torch.device) -> None:
    if why := why_untrainable(model, device):
        raise InputError(f"{why} Ask for no more than its precision gives alone.")


def _untrained(model: nn.Module, runtime: str = "onnxruntime") -> float:
    if runtime == LLAMA_CPP and is_compact(model):  # Its baseline is in bf16 too.
        return _PROCESS_BYTES + 2 * 2 * count_weights(model)
    return _PROCESS_BYTES + (_SESSION_BYTES + 2 * (2 if is_compact(model) else 4)) * count_weights(model)
