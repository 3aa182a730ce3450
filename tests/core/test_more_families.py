"""Families of transformers on small random configurations: described, or found from their graph."""

import numpy as np
import pytest
import torch
import transformers

from slimgate.core import InputError, compress
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.checks import check_supported, surgery_error
from slimgate.core.runtimes.export import check_parity, export_onnx
from tests import texts
from tests.support import BRIEF, load_model, make_limits, profile_by_macs, replace_stage
from tests.texts import LENGTH, MOODS, WORDS, save_text_model, write_reviews

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
DECODER = LAYERS | {"num_key_value_heads": 2}
DESCRIBED = {
    "camembert": LAYERS | {"type_vocab_size": 1},
    "electra": LAYERS | {"embedding_size": 16},
    "mpnet": LAYERS,
    "modernbert": LAYERS
    | {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "deberta-v2": LAYERS | RELATIVE | {"conv_kernel_size": 3, "pooler_hidden_size": 32},
    "deberta-v2 as v3": LAYERS | RELATIVE | {"share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": DECODER,
}
TRACED = {"qwen2": DECODER, "mistral": DECODER | {"sliding_window": 5}, "ernie": LAYERS}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
TEXT = LAYERS | {"vocab_size": len(WORDS), "max_position_embeddings": LENGTH, "eos_token_id": 2, "bos_token_id": 0}


def save_classifier(folder, name, monkeypatch):
    kind = name.split()[0]
    monkeypatch.setitem(texts.CLASSIFIERS, kind, {})
    monkeypatch.setitem(texts.FAMILIES, kind, (DESCRIBED | TRACED)[name])
    return save_text_model(folder, kind)


def assert_is_cut_and_shipped(teacher, kinds, folder):
    teacher = check_supported(teacher)
    assert {site.kind for site in teacher.structure.sites} >= kinds
    assert not teacher.spec.whole
    limits = make_limits(teacher)
    plan = limits.random_plan(np.random.default_rng(1), 0.5) | {name: [] for name in limits.blocks[-2:-1]}
    assert surgery_error(teacher, plan) < 1e-4
    exported = export_onnx(teacher.pruned(plan))
    for inputs in (teacher.example(1), teacher.example(4, ragged=True)):
        check_parity(exported, inputs)
    exported.save(folder / "bundle")
    torch.testing.assert_close(Bundle.open(folder / "bundle").model(*inputs), exported.model(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", DESCRIBED | TRACED)
def test_a_classifier_keeps_its_logits_and_loses_heads(name, tmp_path, monkeypatch):
    original = save_classifier(tmp_path, name, monkeypatch)
    teacher, _ = load_model(tmp_path, list(MOODS), image_size=LENGTH)
    inputs = teacher.example(3, ragged=True)
    alone = torch.cat([original(**x.tensors).logits for x in inputs.each()])
    torch.testing.assert_close(teacher.model(*inputs), alone, atol=1e-4, rtol=1e-4)
    assert_is_cut_and_shipped(
        teacher, {"heads", "mlp", "block"} if name in DESCRIBED else {"heads", "channels"}, tmp_path
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deberta-v2", "deberta-v2 as v3", "modernbert", "mpnet", "mistral"])
def test_a_whole_run_in_int8(name, tmp_path, monkeypatch):
    save_classifier(tmp_path / "model", name, monkeypatch)
    monkeypatch.setattr("slimgate.core.measure.frontier.LEAST_GAIN", 0)
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    settings = {key: value for key, value in BRIEF.items() if key not in ("model.pretrained", "workload.image_size")}
    settings |= {"train_teacher.enabled": True, "train_teacher.steps": 200, "train_teacher.learning_rate": 3e-3}
    settings |= {"workload.sequence_length": LENGTH, "workload.batch_size": 4, "probes.enabled": False}
    data = write_reviews(tmp_path / "reviews.csv", 600)
    report = compress(str(tmp_path / "model"), data, speedup=1.4, precision="int8", settings=settings).report
    assert report.student.macs < 0.8 * report.teacher.macs
    assert report.student.accuracy > 0.8
    assert "batches of 4" in report.batch_warning


@pytest.fixture(params=["clip", "siglip"])
def towers(request, tmp_path):
    torch.manual_seed(0)
    more = {"projection_dim": 24} if request.param == "clip" else {}
    config = transformers.AutoConfig.for_model(request.param, text_config=TEXT, vision_config=VISION, **more)
    (model := transformers.AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    texts._tokenizer(classifies=True).save_pretrained(tmp_path)
    return model


def test_each_tower_gives_the_models_own_features(towers, tmp_path):
    with pytest.raises(InputError, match="two towers"):
        load_model(tmp_path, [])
    teacher, _ = load_model(tmp_path, [], task="image-embedding")
    (images,) = teacher.example(2)
    torch.testing.assert_close(teacher.model(images), towers.get_image_features(images).pooler_output)
    assert_is_cut_and_shipped(teacher, {"heads", "mlp", "block"}, tmp_path)

    teacher, _ = load_model(tmp_path, [], task="text-embedding")
    tokenization = teacher.spec.preprocessing
    inputs = tokenization.pad([tokenization.open_tokenizer(truncate=True).encode("a fine film").ids])
    padding = "max_length" if towers.config.model_type == "siglip" else False
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)(
        "a fine film", padding=padding, max_length=LENGTH
    )
    expected = towers.get_text_features(torch.tensor([ids.input_ids])).pooler_output
    torch.testing.assert_close(teacher.model(*inputs), expected)
    assert_is_cut_and_shipped(teacher, {"heads", "mlp", "block"}, tmp_path)


def test_dinov2_with_a_classifier(tmp_path):
    config = transformers.Dinov2Config(**VISION, id2label=dict(enumerate("abc")), initializer_range=0.1)
    (original := transformers.Dinov2ForImageClassification(config).eval()).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    teacher, _ = load_model(tmp_path, list("abc"))
    (images,) = teacher.example(2)
    torch.testing.assert_close(teacher.model(images), original(images).logits)
    assert_is_cut_and_shipped(teacher, {"heads", "channels"}, tmp_path)
