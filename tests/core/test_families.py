"""What the traced graph and the descriptions find."""

import numpy as np
import pytest
import torch
import transformers

from slimgate.core import InputError
from slimgate.core.config.loops import RefitConfig
from slimgate.core.feeding.effort import count_macs, count_work
from slimgate.core.feeding.inference import folded_copy
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.checks import check_supported, surgery_error
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.structure.describe import describe
from slimgate.core.structure.graph.find_sites import find_heads
from slimgate.core.structure.layers import Wrapper
from tests.nets import Net
from tests.support import ARCHITECTURES, HUGGING_FACE, VIT, bundle_of, make_feed, make_limits, make_teacher


def own(middle):
    return bundle_of(Architecture(library="python", name="tests.nets:Net", args={"middle": middle}))


def kinds(teacher):
    return {site.name: site.kind for site in teacher.structure.sites}


def assert_slices(teacher, seeds=2):
    for seed in range(seeds):
        plan = make_limits(teacher).random_plan(np.random.default_rng(seed), 0.5)
        assert surgery_error(teacher, plan) < 1e-4
    return teacher.pruned(plan)


def test_a_resnet_has_streams_inner_channels_blocks_and_a_tap_for_each_stage(teacher):
    structure, found = teacher.structure, kinds(teacher)
    streams = [f"layer{n}.0.conv2" for n in range(1, 5)]
    assert [name for name in found if found[name] == "stream"] == streams
    assert [name for name in found if found[name] == "block"] == [f"layer{n}.1" for n in range(1, 5)]
    assert list(found.values()).count("channels") == 9
    assert (structure["layer2.1.conv1"].block, structure["layer2.0.conv1"].block) == ("layer2.1", None)
    assert structure["layer2.1"].branch.last == "layer2.1.conv2"
    assert teacher.spec.architecture.structure((3, 64, 64)).taps == ("layer1", "layer2", "layer3", "layer4")
    assert (len(structure.folds), structure.int8, structure.left_whole) == (21, "static", {})


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_nothing_is_left_whole_in_the_known_families(kind):
    assert make_teacher(kind).structure.left_whole == {}


def test_a_grouped_convolution_loses_whole_groups():
    teacher = make_teacher("grouped", channels=[64, 16, 32, 32])
    assert (teacher.structure["layer1.0.conv1"].size, teacher.structure["layer1.0.conv1"].unit) == (32, 4)
    conv = teacher.pruned({"layer1.0.conv1": [1, 5, 6]}).model.layer1[0].conv2
    assert (conv.groups, conv.in_channels, conv.out_channels) == (3, 12, 12)
    assert make_limits(teacher, multiple=16).sizes["layer1.0.conv1"][:2] == [4, 8]


@pytest.mark.parametrize("kind", ["grouped", "depthwise", "dense", "convnext", "swin", "vit"])
def test_the_macs_of_a_plan_are_those_of_the_sliced_model(kind):
    teacher = make_teacher(kind)
    pruned, macs = assert_slices(teacher, 1), []

    def count(layer, inputs, output):
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            macs.append(output.numel() * layer.weight[0].numel())
        elif hasattr(layer, "qkv"):
            macs.append(2 * len(output) * output.shape[1] ** 2 * layer.proj.in_features)

    with torch.nn.modules.module.register_module_forward_hook(count):
        pruned.model(*teacher.example(1))
    assert count_macs(count_work(teacher), teacher.structure.fractions(pruned.spec.plan)) == sum(macs)


@pytest.mark.parametrize(
    "middle", ["nothing", "swish", "scale", "spatial_attention", "crop", "channels_last", "group_norm", "fixed_view"]
)
def test_channels_pass_through_allowed_operations(middle):
    teacher = own(middle)
    assert list(kinds(teacher)) == ["stem.0", "first", "second", "head.0"]
    check_parity(export_onnx(assert_slices(teacher)), teacher.example(3))


@pytest.mark.parametrize("middle", ["shuffle", "chunk", "multiplier"])
def test_channels_that_change_places_are_sliced_right(middle):
    check_parity(export_onnx(assert_slices(teacher := own(middle))), teacher.example(3))


