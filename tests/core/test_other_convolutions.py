"""Transposed and 3-D convolutions, and a module of the user's own that trades resolution."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from slimgate.core import InputError, Task
from slimgate.core.config.loops import RefitConfig
from slimgate.core.config.recipe import ImportanceConfig, QuantizeConfig
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.shipping import ship
from slimgate.core.pruning.importance import score_units
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.runtimes.export import check_parity, export_baseline, export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form
from slimgate.core.structure.sub_pixel import SubPixelConv
from tests.families import cut
from tests.tasks import open_run


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_sub_pixel_convolution_computes_what_the_transposed_one_does(axes):
    torch.manual_seed(0)
    geometries = [(2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 1, 1, 0), (5, 3, 0, 0), (4, (1, 2, 3)[-axes:], 1, 0)]
    for geometry, groups in itertools.product(geometries, (1, 2)):
        layer, x = getattr(nn, f"ConvTranspose{axes}d")(4, 6, *geometry, groups), torch.randn(2, 4, *(5, 4, 3)[:axes])
        torch.testing.assert_close(SubPixelConv.of(layer)(x), layer(x), atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(SubPixelConv.of(layer).restored().state_dict(), layer.state_dict())


class Hourglass(nn.Module):
    def __init__(self, axes):
        super().__init__()
        torch.manual_seed(0)
        conv, norm, pool, up = (getattr(nn, f"{x}{axes}d") for x in ("Conv", "BatchNorm", "MaxPool", "ConvTranspose"))
        self.fine = nn.Sequential(conv(2, 16, 3, 1, 1), norm(16), nn.ReLU())
        self.coarse = nn.Sequential(pool(2), conv(16, 32, 3, 1, 1), nn.ReLU())
        self.up, self.head = up(32, 16, 4, 2, 1), conv(32, 3, 1)

    def forward(self, x):
        fine = self.fine(x)
        return self.head(torch.cat([fine, self.up(self.coarse(fine)).relu()], 1))


def volumes(axes, side=8):
    return torch.randn(60, 2, *[side] * axes, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_an_hourglass_is_pruned_refitted_and_rounded_in_every_layer(axes, tmp_path):
    settings = {"model.args": {"axes": axes}, "data.args": {"axes": axes}}
    teacher, _, data, reporting = open_run(f"{__name__}:Hourglass", f"{__name__}:volumes", **settings)
    feed = Feed(data, teacher)
    assert "ConvTranspose" in {node.op_type for node in export_baseline(teacher).onnx.graph().graph.node}
    assert set(score_units(teacher, feed, ImportanceConfig(samples=8))) == {
        "model.fine.0",
        "model.coarse.1",
        "model.up.0",
    }
    damaged = cut(teacher, np.random.default_rng(0))
    refitted = refit_layers(teacher, damaged, feed, RefitConfig(rounds=1, samples=48))
    shipped = ship(refitted, PrecisionPlan(name="int8"), feed, QuantizeConfig(samples=16))
    before, after = (evaluate(teacher, model, reporting, "cpu").kl for model in (export_onnx(damaged), shipped))
    assert after < 0.8 * before
    graph = shipped.onnx.graph().graph
    rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    assert [node.input[1] in rounded for node in graph.node if node.op_type.startswith("Conv")] == [True] * 4
    shipped.save(tmp_path)
    assert torch.equal(Bundle.open(tmp_path).model(*teacher.example(1)), refitted.model(*teacher.example(1)))


class Locator(nn.Module):
    """Gives the brightness, where its centre is, and how much there is of it."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(2, 1, 1)
        nn.init.ones_(self.mix.weight)
        nn.init.zeros_(self.mix.bias)

    def forward(self, images):
        heat = self.mix(images)[:, 0]
        shares = heat / heat.sum((1, 2), keepdim=True)
        x, y = ((shares.sum(axis) * (torch.arange(heat.shape[3 - axis]) + 0.5)).sum(1) for axis in (1, 2))
        return {"heat": heat, "centre": torch.stack([x, y], 1), "mean": heat.mean((1, 2))}


def ramps():
    slopes = torch.rand(40, 2, 1, 1, generator=torch.Generator().manual_seed(0))
    return 1 + slopes * torch.stack(torch.meshgrid(torch.linspace(0, 1, 32), torch.linspace(0, 1, 48), indexing="ij"))


class Locating(Task):
    maps_back = {"heat": "grid", "centre": "pixels", "mean": "same"}


class Mistaken(Task):
    maps_back = "same"


def test_a_module_that_says_how_its_outputs_map_back_runs_on_smaller_images():
    teacher = open_run(f"{__name__}:Locator", f"{__name__}:ramps", **{"model.task": f"{__name__}:Locating"})[0]
    small, seen = teacher.formed(Form(image_size=16)), []
    check_parity(export_onnx(small), teacher.example(3))
    module = small.for_callers()
    module.mix.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2:]))
    torch.testing.assert_close(module(ramps()), Locator()(ramps()), atol=0.04, rtol=0)
    assert seen == [(16, 24)]
    with pytest.raises(InputError, match="maps_back says same for heat"):
        open_run(f"{__name__}:Locator", f"{__name__}:ramps", **{"model.task": f"{__name__}:Mistaken"})
