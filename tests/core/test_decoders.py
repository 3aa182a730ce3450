"""The relatives of Llama, and the files that are written for them."""

import numpy as np
import pytest
import torch
from onnxruntime import OrtValue

from benchmarks.generation import generate_greedily
from slimgate.core.config.recipe import Workload
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.measure.timer import timed_inputs
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.checks import check_supported, surgery_error
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.runtimes.onnx_runtime import OnnxRunner, open_session, run_session
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.structure.form import Form
from tests.core.test_text_models import uneven
from tests.support import load_model
from tests.texts import DECODERS, LENGTH, save_text_model, text_teacher

CACHED = Tuning(operators="cached")


@pytest.mark.parametrize("kind", DECODERS)
def test_every_form_of_a_cut_family_gives_the_logits_of_transformers(kind, tmp_path):
    original = save_text_model(tmp_path, kind, **DECODERS[kind])
    teacher = check_supported(load_model(tmp_path, [], image_size=LENGTH)[0])
    inputs = teacher.example(3, ragged=True)
    torch.testing.assert_close(inputs.real(teacher.model(*inputs)), inputs.real(original(**inputs.tensors).logits))
    assert {site.kind for site in teacher.structure.sites} == {"heads", "mlp", "block"}
    plan = uneven(teacher)
    assert surgery_error(teacher, plan) < 1e-4
    for operators in ("standard", "fused", "cached"):
        exported = export_onnx(teacher.pruned(plan), Tuning(operators=operators))
        # Several rows after a cache take another branch than one row does.
        for other in (inputs, teacher.example(1, ragged=True)):
            check_parity(exported, other)
    exported.save(tmp_path / "bundle")
    torch.testing.assert_close(Bundle.open(tmp_path / "bundle").model(*inputs), exported.model(*inputs))


def test_long_texts_take_the_long_frequencies(tmp_path):
    teacher = text_teacher(tmp_path, "phi3", **DECODERS["phi3"])
    inputs = teacher.example(2)
    actual = run_session(open_session(export_onnx(teacher, CACHED).onnx, "cpu", 1), inputs.arrays())["logits"]
    np.testing.assert_allclose(actual, teacher.model(*inputs).detach(), atol=1e-4)


def test_factored_layers_are_written_too(tmp_path):
    names = [f"model.model.layers.1.{name}_proj" for name in ("self_attn.o", "self_attn.k", "mlp.up")]
    student = text_teacher(tmp_path, "llama").formed(Form(ranks=dict.fromkeys(names, 8)))
    for name in names:
        for half in student.model.get_submodule(name):
            torch.nn.init.normal_(half.weight, std=0.2, generator=torch.Generator().manual_seed(0))
    check_parity(export_onnx(student, CACHED), student.example(2, ragged=True))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_file_with_the_last_logits_generates_the_same_and_is_scored_at_every_position(kind, tmp_path):
    teacher = text_teacher(tmp_path, kind, tie_word_embeddings=False)
    exported = export_onnx(teacher, Tuning(operators="cached" if kind == "llama" else "usual", last_logits=True))
    ids, mask = torch.tensor([[0, 11, 7, 8], [1, 1, 0, 12]]), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    expected = teacher.model.generate(ids, attention_mask=mask, max_new_tokens=12, do_sample=False)
    assert generate_greedily(exported.onnx.path, ids.numpy(), mask.numpy(), 12).tolist() == expected.tolist()
    inputs = teacher.example(2)
    logits = run_session(open_session(exported.onnx, "cpu", 1), inputs.arrays())["logits"]
    np.testing.assert_allclose(logits, teacher.model(*inputs).detach()[:, -1:], atol=1e-4)
    rows = open_predictor(exported, "onnxruntime", "cpu")(inputs)
    torch.testing.assert_close(rows, inputs.predicting(teacher.model(*inputs)), atol=1e-4, rtol=1e-4)


def test_a_cache_with_room_is_written_in_place(tmp_path):
    teacher = text_teacher(tmp_path, "llama")
    session, inputs = open_session(export_onnx(teacher, CACHED).onnx, "cpu", 1), teacher.example(2)
    ids, binding = inputs.tensors["input_ids"].numpy(), session.io_binding()
    buffers = [np.full((2, 3, 2 * LENGTH, 8), 7, np.float32) for _ in range(6)]
    values, logits = list(map(OrtValue.ortvalue_from_numpy, buffers)), []
    for start, stop in ((0, 5), *((n, n + 1) for n in range(5, LENGTH))):
        binding.bind_cpu_input("input_ids", ids[:, start:stop].copy())
        binding.bind_cpu_input("attention_mask", np.ones((2, stop), np.int64))
        binding.bind_output("logits")
        for past, present, value in zip(session.get_inputs()[2:], session.get_outputs()[1:], values, strict=True):
            binding.bind_ortvalue_input(past.name, value)
            binding.bind_ortvalue_output(present.name, value)
        session.run_with_iobinding(binding)
        logits.append(binding.get_outputs()[0].numpy())
    np.testing.assert_allclose(np.concatenate(logits, 1), teacher.model(*inputs).detach(), atol=1e-4)
    # A copy would clear the rest.
    for value in values:
        assert (value.numpy() == 7).all((0, 1, 3)).tolist() == [False] * LENGTH + [True] * LENGTH


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_timer_gives_a_cached_file_one_buffer_and_gets_the_same_outputs(phase, tmp_path):
    teacher, workload = text_teacher(tmp_path, "llama"), Workload(phase=phase, batch_size=2)
    plain, cached = (
        OnnxRunner(export_onnx(teacher, tuning).onnx, "fp32", workload, timed_inputs(teacher.spec, workload))
        for tuning in (Tuning(), CACHED)
    )
    for runner in (plain, cached, cached):
        runner.run()
    for actual, expected in zip(cached.outputs(), plain.outputs(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert cached._binding.get_outputs()[1].data_ptr() == cached._inputs["past_key_values.0.key"].data_ptr()


def test_tied_weights_are_stored_once(tmp_path):
    tied, untied = (
        export_onnx(text_teacher(tmp_path / str(x), "llama", vocab_size=2000, tie_word_embeddings=x)).onnx.size
        for x in (True, False)
    )
    assert untied - tied == pytest.approx(4 * 2000 * 48, rel=0.01)
