"""Choose the precision that ships by measuring its speed and its damage, and export in it."""

import copy

import numpy as np
import torch

from slimgate.core.data.feed import Feed
from slimgate.core.errors import InputError
from slimgate.core.evaluation import Judge
from slimgate.core.export.bundle import Bundle
from slimgate.core.export.onnx_file import check_parity, export_onnx
from slimgate.core.export.quantize import PrecisionPlan, convert, weight_levels
from slimgate.core.hooks import on_inputs
from slimgate.core.latency.runtimes import time_against
from slimgate.core.models.folding import folded_copy
from slimgate.core.progress import log, track
from slimgate.core.pruning.sites import weighted_layers
from slimgate.core.recipe import Precision, QuantizeConfig, Target, Workload
from slimgate.core.training.losses import kl_divergence

_LEAST_GAIN = 1.05  # Less could be noise.
_CLEAR_MARGIN = 1.2
_TIMED_PAIRS = 30
_SENSITIVITY_SAMPLES = 32


def ship(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig) -> Bundle:
    """The bundle with the ONNX file that is to be served."""
    exported = export_onnx(bundle)
    check_parity(exported, feed.batch("parity", 0, 3).inputs)
    return convert(exported, plan, feed.inputs("calibration", config.samples))


def choose_precision(
    teacher: Bundle, feed: Feed, wanted: str, target: Target, workload: Workload, config: QuantizeConfig
) -> PrecisionPlan:
    full = PrecisionPlan(name="fp32")
    lower = workload.precisions[-1]
    if wanted == "fp32" or lower == "fp32":
        return full

    baseline = export_onnx(teacher)
    if wanted == "auto" and _meets_target_already(baseline, target, workload):
        log.info("The teacher meets the target as it is, so it stays in fp32.")
        return full

    judge = Judge(teacher, feed)
    plan = PrecisionPlan(name=lower)
    sensitive: list[str] = []
    while True:
        candidate = convert(baseline, plan, feed.inputs("calibration", config.samples))
        speedup = time_against(baseline, candidate, workload, _TIMED_PAIRS).speedup
        damage = judge.score_file(candidate, workload.device)
        outcome = (
            f"{lower} with {len(plan.float_layers)} layers in float runs at {speedup:.2f}× "
            f"and is {damage.kl:.4f} from the teacher in KL"
        )
        log.info("%s.", outcome)
        if speedup < _LEAST_GAIN or len(plan.float_layers) == len(weighted_layers(teacher.model)):
            break
        if damage.kl <= config.max_kl and (
            target.max_drop is None or wanted != "auto" or damage.drop <= target.max_drop
        ):
            return plan
        sensitive = sensitive or rank_sensitivity(teacher, lower, feed)
        plan = PrecisionPlan(name=lower, float_layers=sensitive[: max(1, 2 * len(plan.float_layers))])

    if wanted != "auto":
        hint = ", or raise quantize.max_kl" if plan.float_layers else ""
        raise InputError(f"{outcome}, which is no gain. Use --precision fp32 or auto{hint}.")
    log.info("That is no gain, so the model stays in fp32.")
    return full


def _meets_target_already(baseline: Bundle, target: Target, workload: Workload) -> bool:
    if target.latency_ms is None:
        return target.speedup == 1
    teacher_ms = np.median(time_against(baseline, baseline, workload, _TIMED_PAIRS).baseline)
    return bool(teacher_ms * _CLEAR_MARGIN <= target.latency_ms)


@torch.no_grad()
def rank_sensitivity(teacher: Bundle, precision: Precision, feed: Feed) -> list[str]:
    """Layers by how far the output moves when each alone is rounded, the worst first."""
    model = folded_copy(teacher, feed.device)
    inputs = feed.batch("sensitivity", 0, _SENSITIVITY_SAMPLES).inputs
    expected = model(inputs)

    def round_input(_: str, x: torch.Tensor) -> torch.Tensor:
        return x.half().float() if precision == "fp16" else _round_activation(x)

    damage = {}
    for name, layer in track(weighted_layers(model).items(), "ranking layers"):
        rounded = copy.deepcopy(layer)
        rounded.weight.copy_(layer.weight.half() if precision == "fp16" else _round_weight(layer.weight))
        model.set_submodule(name, rounded)
        with on_inputs(model, [name], round_input):
            damage[name] = kl_divergence(model(inputs), expected).nan_to_num(torch.inf).item()
        model.set_submodule(name, layer)
    return sorted(damage, key=damage.__getitem__, reverse=True)


def _round_weight(weight: torch.Tensor) -> torch.Tensor:
    largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    step = largest.clamp_min(1e-12) / weight_levels()
    return (weight / step).round() * step


def _round_activation(x: torch.Tensor) -> torch.Tensor:
    step = (x.max().clamp_min(0) - x.min().clamp_max(0)).clamp_min(1e-12) / 255
    return (x / step).round() * step
