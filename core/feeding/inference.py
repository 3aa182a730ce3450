"""Running a model in PyTorch: its mode and precision, and its predictions in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache, cached
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from slimgate.core.base.hardware import cpu_features
from slimgate.core.data.batch import Inputs
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import Quality
from slimgate.core.structure.compact import shared_copy
from slimgate.core.structure.layers import Convolution, replace_module, wide_head

_LOGITS_AT_ONCE = 6 * 2**20

# Takes the logits of some predictions, and which predictions they are. Gives means over those predictions.
Terms = Callable[[torch.Tensor, slice], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Logits:
    """For each prediction, this holds its logits or the state from which `head` computes them."""

    values: torch.Tensor
    head: nn.Linear | None = None

    def compute(self, part: slice = slice(None)) -> torch.Tensor:
        return (
            self.values[part] if self.head is None else self.head(self.values[part].to(self.head.weight.device)).float()
        )

    def set_aside(self) -> "Logits":
        """Moves the values to the CPU, to be kept. The states of all held-out tokens would take gigabytes of a GPU."""
        return self if self.head is None else Logits(self.values.cpu(), self.head)

    def mean(self, terms: Terms) -> dict[str, torch.Tensor]:
        """Each term's mean over all predictions. Only the sum of the terms has the right gradient."""
        if self.head is None:
            return terms(self.values, slice(None))
        # The gradient is taken chunk by chunk, at once, so that no chunk's logits wait for the backward pass.
        predictions, weights = (
            self.values.detach().requires_grad_(),
            [x for x in self.head.parameters() if x.requires_grad],
        )
        gradients = [torch.zeros_like(leaf) for leaf in (predictions, *weights)]
        sums: dict[str, torch.Tensor] = defaultdict(lambda: predictions.new_zeros(()))
        for part in chunks(len(predictions), self.head.out_features):
            logits = self.head(predictions[part]).float()
            values = {name: mean * len(logits) for name, mean in terms(logits, part).items()}
            for total, more in zip(
                gradients, torch.autograd.grad(list(values.values()), [predictions, *weights]), strict=True
            ):
                total += more
            for name, value in values.items():
                sums[name] += value.detach()
        link = torch.stack(
            [(x * slope).sum() for x, slope in zip((self.values, *weights), gradients, strict=True)]
        ).sum()
        sums[next(iter(sums))] += link - link.detach()
        return {name: total / len(predictions) for name, total in sums.items()}


def predict(model: Any, inputs: Inputs) -> Logits:
    if head := wide_head(model):
        return Logits(inputs.predicting(model.states(*inputs)).float(), head)
    output = model(*inputs)
    # In training mode, some models add the logits of auxiliary heads.
    return Logits(inputs.predicting(output[0] if isinstance(output, tuple) else output).float())


def chunks(predictions: int, width: int) -> Iterator[slice]:
    size = max(1, _LOGITS_AT_ONCE // width)
    return (slice(start, start + size) for start in range(0, predictions, size))


def freeze_vocabulary(model: nn.Module) -> nn.Module:
    """A short run sees few of the tokens, and their tables would be much of the optimizer's work."""
    tables: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    for layer in filter(None, [*tables, wide_head(model)]):
        layer.requires_grad_(False)
    return model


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


def folded_copy(bundle: Bundle, device: torch.device) -> nn.Module:
    """A frozen copy for inference, with each BatchNorm folded into its convolution."""
    if wide_head(bundle.model):  # It has nothing to fold, and is large.
        return shared_copy(bundle.model).to(device).eval().requires_grad_(False)
    model = bundle.working_copy(device).eval()
    layers = dict(model.named_modules())
    for conv_name, norm_name in bundle.structure.folds:
        conv, norm = layers.get(conv_name), layers.get(norm_name)
        if isinstance(conv, Convolution) and isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
            replace_module(model, conv_name, fuse_conv_bn_eval(conv, norm))
            rest = nn.Sequential(norm.drop, norm.act) if isinstance(norm, BatchNormAct2d) else nn.Identity()
            replace_module(model, norm_name, rest)
    return model.requires_grad_(False)


# Most stages judge, and in one process they share the teacher's pass.
@cached(LRUCache(1), key=lambda teacher, feed: (teacher.digest, feed.data.digest))
def held_out_logits(teacher: Bundle, feed: Feed) -> list[tuple[Logits, torch.Tensor | None]]:
    model = folded_copy(teacher, feed.device)
    with feed.holdout as holdout:
        return [(infer(model, batch.inputs, feed).set_aside(), batch.targets) for batch in holdout]


@torch.no_grad()
def infer(model: nn.Module, inputs: Inputs, feed: Feed) -> Logits:
    with autocast(feed.mixed_precision, feed.device):
        return predict(model, inputs)


def held_out_quality(teacher: Bundle, feed: Feed) -> Quality:
    return feed.task.quality(
        ((logits.compute(), truth) for logits, truth in held_out_logits(teacher, feed)), teacher.spec.labels
    )
