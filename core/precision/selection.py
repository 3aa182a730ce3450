"""Choose the precision that ships by measuring its speed and its damage, and export in it."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.journal import Shortcut
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import Exporter, Precision, QuantizeConfig, Target, Workload
from slimgate.core.data.batch import Inputs
from slimgate.core.data.dataset import TrainingData
from slimgate.core.measure.evaluation import Judge
from slimgate.core.measure.innovations import measure_inputs
from slimgate.core.measure.timer import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.effort import Effort, work_by_layer
from slimgate.core.models.feed import Feed
from slimgate.core.models.inference import folded_copy
from slimgate.core.precision.rounding import grid_step, round_with_feedback
from slimgate.core.precision.tune import tune, tuned_full
from slimgate.core.runtimes.export import DRAFT, check_parity, export_baseline, export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan, weight_levels
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.structure.layers import is_grouped, on_inputs, on_outputs, tied_layers, weighted_layers

_LEAST_GAIN = 1.05  # Less could be noise.
_CLEAR_MARGIN = 1.2
_TIMED_PAIRS = 30
_NEGLIGIBLE = 0.2  # Of a doubling. So little damage is not worth a search for sensitive layers.
_SENSITIVITY_BATCH = 4
_LARGEST_ERROR = 1e6  # Stands for an overflow.


def ship(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig, exporter: Exporter = DRAFT) -> Bundle:
    """The bundle with the ONNX file that is to be served."""
    source, calibration = bundle, []
    if plan.name == "int8":
        calibration = calibration_inputs(feed, config)
        source = round_weights(bundle, plan, calibration, feed)
    exported = export_onnx(source, plan.tuning, exporter)
    check_parity(exported, feed.batch("parity", 0, 3).inputs)
    return replace(find_runtime(plan.runtime).export(exported, plan, calibration), model=bundle.model)


def calibration_inputs(feed: Feed, config: QuantizeConfig) -> list[Inputs]:
    return list(feed.inputs("calibration", feed.effort.count(config.samples, usual=128, least=16)))


def choose_precision(
    teacher: Bundle,
    data: TrainingData,
    wanted: str,
    target: Target,
    workload: Workload,
    config: QuantizeConfig,
    static: bool,
) -> PrecisionPlan:
    """The candidate whose speed is worth most after its damage, at the rate that pruning would charge for it."""
    full, free = tuned_full(teacher, workload), wanted == "auto"
    lower = [name for name in workload.precisions[1:] if free or name == wanted]
    if not lower:
        return full

    baseline, feed = export_baseline(teacher, workload.runtime, full.baseline), Feed(data, teacher)
    needed = _needed_speedup(baseline, target, workload) if free else math.inf
    if needed <= 1:
        log.info("The teacher meets the target as it is, so it stays in fp32.")
        return full

    judge, pairs = Judge(teacher, feed), Effort.of_timing(teacher, workload).count("auto", _TIMED_PAIRS, least=8)
    all_or_none = find_runtime(workload.runtime).runs_module  # A module is cast as a whole.
    best, best_worth = full, 0.0 if free else -math.inf
    tried: list[tuple[PrecisionPlan, Shortcut]] = []
    for name in lower:
        # A GPU's kernels bear all eight bits, whatever those of its host do.
        first = full.model_copy(
            update={"name": name, "static": static} | ({"levels": 127} if workload.tensorrt else {})
        )
        for plan in _candidates(teacher, tune(teacher, first, workload), feed):
            candidate = ship(teacher, plan, feed, config)
            speedup = time_against(baseline, candidate, workload, pairs).speedup
            spared = f" with {len(plan.float_layers)} layers in float" if plan.float_layers else ""
            try:
                damage = judge.score_file(candidate, workload.runtime, workload.device)
            except FloatingPointError:
                log.info("%s%s overflows.", name, spared)
                if all_or_none:
                    break
                continue
            log.info("%s%s runs at %.2f× and is %.3f from the teacher in KL.", name, spared, speedup, damage.kl)
            tried.append((plan, damage.as_shortcut(f"{name} alone{spared}", speedup)))
            if speedup < _LEAST_GAIN:
                break
            gain, loss = math.log2(min(speedup, needed)), damage.kl / config.kl_per_doubling
            allowed = not free or target.max_drop is None or damage.drop <= target.max_drop
            if allowed and gain - loss > best_worth:
                best, best_worth = plan, gain - loss
            # Sparing more layers only costs speed, so later candidates cannot gain more than this one.
            if gain <= best_worth or all_or_none or (allowed and loss < _NEGLIGIBLE):
                break

    if best == full:
        if not free:
            why = f"runs at {speedup:.2f}×, which is no gain" if tried else "overflows in this model"
            raise InputError(f"{wanted} {why}. Use --precision fp32 or auto.")
        log.info("That does not pay, so the model stays in fp32.")
    shortcuts = [alone for plan, alone in tried if plan == best] or [alone for _, alone in tried]
    return best.model_copy(update={"alone": next(iter(shortcuts), None)})


def _candidates(teacher: Bundle, plan: PrecisionPlan, feed: Feed) -> Iterator[PrecisionPlan]:
    """Every layer rounded, and then the most sensitive 1, 2, 4… spared."""
    yield plan
    ranked, count = rank_sensitivity(teacher, plan.name, feed), 1
    while count < len(ranked):
        yield plan.model_copy(update={"float_layers": ranked[:count]})
        count *= 2


def _needed_speedup(baseline: Bundle, target: Target, workload: Workload) -> float:
    if target.latency_ms is None:
        return target.speedup or math.inf
    teacher_ms = np.median(time_against(baseline, baseline, workload, _TIMED_PAIRS).baseline)
    return float(_CLEAR_MARGIN * teacher_ms / target.latency_ms)


@torch.no_grad()
def round_weights(bundle: Bundle, plan: PrecisionPlan, calibration: Iterable[Inputs], feed: Feed) -> Bundle:
    """A copy whose weights lie on int8's grid, and whose biases cancel the mean error that this adds to each output."""
    model = bundle.working_copy(feed.device)
    folded, tied, whole = (
        {conv for conv, _ in bundle.structure.folds},
        tied_layers(model),
        bundle.structure.int8 == "static",
    )
    work = work_by_layer(bundle)
    layers = {
        name: layer
        for name, layer in weighted_layers(model).items()
        if name in work.keys() - {*plan.float_layers, *tied}
        # Of a transformer, only the layers that work on tokens are quantized.
        and (whole or (isinstance(layer, nn.Linear) and work[name]["written"] > layer.out_features))
    }
    for name, moments in measure_inputs(model, layers, calibration if layers else [], feed.mixed_precision).items():
        layer = layers[name]
        # Training for int8 has learnt to bear the nearest values, and zeros must stay.
        nearest = plan.static or is_grouped(layer) or name in bundle.spec.sparse or moments.independent
        weight = layer.weight
        rounded = round_weight(weight, plan.levels) if nearest else round_with_feedback(weight, moments, plan.levels)
        # A new bias would change the graph that was timed, unless a BatchNorm folds into one anyway.
        if layer.bias is not None or name in folded:
            error = (weight - rounded).reshape(*weight.shape[:2], -1).sum(2)
            means = moments.mean().reshape(-1, error.shape[1], 1)  # One column for each group of channels.
            shift = (error.unflatten(0, (len(means), -1)) @ means).flatten()
            layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)
        weight.copy_(rounded)
    return bundle.with_model(model)


