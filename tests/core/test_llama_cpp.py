"""GGUF files, against llama.cpp itself and against transformers."""

import copy

import gguf
import numpy as np
import pytest
import torch
import transformers

from slimgate import core
from slimgate.core import InputError
from slimgate.core.config.recipe import Workload
from slimgate.core.config.settings import make_recipe
from slimgate.core.measure.benchmark import benchmark
from slimgate.core.measure.timer import Comparison, timed_inputs
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.blockwise import round_blockwise
from slimgate.core.pruning.checks import check_supported
from slimgate.core.reference.served_path import as_served, open_sessions
from slimgate.core.run import stages
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.run.recheck import benchmark_stored, evaluate_stored
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.gguf.formats import FORMATS, as_bytes
from slimgate.core.runtimes.gguf.writing import write_gguf
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.core.serving.requests import BadRequest
from slimgate.core.serving.sampling import GREEDY
from slimgate.core.structure.layers import weighted_layers
from tests.chat_models import (
    FAMILIES,
    LENGTH,
    byte_level_tokenizer,
    chat_teacher,
    save_chat_model,
    sentencepiece_tokenizer,
)
from tests.simulated import simulate_timer
from tests.support import make_feed
from tests.texts import text_teacher, write_prose

llama_cpp = pytest.importorskip("llama_cpp", reason="`make install-llama` installs it")
RUNTIME = "llama.cpp"


def logits_of(exported, inputs):
    return torch.from_numpy(find_runtime(RUNTIME).predictor(exported, "cpu", 1)(inputs.arrays()))


def stock(path):
    return llama_cpp.Llama(str(path), n_ctx=96, n_threads=1, verbose=False)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_back_by_the_gguf_library_and_rounds_no_worse(name):
    weight = torch.randn(16, 96, generator=torch.Generator().manual_seed(0))
    weight[3, :32] = 0
    grid, kind = FORMATS[name].nearest(weight, torch.ones(96)), gguf.GGMLQuantizationType[name]
    np.testing.assert_array_equal(gguf.dequantize(as_bytes(grid), kind), grid.weight())
    like = gguf.GGMLQuantizationType.Q4_0 if name == "IQ4_NL" else kind  # The library cannot write IQ4_NL.
    theirs = gguf.dequantize(gguf.quantize(weight.numpy(), like), like)
    assert (grid.weight() - weight).norm() <= 1.01 * np.linalg.norm(theirs - weight.numpy())


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_gives_the_logits_of_transformers(kind, tmp_path):
    teacher = chat_teacher(tmp_path, kind)
    library = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for inputs in (teacher.example(1), teacher.example(3, ragged=True)):
        expected = inputs.real(library(**inputs.tensors).logits.detach())
        actual = inputs.real(logits_of(export_baseline(teacher, RUNTIME), inputs))
        assert (actual - expected).norm() < 0.005 * expected.norm()


def test_longrope_changes_its_frequencies_where_transformers_does(tmp_path):
    teacher = chat_teacher(tmp_path, "phi3")
    served, library = as_served(teacher, open_sessions(export_baseline(teacher, RUNTIME))), teacher.model.model
    ids = torch.randint(5, 500, (254,), generator=torch.Generator().manual_seed(0)).tolist()
    written = list(served._tokens(served.prepare({"prompt": "a"})._replace(ids=ids, most_new_tokens=6), GREEDY))
    for count, token in enumerate(written):
        logits = library(torch.tensor([ids + written[:count]])).logits[0, -1]
        assert logits[token] > logits.max() - 0.02
    assert len(written) == 6


def test_a_text_that_outgrows_its_cache_goes_on_as_before(tmp_path, monkeypatch):
    teacher = chat_teacher(tmp_path)
    served = as_served(teacher, open_sessions(export_baseline(teacher, RUNTIME)))
    whole = served.predict([{"prompt": "the film", "max_new_tokens": 20}])
    monkeypatch.setattr("slimgate.core.serving.generation._TOKENS_AT_ONCE", 2)
    assert served.predict([{"prompt": "the film", "max_new_tokens": 20}]) == whole


@pytest.mark.parametrize("name", FORMATS)
def test_the_file_computes_what_its_grids_stand_for(name, tmp_path):
    teacher = chat_teacher(tmp_path / "model")
    feed, model = make_feed(teacher, write_prose(tmp_path / "a.txt")), copy.deepcopy(teacher.model)
    plan = PrecisionPlan(name="w4", runtime=RUNTIME).with_formats(dict.fromkeys(weighted_layers(model), name))
    grids, inputs = round_blockwise(teacher, plan, feed.batch("calibration", 0, 8).inputs), teacher.example(2)
    for layer, grid in grids.items():
        model.get_submodule(layer).weight = torch.nn.Parameter(grid.weight())
    exported, expected = write_gguf(teacher, "w4", grids), model(*inputs).detach()
    assert (logits_of(exported, inputs) - expected).norm() < 0.05 * expected.norm()  # It rounds activations too.
    types = {x.name: x.tensor_type.name for x in gguf.GGUFReader(exported.gguf.path).tensors}
    assert (types["blk.1.attn_q.weight"], types["token_embd.weight"]) == (name, "Q8_0")
    assert types.get("output.weight") == (None if name == "Q8_0" else name)


