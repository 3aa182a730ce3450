"""Smaller images, merged tokens and factored layers: what they compute, and that files and bundles compute the same."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from slimgate.core import load
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.importance import measure_importance
from slimgate.core.pruning.low_rank import factorable_layers
from slimgate.core.pruning.token_damage import SHARES, schedule
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.structure.factors import Basis, as_matrix, factor
from slimgate.core.structure.form import Form
from slimgate.core.structure.tokens import merge
from tests.support import COLOURS, HUGGING_FACE, load_model, make_feed, make_limits, make_teacher

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["vit", "vit_layer_scale", "hugging face"])
def vit(request, tmp_path):
    if request.param != "hugging face":
        return make_teacher(request.param)
    torch.manual_seed(0)
    config = transformers.ViTConfig(**HUGGING_FACE["vit"], initializer_range=0.2)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    return load_model(tmp_path / "vit", list(COLOURS), labels=list(COLOURS))[0]


def run_file(content, **inputs):
    return torch.from_numpy(onnxruntime.InferenceSession(content).run(None, inputs)[0])


def assert_ships(student, folder):
    expected = student.model(IMAGES)
    export_onnx(student).save(folder)
    torch.testing.assert_close(run_file(folder / "model.onnx", images=IMAGES.numpy()), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(load(folder)(IMAGES), expected)


def test_the_file_takes_the_teachers_input_and_the_manifest_says_how_to_feed_the_small_one(teacher, tmp_path):
    student = teacher.formed(Form(crop=28, image_size=20))
    small = functional.interpolate(IMAGES[:, :, 2:30, 2:30], 20, mode="bilinear")
    torch.testing.assert_close(student.model(IMAGES), teacher.model(small))
    assert_ships(student, tmp_path)

    manifest = json.loads((tmp_path / "manifest.json").read_text())
    told = manifest["small_input"]
    assert (manifest["format_version"], told["crop"], told["image_size"]) == (3, 28, 20)
    onnx.utils.extract_model(tmp_path / "model.onnx", tmp_path / "small.onnx", [told["tensor"]], ["logits"])
    direct = run_file(tmp_path / "small.onnx", **{told["tensor"]: small.numpy()})
    torch.testing.assert_close(direct, teacher.model(small), atol=1e-4, rtol=1e-4)


def test_a_bundle_in_the_teachers_form_has_no_small_input(teacher, tmp_path):
    teacher.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["format_version"] == 3
    assert manifest["small_input"] is None


def test_blocks_that_merge_nothing_and_then_keep_the_class_token_give_the_teachers_logits(vit):
    first, last = vit.structure.patches.blocks
    torch.testing.assert_close(vit.formed(Form(tokens={first: 16, last: 0})).model(IMAGES), vit.model(IMAGES))


def test_merging_equal_tokens_changes_nothing(vit):
    vit.model.get_parameter(vit.structure.patches.positions).zero_()
    two_kinds = torch.cat([IMAGES[:, :, :8, :8].tile(1, 1, 3, 4), IMAGES[:, :, 8:16, :8].tile(1, 1, 1, 4)], 2)
    student = vit.formed(Form(tokens=dict(zip(vit.structure.patches.blocks, (13, 0), strict=True))))
    torch.testing.assert_close(student.model(two_kinds), vit.model(two_kinds), atol=1e-4, rtol=1e-4)


def test_a_token_joins_its_nearest_and_counts_for_its_patches():
    tokens = torch.tensor([[[1.0, 0], [0, 1], [3, 0], [0, 5]]])
    cosines = functional.normalize(tokens, dim=2) @ functional.normalize(tokens, dim=2).mT
    merged, groups = merge(tokens, torch.tensor([[1, 0, 3, 2]]), cosines, 3, None)
    assert (merged.tolist(), groups.of_patch.tolist()) == ([[[0, 1], [2, 0], [0, 5]]], [[1, 0, 1, 2]])
    merged, groups = merge(merged, torch.tensor([[0, 1, 2]]), torch.ones(1, 3, 3), 1, groups)
    assert (merged.tolist(), groups.sizes.tolist()) == ([[[1, 1.5]]], [[4]])


def test_a_vit_ships_smaller_merged_and_cut(vit, tmp_path):
    base = vit.formed(Form(image_size=24, tokens=dict(zip(vit.structure.patches.blocks, (5, 0), strict=True))))
    assert_ships(base.pruned(make_limits(base, min_keep=0.6).smallest_plan()), tmp_path / "bundle")


def test_tokens_merge_where_that_is_cheap():
    costly, cheap = 100 * (1 - SHARES), 0.1 * (1 - SHARES) ** 2
    shares, damage = schedule(np.array([costly, cheap]), np.array([0.1, 0.1]), fee=0)
    assert (shares, damage) == ([1, 0.5], pytest.approx(0.025))


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(9, 5), nn.Conv2d(3, 5, 1, 2), nn.Conv2d(3, 5, (3, 5), (2, 1), (1, 2)), nn.Conv2d(3, 5, 3, dilation=2)],
    ids=str,
)
def test_factors_of_full_rank_are_the_layer(layer):
    turn = torch.linalg.qr(torch.randn(2 * as_matrix(layer).shape[1:])).Q
    x = torch.randn(2, 3, 9, 9)
    torch.testing.assert_close(factor(layer, len(turn), Basis(turn.T, turn))(x), layer(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["basic", "vit"])
def test_measured_factors_beat_those_of_the_weights_alone_and_ship(kind, images, tmp_path):
    teacher = make_teacher(kind)
    feed, layers = make_feed(teacher, images), factorable_layers(teacher, 8)
    with torch.enable_grad():
        measured = measure_importance(teacher, feed, ImportanceConfig(samples=64), layers).bases
    vectors = {name: torch.linalg.svd(as_matrix(teacher.model.get_submodule(name))).Vh for name in layers}
    plain, form = {name: Basis(x, x.T) for name, x in vectors.items()}, Form(ranks=dict.fromkeys(layers, 16))
    inputs = feed.batch("other", 0, 16).inputs
    errors = [(teacher.formed(form, x).model(*inputs) - teacher.model(*inputs)).norm() for x in (measured, plain)]
    assert errors[0] < 0.7 * errors[1]

    base = teacher.formed(form, measured)
    assert_ships(base.pruned(make_limits(base, min_keep=0.5).smallest_plan()), tmp_path)
    assert Bundle.open(tmp_path).model.get_submodule(f"{layers[0]}.0").weight.shape[0] in (8, 16)
