"""What int8 leaves exact in a module of the user's own: constants, and the operations that assemble its outputs."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from slimgate.core.base.imports import lend
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.data.own_data import by_split
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.precision.shipping import ship
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from tests.tasks import CPU, open_run


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.middle, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 7, 1)


@contextmanager
def in_int8(model):
    """The model's int8 file, some inputs, and its exact outputs for those."""
    with lend(model.eval()) as module, lend(by_split(torch.randn(60, 3, 6, 6))) as samples:
        teacher, _, data, _ = open_run(module, samples)
        feed, plan = Feed(data, teacher), PrecisionPlan(name="int8", tuning=Tuning(operators="standard"))
        inputs = feed.batch("check", 0, 16).inputs.to(CPU)
        yield ship(teacher, plan, feed, QuantizeConfig(samples=32)), inputs, teacher.model(*inputs).detach()


def worst_channel(actual, expected, channels):
    """Its squared error over its variance."""
    actual, expected = (rows.reshape(len(rows), channels, -1) for rows in (actual, expected))
    return ((actual - expected).square().mean((0, 2)) / expected.var(0).mean(1)).max()


class Scalars(Convolutions):
    def __init__(self):
        super().__init__()
        self.inner, self.log_gain = nn.Conv2d(8, 8, 1), nn.Parameter(torch.tensor(0.3))

    def forward(self, images):
        x = self.middle(3 * self.stem(images)) + 2
        x = self.inner(1 - x / 4) * self.log_gain.exp()
        return self.head(x * x.shape[2] ** -0.5)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_arithmetic_with_numbers_runs(runtime):
    with in_int8(Scalars()) as (shipped, inputs, expected):
        assert worst_channel(open_predictor(shipped, runtime, "cpu")(inputs), expected, 7) < 0.1


class Detector(Convolutions):
    def forward(self, images):
        boxes, scores = self.head(self.middle(self.stem(images).relu())).flatten(2).split([4, 3], 1)
        return torch.cat([640 * (3 * boxes).sigmoid(), (6 * scores - 1).sigmoid()], 1)


class UnevenHead(Convolutions):
    """Its last layer itself writes channels in different units."""

    def __init__(self):
        super().__init__()
        self.head.weight.data[:4] *= 1000

    def forward(self, images):
        return self.head(self.middle(self.stem(images).relu()))


class WithFeatures(Convolutions):
    """The rounding of the features stands in for their ReLU, so their exact values are not what is wanted."""

    def forward(self, images):
        features = self.stem(images).relu()
        return torch.cat([features, self.head(self.middle(features))], 1)


@pytest.mark.parametrize(("model", "channels"), [(Detector, 7), (UnevenHead, 7), (WithFeatures, 15)])
def test_each_channel_of_an_output_survives(model, channels):
    with in_int8(model()) as (shipped, inputs, expected):
        for runtime in ("onnxruntime", "openvino"):
            assert worst_channel(open_predictor(shipped, runtime, "cpu")(inputs), expected, channels) < 0.02
        nodes = shipped.onnx.graph().graph.node
        rounded = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
        assert [rounded.issuperset(node.input) for node in nodes if node.op_type == "Conv"] == [True] * 3
