"""Text classifiers and language models: loading, surgery, export and the whole job."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from benchmarks.generation import generate_greedily
from slimgate import core
from slimgate.core import InputError
from slimgate.core.config.recipe import ModelConfig, QuantizeConfig, Workload
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.timer import timed_inputs
from slimgate.core.models.memory_needs import check_size
from slimgate.core.models.source import locate_teacher
from slimgate.core.precision.shipping import ship
from slimgate.core.pruning.checks import surgery_error
from slimgate.core.reports.output import check_output
from slimgate.core.run import stages
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.runtimes.onnx_runtime import open_session, with_blank_cache
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.runtime import find_runtime
from slimgate.pipelines import load_recipe
from tests.support import BRIEF, load_model, make_feed, make_limits, profile_by_macs, replace_stage
from tests.texts import (
    CLASSIFIERS,
    FAMILIES,
    GENERATORS,
    LENGTH,
    MOODS,
    save_text_model,
    text_teacher,
    write_prose,
    write_reviews,
)

TEXT_BRIEF = BRIEF | {"workload.image_size": None, "workload.sequence_length": LENGTH, "probes.enabled": False}


def uneven(teacher):
    """Other head counts and widths in each layer, and one attention and one MLP dropped."""
    limits = make_limits(teacher, max_dropped_blocks=0)
    attention, mlp = ([site.block for site in teacher.structure.sites if site.kind == x][1] for x in ("heads", "mlp"))
    return limits.random_plan(np.random.default_rng(1), 0.6) | {attention: [], mlp: []}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_loads_as_it_was_saved_and_its_slices_match_their_gates_and_their_file(kind, tmp_path):
    original = save_text_model(tmp_path, kind)
    teacher, needs_training = load_model(tmp_path, [])
    inputs = teacher.example(3, ragged=True)
    assert not needs_training
    torch.testing.assert_close(inputs.real(teacher.model(*inputs)), inputs.real(original(**inputs.tensors).logits))

    for plan in (uneven(teacher), make_limits(teacher, max_dropped_blocks=1).smallest_plan()):
        assert surgery_error(teacher, plan) < 1e-4
    exported = export_onnx(teacher.pruned(uneven(teacher)))
    assert exported.onnx.size < 0.8 * export_onnx(teacher).onnx.size
    for other in (inputs, teacher.example(1), teacher.example(5, ragged=True)[3:]):
        check_parity(exported, other)
    operations = [node.op_type for node in exported.onnx.graph().graph.node]
    assert operations.count("MultiHeadAttention" if kind in CLASSIFIERS else "Softmax") == 2


@pytest.mark.slow
def test_bundles_reload_with_their_tokenizers_in_a_new_process(tmp_path):
    expected = []
    for kind in FAMILIES:
        teacher = text_teacher(tmp_path / "source" / kind, kind)
        pruned = teacher.pruned(uneven(teacher))
        pruned.save(tmp_path / kind)
        ids = teacher.spec.preprocessing.open_tokenizer(True).encode("the film was fine").ids
        expected.append(pruned.model(torch.tensor([ids])).sum().item())
    script = (
        "import sys, slimgate.core, transformers\n"
        "for folder in sys.argv[1:]:\n"
        "    inputs = transformers.AutoTokenizer.from_pretrained(folder)('the film was fine', return_tensors='pt')\n"
        "    print(slimgate.core.load(folder)(**inputs).sum().item())"
    )
    command = [sys.executable, "-c", script, *(tmp_path / kind for kind in FAMILIES)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert list(map(float, output.split())) == pytest.approx(expected, abs=1e-4)
    assert "files" not in json.loads((tmp_path / "bert" / "manifest.json").read_text())["preprocessing"]
    check_output(tmp_path / "bert")
    with pytest.raises(InputError, match=r"tokenizer\.json is not from slimgate"):
        check_output(tmp_path / "source" / "bert")


def test_shared_keys_go_with_their_queries(tmp_path):
    attention = (
        text_teacher(tmp_path, "llama")
        .pruned({"model.model.layers.1.self_attn.heads": [2]})
        .model.model.model.layers[1]
        .self_attn
    )
    assert [x.out_features for x in (attention.q_proj, attention.k_proj, attention.v_proj)] == [16, 8, 8]


@pytest.mark.parametrize("kind", GENERATORS)
def test_greedy_generation_is_the_same_in_pytorch_and_with_the_cache_in_onnx_runtime(kind, tmp_path):
    teacher = text_teacher(tmp_path, kind, tie_word_embeddings=False)
    exported = export_onnx(teacher.pruned(uneven(teacher)))
    ids, mask = torch.tensor([[0, 11, 7, 8], [1, 1, 0, 12]]), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    expected = exported.model.generate(ids, attention_mask=mask, max_new_tokens=20, do_sample=False)
    assert len(expected[:, 4:].unique()) > 3
    assert generate_greedily(exported.onnx.path, ids.numpy(), mask.numpy(), 20).tolist() == expected.tolist()


@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch"])
@pytest.mark.parametrize(("phase", "new", "cached"), [("prefill", LENGTH, 0), ("decode", 1, LENGTH - 1)])
def test_a_phase_times_its_own_tokens(tmp_path, monkeypatch, runtime, phase, new, cached):
    exported, shapes = export_onnx(text_teacher(tmp_path, "llama")), []

    def watch(session, arrays):
        filled = with_blank_cache(session, arrays)
        shapes.append((filled["input_ids"].shape, filled["past_key_values.2.value"].shape[2]))
        return filled

    def watch_torch(_, args, kwargs):
        shapes.append((kwargs["input_ids"].shape, kwargs["attention_mask"].shape[-1] - kwargs["input_ids"].shape[1]))

    monkeypatch.setattr("slimgate.core.runtimes.onnx_runtime.with_blank_cache", watch)
    exported.model.model.register_forward_pre_hook(watch_torch, with_kwargs=True)
    workload = Workload(runtime=runtime, phase=phase, batch_size=2)
    find_runtime(runtime).runner(exported, workload, timed_inputs(exported.spec, workload)).run()
    assert shapes[-1] == ((2, new), cached)


def test_perplexity_is_that_of_transformers(tmp_path):
    teacher = text_teacher(tmp_path, "gpt2")
    feed = make_feed(teacher, write_prose(tmp_path / "a.txt"))
    result = evaluate(teacher, export_onnx(teacher), feed.data.holdout.model_copy(update={"most_scored": 1}), "cpu")
    ids = next(iter(feed.holdout)).inputs.tensors["input_ids"][:1]
    assert result.student.perplexity == pytest.approx(teacher.model.model(ids, labels=ids).loss.exp().item(), rel=1e-4)
    assert (result.samples, result.agreement, result.student.per_class) == (LENGTH - 1, 1, None)


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("bert", "model.bert.encoder.layer.1.output.dense"), ("llama", "model.model.layers.1.mlp.up_proj")],
)
def test_int8_spares_a_float_layer(kind, layer, tmp_path):
    teacher = text_teacher(tmp_path, kind)
    feed = make_feed(teacher, write_reviews(tmp_path / "a.csv"))
    files = [
        ship(teacher, PrecisionPlan(name="int8", float_layers=x), feed, QuantizeConfig(samples=8)).onnx
        for x in ([], [layer])
    ]
    whole, mixed = ([node.op_type for node in x.graph().graph.node].count("MatMulInteger") for x in files)
    assert mixed == whole - 1
    assert open_session(files[1], "cpu", 1).get_inputs()[0].name == "input_ids"


def test_labels_are_names_or_numbers_and_a_backbone_gets_a_head(tmp_path):
    save_text_model(tmp_path, "bert")
    assert load_model(tmp_path, ["good", "bad"])[0].spec.labels == ["bad", "good"]
    teacher, needs_training = load_model(tmp_path, ["0", "1"])
    assert (teacher.spec.labels, needs_training) == (["0", "1"], False)
    backbone = save_text_model(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    teacher, needs_training = load_model(tmp_path, ["0", "1", "2"])
    assert (teacher.model(*teacher.example(1)).shape, needs_training) == ((1, 3), True)
    torch.testing.assert_close(teacher.model.model.bert.encoder.state_dict(), backbone.bert.encoder.state_dict())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "olmo", "architectures": ["OlmoForCausalLM"]}, "no description of .*OlmoForCausalLM"),
        ({"hidden_size": 48000, "intermediate_size": 4800000}, r"takes [\d.]+ GB in fp32. A run needs about \d+ GB"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"vocab_size": 5}, "tokenizer of .* has 21 tokens"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_read(tmp_path, change, cause):
    save_text_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path, [])


def test_a_model_that_fits_the_node_but_not_its_container_is_refused(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("3000000000\n")
    monkeypatch.setattr("slimgate.core.base.hardware._MEMORY_LIMIT", tmp_path / "memory.max")
    with pytest.raises(InputError, match=r"needs about 14 GB, and this machine has 3\."):
        check_size(torch.nn.Linear(24_000, 24_000, device="meta"))


def test_a_length_past_the_models_and_a_missing_tokenizer_are_refused(tmp_path):
    save_text_model(tmp_path, "bert")
    with pytest.raises(InputError, match="takes 64 tokens"):
        load_model(tmp_path, [], image_size=65)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        load_model(tmp_path, [])


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("bert", "workload.image_size", 32),
        ("bert", "workload.phase", "decode"),
        ("llama", "data.label_column", "label"),
        (None, "workload.sequence_length", 32),
    ],
)
def test_a_setting_for_another_task_is_refused(tmp_path, kind, key, value):
    if kind:
        save_text_model(tmp_path, kind)
    usual = {"model.id": str(tmp_path) if kind else "resnet18", "model.pretrained": False, "data.path": "."}
    with pytest.raises(InputError, match=f"{key} is for"):
        stages.fingerprint(load_recipe(None, usual | {"target.speedup": 2, key: value}))


def test_a_decoder_that_tags_is_refused_before_its_weights_are_read(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]}')
    with pytest.raises(InputError, match="only encoders"):
        locate_teacher(ModelConfig(id=str(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
def test_the_whole_job_keeps_what_the_teacher_learnt(kind, tmp_path, monkeypatch):
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    save_text_model(tmp_path / "model", kind, initializer_range=0.02)
    data = write_reviews(tmp_path / "a.csv") if kind in CLASSIFIERS else write_prose(tmp_path / "a.txt")
    result = core.compress(
        tmp_path / "model", data, speedup=1.8, precision="fp32", out=tmp_path / "out", settings=TEXT_BRIEF
    )
    report = result.report
    assert report.student.macs < 0.55 * report.teacher.macs
    assert report.workload.sequence_length == LENGTH
    assert (tmp_path / "out" / "tokenizer.json").is_file()
    if kind in CLASSIFIERS:
        assert report.student.accuracy > 0.9
        assert list(report.student.per_class) == list(MOODS)
    else:
        assert report.student.perplexity < 1.2 * report.teacher.perplexity < 5
        assert report.student.prefill_ms == report.student.median_ms
        assert report.student.decode_ms is not None
