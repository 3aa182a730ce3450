"""A teacher that is only an ONNX file, checked against the PyTorch model that it was exported from."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from slimgate.core import InputError, compress, load
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.feeding.effort import count_macs, count_work
from slimgate.core.feeding.feed import Feed
from slimgate.core.precision.graph_rounding import round_graph
from slimgate.core.precision.graph_sensitivity import rank_graph_layers
from slimgate.core.precision.shipping import round_weights, ship
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.run.recheck import benchmark_stored
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import open_session, run_session
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.structure.form import Form
from tests.support import COLOURS, make_teacher
from tests.tasks import CPU, open_run
from tests.texts import LENGTH, save_text_model, write_pairs, write_reviews

IMAGES = {"model.mean": [0.5] * 3, "model.std": [0.25] * 3, "model.labels": list(COLOURS)}
PIXELS = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TEXTS = ["a witty film", "the plot was very dull and it is weak"]


def export(model, path, example=PIXELS[:1], **options):
    options = {"dynamo": False, "opset_version": 13} | options
    torch.onnx.export(model.eval(), example if isinstance(example, tuple) else (example,), path, **options)
    return path


def outputs_of(bundle, tuning=Tuning(), **inputs):  # noqa: B008
    session = open_session(export_onnx(bundle, tuning).onnx, "cpu", 1)
    return next(iter(run_session(session, {name: x.numpy() for name, x in inputs.items()}).values()))


def colour_net():
    """Its first layer has one weight that is far larger than the rest, on a channel that is always zero."""
    first, last = nn.Conv2d(3, 8, 1, bias=False), nn.Linear(8, 3, bias=False)
    second = nn.Conv2d(8, 8, 1, bias=False)
    with torch.no_grad():
        first.weight.zero_()[:3, :, 0, 0] = torch.eye(3).flip(0)
        second.weight.zero_()[:, :, 0, 0] = torch.eye(8)
        second.weight[:, 7] = 500
        last.weight.zero_()[:, :3] = torch.eye(3)
    return nn.Sequential(first, nn.ReLU(), second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), last)


@pytest.mark.parametrize("options", [{}, pytest.param({"dynamo": True, "opset_version": None}, marks=pytest.mark.slow)])
def test_a_stock_export_with_fixed_sizes_takes_any_batch_and_a_smaller_image(images, tmp_path, options):
    original = make_teacher()
    teacher, *_ = open_run(export(original.model, tmp_path / "model.onnx", **options), images, **IMAGES)
    np.testing.assert_allclose(outputs_of(teacher, images=PIXELS), original.model(PIXELS).detach(), atol=1e-4)
    smaller = original.model(nn.functional.interpolate(PIXELS, (24, 24), mode="bilinear")).detach()
    np.testing.assert_allclose(outputs_of(teacher.formed(Form(image_size=24)), images=PIXELS), smaller, atol=1e-4)
    assert count_macs(count_work(teacher), {}) == count_macs(count_work(original), original.structure.fractions({}))


def test_channels_last_a_softmax_and_more_classes_than_the_data_has(images, tmp_path):
    class AsTensorFlowHasIt(nn.Sequential):
        def forward(self, x):
            return super().forward(x.permute(0, 3, 1, 2)).softmax(1)

    model = make_teacher(num_classes=4).model
    path = export(AsTensorFlowHasIt(model), tmp_path / "model.onnx", PIXELS[:2].permute(0, 2, 3, 1))
    teacher, *_ = open_run(path, images, **IMAGES | {"model.labels": ["blue", "pink", "green", "red"]})
    assert teacher.spec.labels == list(COLOURS)
    np.testing.assert_allclose(outputs_of(teacher, images=PIXELS), model(PIXELS).detach()[:, [0, 2, 3]], atol=1e-4)


def export_text(folder, factory=None, **args):
    """As Optimum leaves it: the file beside the configuration and the tokenizer, and no PyTorch weights."""
    model = save_text_model(folder, "bert", factory, attn_implementation="eager", **args)
    (folder / "model.safetensors").unlink()
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"]

    class FirstOutput(nn.Sequential):
        def forward(self, *tensors):
            return self[0](**dict(zip(names, tensors, strict=True)))[0]

    axes = {name: {0: "batch", 1: "length"} for name in names}
    options = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
    export(FirstOutput(model), folder / "model.onnx", tuple(encoded[name] for name in names), **options)
    return model, dict(encoded)


def test_a_text_classifier_keeps_its_outputs_with_fused_operators_and_in_int8(tmp_path):
    model, encoded = export_text(tmp_path / "model")
    settings = {"workload.sequence_length": LENGTH}
    teacher, _, data, _ = open_run(tmp_path / "model", write_reviews(tmp_path / "reviews.csv"), **settings)
    expected, fused = model(**encoded).logits.detach(), Tuning(operators="fused")
    np.testing.assert_allclose(outputs_of(teacher, **encoded), expected, atol=1e-4)
    np.testing.assert_allclose(outputs_of(teacher, fused, **encoded), expected, atol=1e-3)
    assert any(node.domain == "com.microsoft" for node in export_onnx(teacher, fused).onnx.graph().graph.node)

    ship(teacher, PrecisionPlan(name="int8", tuning=fused), Feed(data, teacher), QuantizeConfig()).save(
        tmp_path / "out"
    )
    assert b"MatMulInteger" in (tmp_path / "out/model.onnx").read_bytes()
    served = [answer["probabilities"]["good"] for answer in open_for_requests(tmp_path / "out").predict(TEXTS)]
    np.testing.assert_allclose(served, expected.softmax(1)[:, 1], atol=0.05)
    np.testing.assert_allclose(load(tmp_path / "out")(**encoded), expected, atol=1e-4)


def test_an_encoder_becomes_an_embedder_by_naming_its_pooling(tmp_path):
    model, encoded = export_text(tmp_path / "model", transformers.AutoModel)
    path, pairs = tmp_path / "model/model.onnx", write_pairs(tmp_path / "pairs.csv")
    with pytest.raises(InputError, match=r"name its pooling in model\.pooling"):
        open_run(path, pairs)
    teacher, *_ = open_run(path, pairs, **{"model.pooling": "cls", "model.normalize": True})
    expected = nn.functional.normalize(model(**encoded).last_hidden_state[:, 0]).detach()
    np.testing.assert_allclose(outputs_of(teacher, **encoded), expected, atol=1e-4)


def test_the_layer_that_rounding_ruins_is_found_and_spared(images, tmp_path):
    teacher, _, data, _ = open_run(export(colour_net(), tmp_path / "model.onnx"), images, **IMAGES)
    feed, plan = Feed(data, teacher), PrecisionPlan(name="int8")
    assert rank_graph_layers(teacher, plan, feed)[0] == "2"

    def error(spared):
        file = ship(teacher, plan.model_copy(update={"float_layers": spared}), feed, QuantizeConfig(samples=16)).onnx
        inputs = feed.batch("test", 0, 8).inputs.to(CPU)
        return np.abs(
            run_session(open_session(file, "cpu", 1), inputs.arrays())["logits"] - teacher.model(*inputs).numpy()
        ).max()

    assert error(["2"]) < 0.1 < error([])


def test_a_graph_is_rounded_as_its_pytorch_model_is(images, tmp_path):
    original, plan = make_teacher(), PrecisionPlan(name="int8", levels=7)
    teacher, _, data, _ = open_run(export(original.model, tmp_path / "model.onnx"), images, **IMAGES)
    # A graph never runs in bf16, or on a GPU.
    feed = Feed(data.model_copy(update={"mixed_precision": "off", "device": "cpu"}), teacher)
    calibration = list(feed.inputs("calibration", 64))
    inputs = feed.batch("test", 0, 16).inputs
    nearest = round_weights(original, plan.model_copy(update={"static": True}), calibration, feed).model(*inputs)
    corrected = round_weights(original, plan, calibration, feed).model(*inputs)
    assert (round_graph(teacher, plan, calibration).model(*inputs) - corrected).norm() < 0.1 * (
        nearest - corrected
    ).norm()


class _MixesItsBatch(nn.Module):
    def forward(self, x):
        means = x.mean((2, 3))
        return means - means.mean(0) / 2


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (colour_net(), {"model.mean": None, "model.std": None}, "does not say how it takes images"),
        (colour_net(), {"model.labels": ["cat", "dog", "eel"]}, "cannot be trained for other classes"),
        (colour_net(), {"finetune.steps": 5}, "finetune.steps needs a PyTorch model"),
        (colour_net(), {"workload.runtime": "pytorch"}, "runtime=pytorch needs a PyTorch model"),
        (nn.Sequential(colour_net(), nn.Sigmoid()), {}, "ends in a Sigmoid, as a model for multi-label does"),
        (nn.Conv2d(3, 3, 1), {}, "none is plainly that of image-classification"),
        (_MixesItsBatch(), {}, "other outputs in a batch than for each sample alone"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(images, tmp_path, model, settings, cause):
    with pytest.raises(InputError, match=cause):
        open_run(export(model, tmp_path / "model.onnx"), images, **IMAGES | settings)


def test_a_file_that_is_damaged_quantized_or_without_its_weights_is_refused(images, tmp_path):
    path = export(colour_net(), tmp_path / "model.onnx")
    quantize_dynamic(path, tmp_path / "int8.onnx")
    onnx.save(onnx.load(path), tmp_path / "split.onnx", save_as_external_data=True, location="lost", size_threshold=0)
    (tmp_path / "lost").unlink()
    outside = onnx.load(tmp_path / "split.onnx", load_external_data=False)
    outside.graph.initializer[0].external_data[0].value = f"../{tmp_path.name}/model.onnx"
    (tmp_path / "outside.onnx").write_bytes(outside.SerializeToString())
    with pytest.raises(InputError, match=r"model\.onnx, which must lie beside it"):
        open_run(tmp_path / "outside.onnx", images, **IMAGES)
    (tmp_path / "text.onnx").write_text("version https://git-lfs")
    for name, cause in {"int8": "quantized", "split": "keeps its weights in lost", "text": "no ONNX file"}.items():
        with pytest.raises(InputError, match=cause):
            open_run(tmp_path / f"{name}.onnx", images, **IMAGES)


@pytest.mark.slow
def test_a_whole_run_shrinks_the_image_and_says_what_pytorch_would_add(images, tmp_path):
    wide = nn.Sequential(nn.Conv2d(3, 96, 3, padding=1), nn.Conv2d(96, 3, 3, padding=1, bias=False))
    nn.init.zeros_(wide[0].bias)
    for layer in wide:
        nn.init.dirac_(layer.weight)
    path = export(nn.Sequential(wide, colour_net()), tmp_path / "model.onnx")
    settings = IMAGES | {"workload.batch_size": 8, "probes.margin": 0.3, "probes.pairs": 6, "benchmark.pairs": 6}
    report = compress(path, images, speedup=1.3, precision="fp32", out=tmp_path / "out", settings=settings).report
    assert (report.target_met, report.form.image_size < 32, report.student.accuracy) == (True, True, 1)
    assert report.student.macs < report.teacher.macs
    assert "would also allow pruning" in (tmp_path / "out/report.html").read_text()
    assert json.loads((tmp_path / "out/manifest.json").read_text())["origin"]["teacher"] == str(path)
    assert benchmark_stored(tmp_path / "out", {"benchmark.pairs": 3}).teacher.macs == report.teacher.macs


class _Volume(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 2, 1))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.slow
@pytest.mark.parametrize("as_file", [False, True])
def test_a_module_of_which_nothing_can_be_pruned_is_rounded(tmp_path, monkeypatch, as_file):
    monkeypatch.setattr("slimgate.core.precision.survey.is_gain", lambda _: True)  # Whatever this machine measures.
    monkeypatch.setattr("slimgate.core.precision.selection.is_gain", lambda _: True)
    torch.manual_seed(0)
    model, volumes = _Volume().eval(), torch.randn(60, 1, 6, 6, 6)
    given = export(model, tmp_path / "model.onnx", volumes[:1]) if as_file else model
    settings = {"benchmark.pairs": 3} | ({} if as_file else {"exporter": "torchscript"})
    result = compress(given, volumes, speedup=1, precision="int8", out=tmp_path / "out", settings=settings)
    assert (result.report.precision, result.report.teacher.macs) == ("int8", 6**3 * (8 * 27 + 2 * 8))
    session = open_session(type("File", (), {"path": tmp_path / "out/model.onnx", "is_split": False}), "cpu", 1)
    (actual,) = session.run(None, {session.get_inputs()[0].name: volumes[:4].numpy()})
    assert 0 < np.abs(actual - model(volumes[:4]).detach().numpy()).max() < 0.05
