"""Export a model in the precision that was chosen, with its weights rounded on real inputs."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import torch
from cachetools import LRUCache, cached
from torch import nn

from slimgate.core.base.hashing import hash_tensors
from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.config.recipe import Exporter, QuantizeConfig
from slimgate.core.data.batch import Inputs
from slimgate.core.feeding.effort import affordable_share
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.innovations import measure_inputs
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.blockwise import round_blockwise
from slimgate.core.precision.graph_rounding import round_graph
from slimgate.core.precision.rebuilt import fit_parts
from slimgate.core.precision.rounding import mean_error, round_weight, round_with_gptq
from slimgate.core.runtimes.export import DRAFT, check_parity, export_onnx, for_users
from slimgate.core.runtimes.gguf.writing import write_gguf
from slimgate.core.runtimes.grids import Grid
from slimgate.core.runtimes.quantize import PrecisionPlan, layers_to_round, nearest_grids, packed
from slimgate.core.runtimes.rebuilt.graphs import write_graphs
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.runtimes.smooth_quant import channel_scales, layers_to_smooth, with_smoothed_inputs
from slimgate.core.structure.layers import Rebuilt, is_grouped, weighted_layers


def ship(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig, exporter: Exporter = DRAFT) -> Bundle:
    """The bundle with the file that is to be served."""
    if isinstance(bundle.model, Rebuilt):
        if not bundle.is_whole:  # The teacher's graphs were checked when it was loaded.
            check_parity(export_onnx(bundle), bundle.example(2, ragged=True))
        return write_graphs(bundle, plan, fit_parts(bundle, plan, feed, config))
    if plan.packs or plan.runtime == LLAMA_CPP:
        return _ship_language_model(bundle, plan, feed, config, exporter)
    source, calibration = bundle, []
    if plan.name == "int8":
        calibration = calibration_inputs(feed, config)
        is_graph = bundle.spec.architecture.is_graph
        source = round_graph(bundle, plan, calibration) if is_graph else round_weights(bundle, plan, calibration, feed)
    exported = export_onnx(source, plan.tuning, exporter)
    check_parity(exported, feed.batch("parity", 0, 3).inputs)
    return for_users(replace(find_runtime(plan.runtime).export(exported, plan, calibration), model=bundle.model))


def _ship_language_model(
    bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig, exporter: Exporter
) -> Bundle:
    grids, inputs = {}, bundle.example(3, ragged=True)
    if plan.packs:  # In w8, the nearest values are as good as any.
        grids = nearest_grids(bundle, plan) if plan.name == "w8" else _grids(bundle, plan, feed, config)

    if plan.runtime == LLAMA_CPP:
        if not bundle.is_whole:  # The teacher's file was checked when it was loaded.
            check_parity(write_gguf(bundle, "fp32", {}), inputs)
        return replace(write_gguf(bundle, plan.name, grids), model=bundle.model)
    check_parity(exported := export_onnx(bundle, plan.tuning, exporter), inputs)
    return replace(packed(exported, plan, grids), model=bundle.model)


def _rounding_key(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig) -> Hashable:
    return hash_tensors(bundle.model.state_dict()), plan.file_settings, feed.data.digest, config


# A model that needs no pruning would be rounded twice: when its precision is chosen, and when it ships.
@cached(LRUCache(1), key=_rounding_key)
def _grids(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig) -> dict[str, Grid]:
    samples = count_rounding_samples(bundle, plan, feed, config)
    return round_blockwise(bundle, plan, feed.batch("calibration", 0, samples).inputs)


def forget_rounding() -> None:
    """Frees the grids that were kept for a second export of the same model."""
    _grids.cache_clear()


def count_rounding_samples(bundle: Bundle, plan: PrecisionPlan, feed: Feed, config: QuantizeConfig) -> int:
    """4 bits get more text, as four times as much leaves two thirds of the divergence.

    With few tokens, GPTQ fits their noise.
    """
    least = max(32, round(256 * affordable_share(bundle, feed.device))) if plan.name == "w4" else 32
    return feed.effort.count(config.samples, usual=128, least=least)


def calibration_inputs(feed: Feed, config: QuantizeConfig) -> list[Inputs]:
    return list(feed.inputs("calibration", feed.effort.count(config.samples, usual=128, least=16)))


@torch.no_grad()
def round_weights(bundle: Bundle, plan: PrecisionPlan, calibration: Iterable[Inputs], feed: Feed) -> Bundle:
    """A copy whose weights lie on int8's grid, and whose biases cancel the mean error that this adds to each output."""
    model = bundle.working_copy(feed.device)
    folded = {conv for conv, _ in bundle.structure.folds}
    layers, copies = layers_to_round(bundle, plan), weighted_layers(model)
    smoothed, scales = layers_to_smooth(bundle, plan), {}
    for name, moments in measure_inputs(model, layers, calibration if layers else [], feed.mixed_precision).items():
        layer = copies[name]
        # Training for int8 has learnt to bear the nearest values, and zeros must stay.
        nearest = plan.static or is_grouped(layer) or name in bundle.spec.sparse or moments.independent
        weight = on_grid = layer.weight
        seen = moments
        if name in smoothed:
            scales[name] = channel_scales(moments.peaks)
            on_grid, seen = weight * scales[name], moments.divided(scales[name])
        rounded = round_weight(on_grid, plan.levels) if nearest else round_with_gptq(on_grid, seen, plan.levels)
        rounded /= scales.get(name, 1)
        # A new bias would change the graph that was timed, unless a BatchNorm folds into one anyway.
        if layer.bias is not None or name in folded:
            shift = mean_error(weight - rounded, moments)
            layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)
        weight.copy_(rounded)
    return with_smoothed_inputs(bundle.with_model(model), {name: scale.cpu() for name, scale in scales.items()})
