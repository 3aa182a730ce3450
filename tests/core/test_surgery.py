import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

from slimgate.core import InputError, load
from slimgate.core.feeding.inference import folded_copy
from slimgate.core.models.architecture import Architecture
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.checks import check_surgery
from slimgate.core.pruning.gates import gated, hard_gates, sample_gates
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.structure.layers import weighted_layers
from tests.support import ARCHITECTURES, make_limits, make_teacher, same_weights

every_architecture = pytest.mark.parametrize("kind", ARCHITECTURES)


def run_gated(teacher, plan, inputs):
    with gated(teacher.model, teacher.structure, hard_gates(teacher.structure, plan)):
        return teacher.model(*inputs)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@every_architecture
def test_open_gates_and_the_keep_all_export_equal_the_teacher(kind):
    teacher = make_teacher(kind)
    inputs, plan = teacher.example(3), teacher.structure.keep_all()
    torch.testing.assert_close(run_gated(teacher, plan, inputs), teacher.model(*inputs), atol=1e-5, rtol=1e-5)
    assert same_weights(teacher.pruned(plan).model, teacher.model)


@every_architecture
def test_hard_gates_equal_the_sliced_model(kind):
    teacher = make_teacher(kind)
    before = copy.deepcopy(teacher.model)
    limits, inputs = make_limits(teacher, max_dropped_blocks=1), teacher.example(3)
    plans = [limits.random_plan(np.random.default_rng(seed), 0.5) for seed in range(4)] + [limits.smallest_plan()]
    for plan in plans:
        pruned = teacher.pruned(plan).model
        torch.testing.assert_close(pruned(*inputs), run_gated(teacher, plan, inputs), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(pruned(*inputs), teacher.model(*inputs), atol=1e-3)
        assert count_parameters(pruned) < count_parameters(teacher.model)
    assert same_weights(teacher.model, before)


@pytest.mark.parametrize(("kind", "block"), [("basic", "layer2.1"), ("vit", "blocks.0.attn"), ("vit", "blocks.1.mlp")])
def test_a_dropped_block_leaves_the_onnx_graph(kind, block):
    teacher = make_teacher(kind)
    pruned = teacher.pruned({block: []})
    assert not [name for name in weighted_layers(pruned.model) if name.startswith(block)]
    exported = export_onnx(pruned)
    check_parity(exported, teacher.example(3))
    assert exported.onnx.size < export_onnx(teacher).onnx.size


def test_a_layer_that_mixes_channels_unseen_is_caught_before_training(teacher):
    teacher.model.act1 = torch.nn.Softmax(1)
    with pytest.raises(InputError, match="cannot be sliced"):
        check_surgery(teacher, make_limits(teacher))


def test_the_sampler_opens_a_gate_with_the_keep_probability():
    torch.manual_seed(0)
    logits = torch.tensor([-3.0, 0.0, 2.0])
    gates = sample_gates(logits, 50_000)
    torch.testing.assert_close((gates > 0).float().mean(0), logits.sigmoid(), atol=0.01, rtol=0)
    assert gates.max() == 1


@every_architecture
def test_folding_keeps_the_output_and_removes_batchnorm(kind):
    teacher = make_teacher(kind)
    pruned = teacher.pruned(make_limits(teacher).smallest_plan())
    folded, inputs = folded_copy(pruned, torch.device("cpu")), teacher.example(2)
    torch.testing.assert_close(folded(*inputs), pruned.model(*inputs), atol=1e-4, rtol=1e-4)
    left = [name for name, layer in folded.named_modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert not left or (kind == "dense" and not any(name.endswith("norm2") for name in left))


@pytest.mark.slow
def test_uneven_layers_export_and_reload_in_a_new_process(tmp_path):
    teacher = make_teacher("vit")
    plan = {"blocks.0.attn.heads": [2], "blocks.1.attn.heads": [0, 2], "blocks.0.mlp": [], "stream": list(range(8, 48))}
    exported = export_onnx(teacher.pruned(plan))
    for batch_size in (1, 5):
        check_parity(exported, teacher.example(batch_size))
    exported.save(tmp_path)
    script = (
        "import sys, torch, slimgate.core\n"
        "print(slimgate.core.load(sys.argv[1])(torch.ones(1, 3, 32, 32))[0, 0].item())\n"
        "assert not {'zenml', 'mlflow'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert float(output.stdout) == pytest.approx(exported.model(torch.ones(1, 3, 32, 32))[0, 0].item(), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "operation", "count"),
    [("basic", "BatchNormalization", 0), ("vit", "MultiHeadAttention", 2), ("vit_pooled", "Softmax", 2)],
)
def test_the_export_folds_and_fuses_where_that_is_exact(kind, operation, count):
    exported = export_onnx(make_teacher(kind))
    check_parity(exported, exported.example(3))
    assert [node.op_type for node in exported.onnx.graph().graph.node].count(operation) == count


def test_an_onnx_file_of_other_weights_fails_the_parity_check(teacher):
    other = export_onnx(teacher.pruned({"layer1.1": []}))
    with pytest.raises(RuntimeError, match="differs from PyTorch"):
        check_parity(Bundle(teacher.model, teacher.spec, other.onnx), teacher.example(2))


def test_a_damaged_or_newer_bundle_is_refused(teacher, tmp_path):
    teacher.save(tmp_path)
    assert same_weights(load(tmp_path), teacher.model)
    with (tmp_path / "weights.safetensors").open("ab") as file:
        file.write(b"!")
    with pytest.raises(InputError, match=r"weights\.safetensors"):
        load(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        load(tmp_path)


@pytest.mark.parametrize(
    "architecture",
    [Architecture(name="hf-hub:timm/resnet18", args={}), Architecture(name="resnet18", args={"checkpoint_path": "x"})],
)
def test_a_manifest_cannot_make_timm_fetch_anything(architecture):
    with pytest.raises(InputError):
        architecture.build()
