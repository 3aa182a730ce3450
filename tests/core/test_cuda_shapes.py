"""The real CUDA provider picks its kernels by a call's shapes, and each kernel must take the shapes that it gets."""

import itertools
import shutil

import onnx
import pytest

from slimgate.core.config.recipe import Workload
from slimgate.core.measure.timer import export_for_timing
from slimgate.core.precision.survey import draft_plans
from slimgate.core.runtimes.tuning import Tuning
from tests import hollow_cuda
from tests.families import make_model
from tests.texts import CLASSIFIERS, DECODERS, text_teacher

pytestmark = pytest.mark.slow

BATCHES, LENGTHS, CACHED = (1, 3), (1, 2, 3, 8, 16, 17), (0, 1, 2, 7, 16)
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 8}
# The number of queries to a key head decides at which lengths a kernel is picked. SmolLM2 has three.
MODELS = {
    "eight queries to a key": ("llama", WIDE | {"num_key_value_heads": 1}),
    "three queries to a key": (
        "llama",
        WIDE | {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 2},
    ),
    **{kind: (kind, WIDE | {"num_key_value_heads": 2, "head_dim": 16} | own) for kind, own in DECODERS.items()},
    "phi3": ("phi3", WIDE | {"num_key_value_heads": 8}),
    "gpt2": ("gpt2", {"n_embd": 128, "n_head": 8, "n_inner": 128, "n_layer": 1}),
    **{kind: (kind, {}) for kind in CLASSIFIERS},
}


@pytest.mark.parametrize("name", MODELS)
def test_every_file_for_cuda_takes_every_shape_on_an_older_and_a_newer_card(name, libraries, tmp_path):
    kind, settings = MODELS[name]
    teacher, generates = text_teacher(tmp_path / "model", kind, **settings), kind not in CLASSIFIERS
    shapes = list(itertools.product(BATCHES, LENGTHS, CACHED if generates else [0]))
    tunings = [Tuning(), Tuning(operators="fused")]
    if generates:
        tunings += [Tuning(operators="standard"), Tuning(operators="fused", last_logits=True)]
    files = {}
    for plan, tuning in itertools.product(draft_plans(teacher, Workload(device="cuda")), tunings):
        file = export_for_timing(teacher, plan.model_copy(update={"tuning": tuning})).onnx
        files[plan.name, repr(tuning)] = str(shutil.copy(file.path, tmp_path / f"{len(files)}.onnx"))
    for file, placed in zip(files, hollow_cuda.place(libraries, [(x, {}) for x in files.values()]), strict=True):
        assert not [operator for operator in placed["operators"] if "Memcpy" in operator], file
    for sm in (75, 89):
        refusals = hollow_cuda.run(libraries, sm, [(path, shapes) for path in files.values()])
        assert {file: refused for file, refused in zip(files, refusals, strict=True) if refused} == {}, sm


def save_without_convolutions(file, path):
    """A convolution needs a plan from a real cuDNN, so its result becomes an input."""
    model = onnx.shape_inference.infer_shapes(file.graph())
    described = {value.name: value for value in model.graph.value_info}
    for node in [node for node in model.graph.node if node.op_type == "Conv"]:
        model.graph.input.append(described[node.output[0]])
        model.graph.node.remove(node)
    onnx.save(model, path)
    return str(path)


@pytest.mark.parametrize("kind", ["vit", "vit_pooled", "hf_vit", "swin", "merged_tokens"])
def test_a_vision_transformer_takes_every_batch(kind, libraries, tmp_path):
    teacher, jobs = make_model(kind, tmp_path), []
    for plan, tuning in itertools.product(draft_plans(teacher, Workload(device="cuda")), ("usual", "fused")):
        file = export_for_timing(teacher, plan.model_copy(update={"tuning": Tuning(operators=tuning)})).onnx
        path = save_without_convolutions(file, tmp_path / f"{len(jobs)}.onnx")
        jobs.append((path, [(batch, 1, 0) for batch in (1, 2, 3, 8)]))
    for sm in (75, 89):
        assert hollow_cuda.run(libraries, sm, jobs) == [{}] * len(jobs), sm
