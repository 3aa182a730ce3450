import copy
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from slimgate.core import InputError
from slimgate.core.base.journal import Shortcut
from slimgate.core.config.recipe import QuantizeConfig, Target, Workload
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.innovations import Moments
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.scores import Evaluation, Quality
from slimgate.core.precision.rounding import round_weight, round_with_gptq
from slimgate.core.precision.sensitivity import rank_sensitivity
from slimgate.core.precision.shipping import round_weights, ship
from slimgate.core.runtimes.quantize import PrecisionPlan, weight_levels
from slimgate.core.structure.layers import as_rows, on_outputs, weighted_layers
from tests.support import bundle_of, make_feed, make_teacher, same_weights, survey_and_choose

CONFIG = QuantizeConfig(samples=16)


def weight_elements(bundle, data_type):
    tensors = bundle.onnx.graph().graph.initializer
    return sum(np.prod(tensor.dims) for tensor in tensors if tensor.data_type == data_type and len(tensor.dims) > 1)


@pytest.mark.parametrize(
    ("kind", "precision", "layer", "operation"),
    [
        ("basic", "int8", "layer2.0.downsample.0", "QuantizeLinear"),
        ("vit", "int8", "blocks.1.mlp.fc2", "MatMulInteger"),
        ("basic", "fp16", "layer1.1.conv2", "Cast"),
    ],
)
def test_a_lower_precision_stays_close_and_spares_float_layers(kind, precision, layer, operation, images):
    teacher = make_teacher(kind)
    feed = make_feed(teacher, images)
    whole, mixed = (ship(teacher, PrecisionPlan(name=precision, float_layers=x), feed, CONFIG) for x in ([], [layer]))
    assert operation in {node.op_type for node in whole.onnx.graph().graph.node}
    narrow = onnx.TensorProto.INT8 if precision == "int8" else onnx.TensorProto.FLOAT16
    spared = weight_elements(whole, narrow) - weight_elements(mixed, narrow)
    assert spared == teacher.model.get_submodule(layer).weight.numel()
    inputs = feed.batch("check", 0, 8).inputs
    expected = teacher.model(*inputs)
    assert (open_predictor(whole, "onnxruntime", "cpu")(inputs) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["torchscript", "auto"])