def test_a_concatenation_keeps_its_offsets_beside_fixed_channels():
    teacher = own("beside_a_constant")
    assert teacher.structure["side"].consumers[0].start == 3
    assert_slices(teacher)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("softmax", "softmax in forward"),
        ("mean", "mean in forward"),
        ("swap", "second works along another axis"),
        ("assignment", "setitem in forward"),
        ("constant", "arange in forward"),
        ("shared_scale", "parameter in forward"),
        ("twice", "first runs more than once"),
    ],
)
def test_channels_that_touch_an_unknown_operation_stay_whole_with_the_reason(middle, reason):
    teacher = own(middle)
    assert reason in teacher.structure.left_whole["first"]
    assert "first" not in kinds(teacher)
    assert "second" in kinds(teacher)
    assert_slices(teacher)


def test_a_model_that_cannot_be_exported_is_refused():
    with pytest.raises(InputError, match=r"ONNX.*fft"):
        check_supported(own("fourier"))


def test_layers_with_two_names_fold_and_tied_ones_stay_whole(tmp_path):
    teacher = bundle_of(Architecture(library="python", name="tests.nets:Wrapped"))
    assert teacher.structure.left_whole["reduce.0"] == "reduce.1 shares its weights"
    pruned, inputs = assert_slices(teacher), teacher.example(2)
    pruned.save(tmp_path)
    torch.testing.assert_close(folded_copy(Bundle.open(tmp_path), torch.device("cpu"))(*inputs), pruned.model(*inputs))


def test_a_model_that_would_crash_in_channels_last_keeps_the_usual_layout():
    teacher = make_teacher(channels=[16, 16, 16, 16])
    narrow = teacher.pruned({"layer2.0.conv2": [0, 1, 2, 3]})
    layouts = [bundle.working_copy(torch.device("cpu")).conv1.weight.is_contiguous() for bundle in (teacher, narrow)]
    assert layouts == [False, True]


def test_a_model_with_nothing_to_prune_names_the_operation_in_the_way():
    structure = Architecture(library="python", name="tests.nets:unprunable").structure((3, 32, 32))
    assert not structure.sites
    assert any("softmax" in reason for reason in structure.left_whole.values())


@pytest.mark.parametrize(("ending", "cause"), [("softmax", "softmax"), ("sigmoid", "sigmoid"), ("dict", "one tensor")])
def test_a_model_must_return_logits(ending, cause):
    with pytest.raises(InputError, match=cause):
        find_heads(Net(ending=ending).eval(), (3, 32, 32))


def test_a_transformer_of_no_known_family_loses_heads_and_mlp_units():
    teacher = make_teacher("vit", global_pool="map")
    assert (kinds(teacher)["blocks.0.attn.qkv.part0"], kinds(teacher)["blocks.0.mlp.fc1"]) == ("heads", "channels")
    assert teacher.structure.int8 == "dynamic"
    check_parity(export_onnx(assert_slices(teacher)), teacher.example(3))


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        (Architecture(name="deit_tiny_distilled_patch16_224", args=VIT | {"num_classes": 3}), {"heads", "mlp"}),
        (Architecture(library="transformers", name="vit", args=HUGGING_FACE["vit"]), {"heads", "mlp"}),
        (Architecture(library="transformers", name="resnet", args=HUGGING_FACE["resnet"]), {"channels"}),
        (Architecture(library="torchvision", name="mobilenet_v3_small", args={"num_classes": 3}), {"channels"}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_other_libraries_slice_refit_export_and_reload(architecture, expected, images, tmp_path):
    teacher = bundle_of(architecture)
    assert set(kinds(teacher).values()) == {"stream", "block", *expected}
    cut, inputs = assert_slices(teacher, 3), teacher.example(3)
    exported = export_onnx(refit_layers(teacher, cut, make_feed(teacher, images), RefitConfig(rounds=1, samples=32)))
    check_parity(exported, inputs)
    exported.save(tmp_path)
    torch.testing.assert_close(Bundle.open(tmp_path).model(*inputs), exported.model(*inputs))


def test_another_head_on_a_known_backbone_needs_no_family():
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
    heads = (transformers.BertForSequenceClassification, transformers.BertForMaskedLM)
    known, new = (describe(Wrapper(head(config)), (16,)) for head in heads)
    assert new.sites == known.sites[:-1]
    assert (known.sites[-1].name, list(new.left_whole)) == ("stream", ["stream"])  # Its reader is not known.
    assert [site.size for site in new.sites if site.kind == "heads"] == [2, 2]
