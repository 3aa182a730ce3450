"""Mixed precision, evaluation mode and BatchNorm statistics."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from slimgate.core.base.hardware import cpu_features
from slimgate.core.data.batch import Inputs


def compute_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "off": torch.float32}[setting]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Emulated bf16 is slower than fp32.
    return torch.bfloat16 if cpu_features() & {"avx512_bf16", "amx_bf16"} else torch.float32


def autocast(setting: str, device: torch.device) -> torch.autocast:
    dtype = compute_dtype(setting, device)
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@torch.no_grad()
def recalibrate_batchnorm(model: nn.Module, batches: Iterable[Inputs]) -> None:
    """Replace the running statistics with their plain mean over `batches`, with dropout off."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)}
    with evaluating(model):
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
            norm.train()
        for inputs in batches:
            model(*inputs)
    for norm, momentum in momenta.items():
        norm.momentum = momentum


@torch.no_grad()
def rebase_batchnorm(model: nn.Module, batches: Iterable[Inputs]) -> None:
    """Recalibrate without changing what the model computes: scale and shift absorb the difference.

    After a refit the stored statistics are the teacher's, so a plain switch to batch statistics would undo it.
    """
    norms = [norm for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)]
    seen: dict[nn.Module, list[torch.Tensor]] = {norm: [] for norm in norms}

    def watch(norm: nn.Module, args: tuple[torch.Tensor]) -> None:
        seen[norm].append(torch.stack(torch.var_mean(args[0], (0, 2, 3))))

    with evaluating(model), ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(watch))
        for inputs in batches:
            model(*inputs)
    for norm in norms:
        assert norm.running_mean is not None and norm.running_var is not None
        variance, mean = torch.stack(seen[norm]).mean(0)
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        norm.bias.add_(gain * (mean - norm.running_mean))
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