def rank_sensitivity(teacher: Bundle, precision: Precision, feed: Feed) -> list[str]:
    """Layers by how far the output moves when each alone is rounded, the worst first.

    Each layer's rounding error is added with a factor of zero, so one backward pass gives the effects of all.
    """
    model, generator = folded_copy(teacher, feed.device), torch.Generator(feed.device).manual_seed(feed.seed)
    rounded = copy.deepcopy(weighted_layers(model))
    for layer in rounded.values():
        layer.weight = nn.Parameter(layer.weight.half().float() if precision == "fp16" else round_weight(layer.weight))
    seen: dict[str, torch.Tensor] = {}
    factors: list[tuple[str, torch.Tensor]] = []

    def add_error(name: str, y: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            x = seen.pop(name)
            x = x.half().float() if precision == "fp16" else _round_activation(x)
            # Hooks see the channels of a feature map first, and a linear layer takes them last.
            moved = y.ndim == 4 and isinstance(rounded[name], nn.Linear)
            error = (rounded[name](x.movedim(1, -1)).movedim(-1, 1) if moved else rounded[name](x)) - y
        factors.append((name, y.new_zeros(len(y), *[1] * (y.ndim - 1), requires_grad=True)))
        return y + factors[-1][1] * error.nan_to_num(_LARGEST_ERROR, _LARGEST_ERROR, -_LARGEST_ERROR)

    damage = dict.fromkeys(rounded, 0.0)
    size = min(_SENSITIVITY_BATCH, feed.effort.batch_size) if feed.device.type == "cuda" else _SENSITIVITY_BATCH
    for inputs in feed.inputs("sensitivity", feed.effort.count("auto", usual=64, least=32), size):
        with on_inputs(model, rounded, seen.__setitem__), on_outputs(model, rounded, add_error):
            logits = inputs.predicting(model(*inputs))
        direction = feed.task.direction(logits, 1.0, generator)
        effects = torch.autograd.grad(logits, [factor for _, factor in factors], direction, materialize_grads=True)
        for (name, _), effect in zip(factors, effects, strict=True):
            damage[name] += effect.square().sum().item()
        factors.clear()
    return sorted(damage, key=damage.__getitem__, reverse=True)


def round_weight(weight: torch.Tensor, levels: int | None = None) -> torch.Tensor:
    step = grid_step(weight, levels or weight_levels())
    return (weight / step).round() * step


def _round_activation(x: torch.Tensor) -> torch.Tensor:
    step = (x.max().clamp_min(0) - x.min().clamp_max(0)).clamp_min(1e-12) / 255
    return (x / step).round() * step
