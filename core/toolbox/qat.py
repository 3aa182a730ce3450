"""Distil with int8's rounding in the forward pass, so that the weights learn to bear it."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.utils import parametrize

from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.options import QatConfig
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.data.batch import Inputs
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import Evaluation
from slimgate.core.precision.rounding import round_weight
from slimgate.core.precision.shipping import calibration_inputs, ship
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.layers import on_inputs, weighted_layers
from slimgate.core.training.distill import Distillation
from slimgate.core.training.whitening import plain_state

_STEPS = 255
_RATE_SHARE = 0.25  # Of the fine-tune's rate, as the student is already near its best.


class QuantizedDistillation(Distillation):
    """It is validated as the real int8 file, so the result is never worse than quantizing what went in."""

    name = "qat"
    blends = False

    def __init__(
        self,
        teacher: Bundle,
        student: Bundle,
        feed: Feed,
        finetune: FinetuneConfig,
        config: QatConfig,
        plan: PrecisionPlan,
        quantize: QuantizeConfig,
    ) -> None:
        self._plan, self._quantize = plan, quantize
        # bf16 has no more digits than int8, and would round again. New statistics would leave the ranges behind.
        exact = {"mixed_precision": "off", "batchnorm": "frozen", "learning_rate": config.learning_rate}
        super().__init__(teacher, student, feed, finetune.lasting(config.steps).model_copy(update=exact))
        self._rate *= _RATE_SHARE
        simulate_int8(self.model, plan, calibration_inputs(feed, quantize), student.structure.int8 == "static")

    def _evaluate(self, model: nn.Module) -> tuple[float, Evaluation]:
        shipped = ship(self._bundle_of(plain_state(model)), self._plan, self._feed, self._quantize)
        return 1.0, self._judge.score_file(shipped, self._plan.runtime, "cpu")


def simulate_int8(model: nn.Module, plan: PrecisionPlan, calibration: Iterable[Inputs], whole: bool) -> None:
    """From now on, the layers that the file will round see rounded weights and inputs. Gradients pass straight."""
    layers = {name: layer for name, layer in weighted_layers(model).items() if name not in plan.float_layers}
    ranges: dict[str, tuple[float, float]] = {}

    def watch(name: str, x: torch.Tensor) -> None:
        # Of a transformer, only the layers that work on tokens are quantized.
        if whole or (isinstance(layers[name], nn.Linear) and x.ndim > 2):
            (low, high), values = ranges.get(name, (0.0, 0.0)), inputs.real(x)
            ranges[name] = min(low, values.min().item()), max(high, values.max().item())

    with torch.no_grad(), on_inputs(model, layers, watch):
        for inputs in calibration:
            model(*inputs)
    for name, (low, high) in ranges.items():
        parametrize.register_parametrization(layers[name], "weight", _Rounded(plan.levels))
        layers[name].register_forward_pre_hook(_RoundedInput(low, high))


class _Rounded(nn.Module):
    """Each output channel has its own step, so a BatchNorm that is folded in later changes no integer."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self._levels = levels

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return round_weight(weight.detach(), self._levels) + (weight - weight.detach())


class _RoundedInput:
    def __init__(self, low: float, high: float) -> None:
        self._step = max(high - low, 1e-12) / _STEPS
        self._zero = round(-low / self._step)

    def __call__(self, _: nn.Module, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch.fake_quantize_per_tensor_affine(arguments[0], self._step, self._zero, 0, _STEPS)