def test_attention_within_a_cnn_keeps_its_stream_in_float(images, exporter):
    teacher = bundle_of(Architecture(name="botnet26t_256", args={"num_classes": 3, "img_size": 64}), 64)
    feed = make_feed(teacher, images)
    shipped = ship(teacher, PrecisionPlan(name="int8"), feed, CONFIG, exporter)
    nodes = shipped.onnx.graph().graph.node
    rounded = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    for kind, reads_rounded in (("Conv", True), ("Softmax", False)):
        assert {node.input[0] in rounded for node in nodes if node.op_type == kind} == {reads_rounded}
    inputs = feed.batch("check", 0, 8).inputs
    expected = teacher.model(*inputs)
    assert (open_predictor(shipped, "onnxruntime", "cpu")(inputs) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("name", ["layer1.0.conv1", "layer1.0.conv2", "fc"])
def test_a_corrected_bias_cancels_the_mean_error_of_rounded_weights(name, images):
    teacher = make_teacher("grouped")
    inputs = make_feed(teacher, images).batch("calibration", 0, 16).inputs
    plan = PrecisionPlan(name="int8", float_layers=sorted(set(weighted_layers(teacher.model)) - {name}))

    def mean_output(model, rounded):
        model, seen = copy.deepcopy(model), {}
        if rounded:
            model.get_submodule(name).weight.data = round_weight(model.get_submodule(name).weight.data, weight_levels())
        with on_outputs(model, [name], seen.__setitem__):
            model(*inputs)
        return as_rows(seen[name]).mean((0, 1))

    corrected = round_weights(teacher, plan, [inputs], make_feed(teacher, images))
    exact = mean_output(teacher.model, False)
    before, after = ((mean_output(bundle.model, True) - exact).norm() for bundle in (teacher, corrected))
    assert after < 0.3 * before
    assert same_weights(teacher.model, make_teacher("grouped").model)


def test_rounding_with_gptq_stays_on_the_grid_and_lowers_the_error_of_the_output():
    torch.manual_seed(0)
    inputs, weight, moments = torch.randn(4000, 20) @ torch.randn(20, 200), torch.randn(30, 200), Moments()
    moments.add(inputs)
    rounded = round_with_gptq(weight, moments, 127)
    torch.testing.assert_close(round_weight(rounded, 127), rounded, atol=1e-6, rtol=0)
    assert (inputs @ (rounded - weight).T).norm() < 0.5 * (inputs @ (round_weight(weight, 127) - weight).T).norm()


def test_the_covariance_of_nearly_constant_channels_is_not_lost_to_rounding():
    torch.manual_seed(0)
    rows, moments = 100 * torch.rand(40) + 1e-3 * torch.randn(600, 40), Moments()
    for part in rows.split(100):
        moments.add(part)
    apart = 1 - torch.eye(40)  # The diagonal is damped.
    torch.testing.assert_close(
        apart * moments.covariance(), apart * rows.double().T.cov(correction=0), atol=1e-9, rtol=0
    )
    torch.testing.assert_close(moments.second(), rows.double().T @ rows.double() / 600, atol=0, rtol=1e-5)


@pytest.fixture
def measured(monkeypatch):
    timing = SimpleNamespace(speedup=2.0, baseline_ms=10.0)
    monkeypatch.setattr("slimgate.core.precision.survey.time_against", lambda *_: timing)
    return timing


def choose(teacher, feed, wanted="auto", target=None, config=CONFIG):
    return survey_and_choose(teacher, feed.data, wanted, target or Target(speedup=3), Workload(), config)


def test_a_lower_precision_is_kept_only_if_it_measures_faster(teacher, feed, measured):
    assert choose(teacher, feed).name == "int8"
    measured.speedup = 0.9
    assert choose(teacher, feed).name == "fp32"
    with pytest.raises(InputError, match=r"0\.90×.*no gain"):
        choose(teacher, feed, "int8")


def test_auto_does_not_round_a_teacher_that_is_fast_enough(teacher, feed, measured):
    assert choose(teacher, feed, target=Target(latency_ms=20)).name == "fp32"
    assert choose(teacher, feed, target=Target(latency_ms=5)).name == "int8"


@pytest.mark.parametrize(
    ("wanted", "speedup", "chosen"), [("auto", 4, "int8"), ("auto", 1.2, "fp32"), ("int8", 1.2, "int8")]
)
def test_damage_is_weighed_against_the_pruning_that_it_saves(
    teacher, feed, measured, monkeypatch, wanted, speedup, chosen
):
    score = Evaluation(samples=100, teacher=Quality(), student=Quality(), agreement=0.99, kl=0.05, expected_drop=1)
    monkeypatch.setattr("slimgate.core.measure.evaluation.Judge.score_file", lambda *_: score)
    monkeypatch.setattr("slimgate.core.precision.survey.rank_sensitivity", lambda *_: ["fc", "conv1"])
    plan = choose(teacher, feed, wanted, Target(speedup=speedup))
    assert plan.digest == PrecisionPlan(name=chosen, is_enough=chosen == "int8" and speedup < 2).digest
    assert plan.alone == (Shortcut(name="int8 alone", speedup=2, kl=0.05, agreement=0.99) if chosen == "int8" else None)


def test_a_layer_with_outliers_stays_in_float(images, measured):
    teacher = make_teacher("vit")
    mlp = teacher.model.blocks[1].mlp
    with torch.no_grad():
        mlp.fc1.bias[0], mlp.fc2.weight[:, 0] = 5000, 0
    feed = make_feed(teacher, images)
    assert rank_sensitivity(teacher, "int8", feed)[0] == "blocks.1.mlp.fc2"
    plan = choose(teacher, feed, config=QuantizeConfig(samples=16, kl_per_doubling=0.01))
    assert (plan.name, plan.float_layers) == ("int8", ["blocks.1.mlp.fc2"])


def test_more_layers_are_spared_until_a_tight_limit_holds(teacher, feed, measured, monkeypatch):
    drops = iter([0.4, 0.3, 0.1])

    def score_file(*_):
        likeness = {"agreement": 1, "kl": 0.001, "expected_drop": next(drops)}
        return Evaluation(samples=100, teacher=Quality(), student=Quality(), **likeness)

    monkeypatch.setattr("slimgate.core.measure.evaluation.Judge.score_file", score_file)
    monkeypatch.setattr("slimgate.core.precision.survey.rank_sensitivity", lambda *_: ["fc", "conv1", "layer1.0.conv1"])
    assert choose(teacher, feed, target=Target(speedup=3, max_drop=0.2)).float_layers == ["fc", "conv1"]
