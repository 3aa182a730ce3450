"""Language models that are large, that must load elsewhere, that learn from chats, or that have their own limit."""

import gc
import json
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers

from slimgate import core
from slimgate.core import InputError
from slimgate.core.config.loops import FinetuneConfig, RefitConfig
from slimgate.core.config.options import MaskedConfig
from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.evaluation import Judge
from slimgate.core.models import memory_needs
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision import shipping
from slimgate.core.pruning.refit import refit_layers
from slimgate.core.reports.output import write_output
from slimgate.core.run import stages
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.tuning import Tuning
from tests.core.test_ranks import EXACT, assert_alike, assert_same_curves
from tests.core.test_text_models import TEXT_BRIEF, uneven
from tests.support import load_model, make_data, make_feed, profile_by_macs, replace_stage, same_weights
from tests.tasks import write_jsonl
from tests.texts import DECODERS, LENGTH, WORDS, save_text_model, text_teacher, write_prose

GENERATE = """
import json, sys
import onnxruntime_genai as genai

model = genai.Model(sys.argv[1])
(settings := genai.GeneratorParams(model)).set_search_options(max_length=16, min_length=16)
settings.set_search_options(batch_size=2)
(generator := genai.Generator(model, settings)).append_tokens([[0, 11, 7, 8], [0, 12, 1, 1]])
while not generator.is_done():
    generator.generate_next_token()
print(json.dumps([generator.get_sequence(row)[4:].tolist() for row in (0, 1)]))
"""


@pytest.fixture
def compress(tmp_path, monkeypatch):
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    usual = TEXT_BRIEF | {"model.pretrained": True, "search.steps": 4, "finetune.steps": 4}
    usual = {key: value for key, value in usual.items() if not key.startswith("train_teacher")}

    def run(settings, precision="fp32", **target):
        data, out = write_prose(tmp_path / "a.txt", 200), tmp_path / "out"
        return core.compress(
            tmp_path / "model", data, precision=precision, out=out, settings=usual | settings, **target
        )

    return run


@pytest.fixture
def all_are_large(monkeypatch):
    for module in ("slimgate.core.tasks.text", "slimgate.core.models.memory_needs"):
        monkeypatch.setattr(f"{module}.LARGE", 0)


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_a_large_model_stays_in_bf16_and_computes_in_fp32(kind, all_are_large, tmp_path):
    original = save_text_model(tmp_path / "model", kind, **DECODERS[kind]).bfloat16()
    original.save_pretrained(tmp_path / "model", max_shard_size="30KB")
    (tmp_path / "model/model.safetensors").unlink(missing_ok=True)
    teacher = load_model(tmp_path / "model", [], image_size=LENGTH)[0]
    assert {x.dtype for x in teacher.model.parameters() if x.ndim > 1} == {torch.bfloat16}
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    inputs, before = teacher.example(2), {name: x.clone() for name, x in teacher.model.state_dict().items()}
    torch.testing.assert_close(teacher.model(*inputs), exact(**inputs.tensors).logits, atol=1e-4, rtol=1e-4)

    feed, cut = make_feed(teacher, write_prose(tmp_path / "a.txt")), teacher.pruned(uneven(teacher))
    student = export_onnx(refit_layers(teacher, cut, feed, RefitConfig(samples=32)), Tuning(operators="cached"))
    assert Judge(teacher, feed)(student.model).kl < 0.6 * Judge(teacher, feed)(cut.model).kl
    assert student.model.head.weight.data_ptr() == teacher.model.embedding.weight.data_ptr()
    torch.testing.assert_close(teacher.model.state_dict(), before, atol=0, rtol=0)
    check_parity(student, inputs)
    student.save(tmp_path / "bundle")
    teacher.save(tmp_path / "teacher")
    opened = Bundle.open(tmp_path / "bundle")
    first, second, third = map(Bundle.open_sharing, (tmp_path / "bundle", tmp_path / "bundle", tmp_path / "teacher"))
    assert first.model is second.model is not opened.model and same_weights(third.model, teacher.model)
    assert same_weights(opened.model, student.model)
    assert opened.model.head.weight is opened.model.embedding.weight
    torch.testing.assert_close(opened.model(*inputs), student.model(*inputs))


def test_the_mapped_weights_of_a_model_that_has_gone_are_paged_out(all_are_large, tmp_path, monkeypatch):
    monkeypatch.setattr("slimgate.core.models.bundle.page_out", page_out := Mock())
    text_teacher(tmp_path / "model", "llama").save(tmp_path / "bundle")
    model = Bundle.open(tmp_path / "bundle", mapped=True).model
    head, size = model.head, sum(x.nbytes for x in model.parameters())
    assert not page_out.called
    del model
    gc.collect()
    assert sum(call.args[1] for call in page_out.call_args_list) == size > head.weight.nbytes