@pytest.mark.parametrize("make", [byte_level_tokenizer, lambda: byte_level_tokenizer(True), sentencepiece_tokenizer])
def test_stock_llama_cpp_reads_the_tokens_that_the_tokenizer_does(make, tmp_path):
    file = export_baseline(chat_teacher(tmp_path, tokenizer=make()), RUNTIME).gguf
    text = "In 1932 the film's plot was dull:\n\n  1149 naïve 猫s."
    assert stock(file.path).tokenize(text.encode()) == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)


def test_a_model_that_llama_cpp_would_misread_is_refused(tmp_path):
    def refusal(teacher):
        with pytest.raises(InputError) as caught:
            check_supported(teacher, RUNTIME)
        return str(caught.value)

    assert "has 48 inputs" in refusal(text_teacher(tmp_path / "narrow", "llama"))
    assert "None of llama.cpp's tokenizers" in refusal(text_teacher(tmp_path / "words", "qwen3", **FAMILIES["qwen3"]))
    assert "up to 16 tokens" in refusal(chat_teacher(tmp_path / "window", "mistral", sliding_window=16))
    assert "does not compute what" in refusal(chat_teacher(tmp_path / "relu", hidden_act="relu"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "is for language models"),
        ({"workload.device": "cuda"}, "does not run on cuda"),
        ({"precision": "int8"}, "int8 is not available"),
        ({"pruning.kinds": ["heads"]}, "pruning.kinds has no effect"),
        ({"form.kinds": ["rank"]}, "the teacher's own form"),
    ],
)
def test_what_it_cannot_run_is_refused(settings, cause):
    usual = {"model.id": "resnet18", "model.pretrained": False, "data.path": ".", "target.speedup": 2}
    with pytest.raises(InputError, match=cause):
        stages.fingerprint(make_recipe({}, usual | {"workload.runtime": RUNTIME} | settings))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_each_timed_call_reads_the_same_tokens_after_the_same_cache(phase, tmp_path):
    teacher, workload = chat_teacher(tmp_path), Workload(runtime=RUNTIME, phase=phase, batch_size=2)
    example = timed_inputs(teacher.spec, workload)
    runner = find_runtime(RUNTIME).runner(export_baseline(teacher, RUNTIME), workload, example)
    for _ in range(3):
        runner.run()
    assert runner._cache.length == LENGTH


def test_the_baseline_of_a_large_model_is_named_as_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr("slimgate.core.tasks.text.LARGE", 0)
    teacher, plan = chat_teacher(tmp_path), PrecisionPlan(name="w8", runtime=RUNTIME)
    types = {x.tensor_type.name for x in gguf.GGUFReader(export_baseline(teacher, RUNTIME).gguf.path).tensors}
    timing = benchmark(teacher, teacher, plan, Workload(runtime=RUNTIME), pairs=3)
    assert ("BF16" in types, timing.baseline_precision) == (True, "bf16")


def test_tensors_that_do_not_fit_are_a_bad_request(tmp_path):
    (session,) = open_sessions(export_baseline(chat_teacher(tmp_path), RUNTIME)).values()
    for ids, cause in (([[504]], "from 0 to 503"), ([[1] * 97], "1 to 96 tokens"), ([1], "as \\(text, token\\)")):
        with pytest.raises(BadRequest, match=cause):
            session.run(None, {"input_ids": np.array(ids), "attention_mask": np.ones_like(ids)})


@pytest.mark.slow
def test_a_run_prunes_rounds_and_ships_the_file_that_stock_llama_cpp_chats_with(tmp_path, monkeypatch):
    def by_bytes(baseline, candidate, *_, **__):
        return Comparison(*(np.full((1, 4), blocks_size(x.gguf.path)) for x in (baseline, candidate)))

    def blocks_size(path):
        return sum(x.n_bytes for x in gguf.GGUFReader(path).tensors if x.name.startswith("blk")) / 1e5

    simulate_timer(monkeypatch.setattr, by_bytes)
    save_chat_model(tmp_path / "model", "qwen3")
    settings = {"workload.runtime": RUNTIME, "workload.phase": "decode", "workload.sequence_length": LENGTH}
    settings |= {"search.steps": 2, "finetune.steps": 2, "profile.plans": 4, "effort": 0.1}
    data, out = write_prose(tmp_path / "a.txt"), tmp_path / "out"
    result = core.compress(
        tmp_path / "model", data, speedup=8, out=out, settings=settings | {"quantize.kl_per_doubling": 100}
    )
    report = result.report
    assert (report.precision, report.target_met, result.onnx) == ("w4", True, b"")
    assert result.gguf == (out / "model.gguf").read_bytes() and report.student.size_bytes == len(result.gguf)
    (width,) = {kept for site, (kept, size) in report.kept.items() if kept < size}
    assert width % 32 == 0 and report.chats.answers > 0
    assert Bundle.open(out).gguf.read_bytes() == result.gguf and not (out / "model.onnx").exists()

    messages = [{"role": "user", "content": "the film was"}]
    (ours,) = open_for_requests(out).predict([{"messages": messages, "max_new_tokens": 1}])
    theirs = stock(out / "model.gguf").create_chat_completion(messages, temperature=0, max_tokens=1)
    assert theirs["choices"][0]["message"]["content"] == ours["text"].replace("\ufffd", "")

    assert evaluate_stored(out, {"data.path": str(write_prose(tmp_path / "b.txt", 900))}).perplexity > 1
    assert benchmark_stored(out, {}).speedup == pytest.approx(report.speedup)
    with pytest.raises(InputError, match="file is in GGUF"):
        benchmark_stored(out, {"workload.runtime": "onnxruntime"})
