"""Weight sparsity, and plain pruning to a ratio."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from slimgate.core import InputError
from slimgate.core.config.loops import FinetuneConfig
from slimgate.core.config.options import MaskedConfig, PlainConfig, SparsityConfig
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.measure.benchmark import describe_zeros
from slimgate.core.precision.shipping import ship
from slimgate.core.run import stages
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.layers import weighted_layers
from slimgate.core.toolbox.plain import plan_by_ratio
from slimgate.core.toolbox.sparsity import sparsify
from tests.support import make_feed, make_limits, make_teacher


def with_head(kind):
    teacher = make_teacher(kind)
    architecture = teacher.spec.architecture.model_copy(update={"heads": {"head" if kind == "vit" else "fc": 3}})
    return replace(teacher, spec=teacher.spec.model_copy(update={"architecture": architecture}))


def weights(bundle):
    return [bundle.model.get_parameter(f"{name}.weight").detach() for name in bundle.spec.sparse]


def test_the_smallest_weights_of_all_layers_together_go():
    teacher = with_head("basic")
    sparse = sparsify(teacher, teacher, SparsityConfig(zeros=0.7))
    assert not {"conv1", "fc"} & set(sparse.spec.sparse)
    after = torch.cat([x.flatten() for x in weights(sparse)])
    before = torch.cat([teacher.model.get_parameter(f"{name}.weight").flatten() for name in sparse.spec.sparse]).abs()
    assert (after == 0).sum() == int(0.7 * len(after))
    assert before[after == 0].max() <= before[after != 0].min()


@pytest.mark.parametrize(
    ("kind", "zeros", "precision"), [("basic", 0.6, "int8"), ("basic", "2:4", "fp32"), ("vit", "2:4", "fp32")]
)
def test_zeros_hold_through_the_fine_tune_and_are_in_the_file(images, kind, zeros, precision):
    teacher = with_head(kind)
    feed, sparse = make_feed(teacher, images), sparsify(teacher, teacher, SparsityConfig(zeros=zeros))
    config = FinetuneConfig(steps=15, batch_size=8, weight_decay=0.1, label_loss=0)
    tuned, history = stages.kd_finetune(teacher, sparse, feed.data, config, MaskedConfig())
    assert history.summary["best_step"] == 15
    for old, new in zip(weights(sparse), weights(tuned), strict=True):
        assert torch.equal(old == 0, new == 0) and not torch.equal(old, new)

    dense, shipped = (ship(x, PrecisionPlan(name=precision), feed, QuantizeConfig(samples=8)) for x in (teacher, tuned))
    stored = [onnx.numpy_helper.to_array(x) for x in shipped.onnx.graph().graph.initializer if len(x.dims) > 1]
    counted, masked = sum(int((x == 0).sum()) for x in stored), sum(int((x == 0).sum()) for x in weights(sparse))
    assert masked <= counted < 1.02 * masked
    assert describe_zeros(shipped)["zeros"] == counted / sum(x.size for x in stored)
    assert describe_zeros(shipped)["compressed_bytes"] < 0.8 * describe_zeros(dense)["compressed_bytes"]
    if zeros == "2:4":
        # Input channels lie second in a kernel, and first in a matrix.
        patterned = [np.moveaxis(x, x.ndim // 4, -1).reshape(-1, 4) for x in stored if (x == 0).mean() == 0.5]
        assert len(patterned) == len(sparse.spec.sparse)
        assert all(((groups == 0).sum(1) == 2).all() for groups in patterned)


def test_own_scores_are_cut_with_the_model(teacher, tmp_path):
    student = teacher.pruned(make_limits(teacher).random_plan(np.random.default_rng(0), 0.6))
    scores = {f"{name}.weight": -layer.weight.detach() for name, layer in weighted_layers(teacher.model).items()}
    save_file(scores, tmp_path / "scores")
    sparse = sparsify(teacher, student, SparsityConfig(zeros=0.6, scores=str(tmp_path / "scores")))
    assert all(x.max() == 0 and x.min() < 0 for x in weights(sparse))

    save_file(scores | {"layer1.0.conv1.weight": torch.ones(3)}, tmp_path / "scores")
    with pytest.raises(InputError, match=r"layer1.0.conv1.weight must have the shape \[16, 64, 3, 3\]"):
        sparsify(teacher, student, SparsityConfig(zeros=0.6, scores=str(tmp_path / "scores")))


def test_a_ratio_keeps_the_units_with_the_largest_norm(teacher):
    limits, reader = make_limits(teacher, multiple=1, min_keep=0), teacher.model.get_submodule("layer1.0.conv2")
    with torch.no_grad():
        reader.weight.zero_()
        reader.weight[0, 3, 0, 0] = 5  # Both of its norms are 5.
        reader.weight[0, 7] = 1  # Its norms are 9 and 3.
    plans = {norm: plan_by_ratio(teacher, limits, PlainConfig(ratio=15 / 16, norm=norm)) for norm in ("l1", "l2")}
    assert (plans["l1"]["layer1.0.conv1"], plans["l2"]["layer1.0.conv1"]) == ([7], [3])
    fractions = teacher.structure.fractions(plan_by_ratio(teacher, limits, PlainConfig(ratio=0.25)))
    assert all(fractions[site.name] == (1 if site.kind == "block" else 0.75) for site in limits.sites)


def test_a_ratio_follows_own_scores_in_allowed_widths(teacher, tmp_path):
    limits = make_limits(teacher)
    save_file({site.name: torch.arange(site.size) for site in limits.sites}, tmp_path / "scores")
    config = PlainConfig(ratio=0.45, scores=str(tmp_path / "scores"))
    assert plan_by_ratio(teacher, limits, config)["layer1.0.conv1"] == list(range(8, 16))
    save_file({"other": torch.ones(1)}, tmp_path / "scores")
    with pytest.raises(InputError, match="lacks"):
        plan_by_ratio(teacher, limits, config)