def test_a_model_that_needs_no_pruning_is_rounded_once(compress, tmp_path, monkeypatch):
    monkeypatch.setattr("slimgate.core.measure.frontier.LEAST_GAIN", 1e-3)
    monkeypatch.setattr("slimgate.core.precision.selection._surely_reaches", lambda *_: True)
    monkeypatch.setattr(shipping, "round_blockwise", rounding := Mock(wraps=shipping.round_blockwise))
    save_text_model(tmp_path / "model", "llama", **DECODERS["llama"])
    settings = {"workload.phase": "decode", "quantize.samples": 8}
    report = compress(settings, "w4", speedup=1.01).report
    assert (report.precision, rounding.call_count) == ("w4", 1)


@pytest.mark.slow
def test_a_large_model_is_pruned_and_rounded_and_its_memory_is_told(
    all_are_large, compress, tmp_path, monkeypatch, messages
):
    monkeypatch.setattr("slimgate.core.measure.frontier.LEAST_GAIN", 1e-3)
    save_text_model(tmp_path / "model", "qwen3", **DECODERS["qwen3"])
    report = compress({"workload.phase": "decode", "workload.logits": "last"}, "w4", speedup=1.3).report
    assert (report.precision, report.student.macs < 0.8 * report.teacher.macs) == ("w4", True)
    assert report.kl < 0.2
    assert "is held in bf16, which rounds" in messages.text
    assert "This run needs about 2 GB" in messages.text
    monkeypatch.setattr(memory_needs, "TRAINING_BYTES", 1e9)
    with pytest.raises(InputError, match=r"To be pruned or trained, this model needs about \d+ GB"):
        compress({"device": "cpu"}, speedup=1.3)
    assert compress({"device": "cpu"}, max_drop=5).report.student.macs == report.teacher.macs


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gpt2", "qwen2", "gemma3_text", "phi3"))]
)
def test_a_uniform_student_loads_in_stock_transformers(kind, compress, tmp_path):
    save_text_model(tmp_path / "model", kind, **DECODERS.get(kind, {}))
    result = compress({"pruning.uniform": True}, speedup=1.3 if kind in ("gpt2", "phi3") else 2)
    stock, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert sum(x.numel() for x in stock.parameters()) == result.report.student.parameters
    assert result.report.student.macs < 0.8 * result.report.teacher.macs
    ids = torch.tensor([[0, 11, 7, 8, 9]])
    torch.testing.assert_close(stock(ids).logits, result.model(ids), atol=1e-4, rtol=1e-4)


def test_a_users_own_configuration_is_touched_by_no_run(compress, tmp_path):
    teacher = text_teacher(tmp_path / "model", "llama")
    (tmp_path / "out").mkdir()
    (own := tmp_path / "out/config.json").write_text("mine")
    write_output(tmp_path / "out", export_onnx(teacher), None)
    with pytest.raises(InputError, match=r"config\.json is not from slimgate"):
        compress({"pruning.uniform": True}, speedup=2)
    assert own.read_text() == "mine"


@pytest.mark.parametrize("tuning", [{"operators": "cached"}, {"operators": "cached", "last_logits": True}, {}])
def test_onnxruntime_genai_generates_what_pytorch_does_for_prompts_of_two_lengths(tuning, tmp_path):
    teacher = text_teacher(tmp_path / "model", "qwen3", tie_word_embeddings=False, eos_token_id=2)
    export_onnx(teacher, Tuning(**tuning)).save(tmp_path / "out")
    output = subprocess.run([sys.executable, "-c", GENERATE, tmp_path / "out"], capture_output=True, check=True).stdout
    for prompt, generated in zip(([0, 11, 7, 8], [0, 12]), json.loads(output), strict=True):
        expected = teacher.model.generate(torch.tensor([prompt]), max_new_tokens=12, min_new_tokens=12, do_sample=False)
        assert generated == expected[0, len(prompt) :].tolist()
        assert len(expected.unique()) > 3
    export_onnx(teacher.pruned(uneven(teacher))).save(tmp_path / "uneven")
    assert not (tmp_path / "uneven/genai_config.json").exists()


def genai_config(folder, teacher, device="cpu"):
    data = make_data(write_prose(folder / "prose.txt"), task="text-generation")
    shipped, _ = stages.export_onnx(teacher, teacher, data, PrecisionPlan(name="fp32"), QuantizeConfig(), device)
    shipped.save(folder / "out")
    return json.loads((folder / "out/genai_config.json").read_text())["model"]


