"""A transformer in int8 with fixed ranges, when a few channels are far larger than the rest."""

from collections import Counter

import pytest
import torch

from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.timer import export_for_timing
from slimgate.core.precision import shipping
from slimgate.core.precision.rounding import round_weight
from slimgate.core.runtimes.quantize import PrecisionPlan
from tests.support import make_feed, make_teacher, same_weights

CONFIG, PLAN = QuantizeConfig(samples=32), PrecisionPlan(name="int8", runtime="openvino")


@torch.no_grad()
def with_outliers():
    teacher = make_teacher("vit")
    for block in teacher.model.blocks:
        for norm, reader in ((block.norm1, block.attn.qkv), (block.norm2, block.mlp.fc1)):
            norm.weight[3] *= 200
            reader.weight[:, 3] /= 200
    return teacher


@pytest.mark.parametrize(
    ("plan", "exporter"),
    [(PLAN, "torchscript"), (PLAN, "auto"), (PrecisionPlan(name="int8", for_tensorrt=True), "torchscript")],
)
def test_one_large_channel_does_not_drown_the_others(plan, exporter, images, monkeypatch):
    teacher = with_outliers()
    feed = make_feed(teacher, images)
    inputs = feed.batch("check", 0, 8).inputs

    def error():
        shipped = shipping.ship(teacher, plan, feed, CONFIG, exporter)
        assert same_weights(shipped.model, with_outliers().model)
        return (open_predictor(shipped, plan.runtime, "cpu")(inputs) - teacher.model(*inputs)).norm()

    even = error()
    monkeypatch.setattr(shipping, "layers_to_smooth", lambda *_: {})
    assert even < 0.2 * error()


def test_the_weights_that_are_exported_lie_on_the_grid(images):
    teacher = with_outliers()
    feed = make_feed(teacher, images)
    rounded = shipping.round_weights(teacher, PLAN, shipping.calibration_inputs(feed, CONFIG), feed)
    weight = rounded.model.blocks[0].mlp.fc1.scaled_weight
    torch.testing.assert_close(round_weight(weight, PLAN.levels), weight, atol=1e-8, rtol=1e-5)


def test_the_draft_that_is_timed_has_the_nodes_that_ship(images):
    teacher, plan = with_outliers(), PLAN.model_copy(update={"float_layers": ["blocks.1.mlp.fc2"]})
    files = (
        export_for_timing(teacher, plan, "openvino"),
        shipping.ship(teacher, plan, make_feed(teacher, images), CONFIG),
    )
    draft, shipped = (Counter(node.op_type for node in x.onnx.graph().graph.node) for x in files)
    for kind in ("Mul", "MatMul", "QuantizeLinear"):
        assert draft[kind] == shipped[kind] > 0