@pytest.mark.parametrize(("device", "providers"), [("cpu", []), ("cuda", [{"cuda": {}}])])
def test_onnxruntime_genai_is_sent_to_the_device_that_was_timed(device, providers, tmp_path):
    config = genai_config(tmp_path, text_teacher(tmp_path / "model", "llama"), device)
    assert config["decoder"]["session_options"]["provider_options"] == providers


@pytest.mark.parametrize(
    ("special", "template", "padding"), [([0, 1, 2, 3], "", 1), ([2], "", 2), ([0, 1, 2, 3], "<pad>", 3)]
)
def test_onnxruntime_genai_pads_with_no_token_of_a_prompt(special, template, padding, tmp_path):
    """With one special token it is like GPT-2, whose token 0 is an exclamation mark."""
    teacher = text_teacher(tmp_path / "model", "llama", eos_token_id=2)
    tokens = teacher.spec.preprocessing
    tokenizer = json.loads(tokens.files["tokenizer.json"])
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["id"] in special]
    files = tokens.files | {"tokenizer.json": json.dumps(tokenizer), "chat_template.jinja": template}
    tokens = tokens.model_copy(update={"files": files, "pad_id": 1 if 1 in special else 0})
    teacher = replace(teacher, spec=teacher.spec.model_copy(update={"preprocessing": tokens}))
    assert genai_config(tmp_path, teacher)["pad_token_id"] == padding


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "is_missed"), [(0, True), (500, False)])
def test_a_rise_in_perplexity_can_miss_the_target(limit, is_missed, compress, tmp_path):
    save_text_model(tmp_path / "model", "llama", initializer_range=0.02)
    settings = {"train_teacher.enabled": True, "train_teacher.steps": 30, "finetune.steps": 0, "refit.rounds": 0}
    report = compress(settings | {"target.max_perplexity_rise": limit}, speedup=3).report
    rise = 100 * (report.student.perplexity / report.teacher.perplexity - 1)
    assert (f"the perplexity rose by {rise:.2f}%, and the limit was {limit}" in report.missed) == is_missed


def test_chats_are_read_through_the_template(tmp_path):
    def tokens(rows):
        teacher = load_model(tmp_path, [], image_size=LENGTH)[0]
        split = make_data(write_jsonl(tmp_path / "chats.jsonl", rows), task="text-generation").train
        ids = open_reader(split, teacher.spec, torch.device("cpu")).collate([0]).inputs.tensors["input_ids"][0]
        return [WORDS[x] for x in ids]

    save_text_model(tmp_path, "llama")
    turns = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "very witty"}]
    rows = [{"id": n, "messages": [*turns, {"role": "user", "content": "a " * n}]} for n in range(40)]
    with pytest.raises(InputError, match="no chat template"):
        tokens(rows)
    template = (
        "{% for x in messages %}{{ 'this' if x.role == 'user' else 'it' }} {{ x.content }} {{ eos_token }} {% endfor %}"
    )
    (tmp_path / "chat_template.jinja").write_text(template)
    assert " ".join(tokens(rows)).startswith("<s> this the film </s> it very witty </s> this")
    with pytest.raises(InputError, match=r"chats\.jsonl, line 41: messages must be a list"):
        tokens([*rows, {"messages": "hello"}])


@pytest.mark.slow
def test_two_sharded_ranks_learn_what_one_does_and_resume(tmp_path):
    teacher = text_teacher(tmp_path / "model", "qwen3")
    start, data = teacher.pruned(uneven(teacher)), make_data(write_prose(tmp_path / "a.txt"), task="text-generation")

    def finetune(checkpoint=None, **settings):
        config = FinetuneConfig(steps=12, validate_every=6, whiten=False, learning_rate=1e-3, **EXACT | settings)
        return stages.kd_finetune(teacher, start, data, config, MaskedConfig(), checkpoint)

    one, journal = finetune(batch_size=8)
    assert journal.summary["best_step"] == 12
    for _ in ("from the start", "from step 8"):
        two, sharded = finetune(tmp_path / "checkpoint", batch_size=4, gpus=2, shard=True)
        assert_alike(*(x.model.state_dict() for x in (two, one, start)))
        assert_same_curves(sharded, journal)
        assert (tmp_path / "checkpoint").exists()


def test_the_token_that_ends_a_turn_reaches_the_bundle(tmp_path):
    save_text_model(tmp_path, "llama", eos_token_id=2)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 2]}')
    export_onnx(load_model(tmp_path, [])[0]).save(tmp_path / "out")
    assert json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["eos_token_id"] == [2, 3]
