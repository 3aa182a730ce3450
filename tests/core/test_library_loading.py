"""Checkpoints as their own libraries save them, each compared with what that library makes of it."""

import io
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from slimgate.core import InputError
from slimgate.core.config.recipe import Augmentation, DataConfig, ModelConfig
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.images import Preprocessing
from slimgate.core.data.ranked_files import first_table
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries.processors import read_image_processor
from slimgate.core.models.source import locate_teacher
from slimgate.core.run import stages
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.serving import pixels
from slimgate.core.tasks.head_kinds import kind_of_labels
from slimgate.pipelines.cli.main import main
from tests.support import HUGGING_FACE, load_model, write_images
from tests.texts import DECODERS, LENGTH, WORDS, save_embedder, save_text_model, write_table


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("saved_as", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_an_embedder_on_a_decoder_is_no_language_model(saved_as, tmp_path):
    save_embedder(tmp_path, "qwen3", head_dim=16)
    edit_json(tmp_path / "config.json", architectures=[saved_as])
    assert locate_teacher(ModelConfig(id=str(tmp_path))).architecture.task == "text-embedding"


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        (transformers.FineGrainedFP8Config().to_dict(), "fp8"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
    ],
)
def test_a_quantized_checkpoint_is_refused_by_name(settings, method, tmp_path):
    save_text_model(tmp_path, "llama")
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=f"that {method} has quantized"):
        locate_teacher(ModelConfig(id=str(tmp_path)))


def tune(base, **settings):
    """Every tensor that the adapter trains is moved, as training would."""
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, **settings))
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return tuned.eval()


def assert_same_logits_once_stored(folder, expected_model, tmp_path):
    load_model(folder, [], image_size=LENGTH)[0].save(tmp_path / "bundle")
    teacher = Bundle.open(tmp_path / "bundle")
    ids = torch.arange(expected_model.config.vocab_size)[None]
    torch.testing.assert_close(teacher.model(ids), expected_model(input_ids=ids).logits, atol=1e-4, rtol=0)
    return teacher


ADAPTERS = {
    "saves both tables": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "saves the head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "adapts the head": {"target_modules": ["q_proj", "lm_head"]},
    "adapts the embedding": {"target_modules": ["embed_tokens"]},
    "trains single tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, len(WORDS) - 1]},
    "leaves both alone": {"target_modules": ["q_proj"]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("added", [[], ["<call>", "<done>"]])
@pytest.mark.parametrize("habit", ADAPTERS)
def test_an_adapter_on_a_tied_model_gives_pefts_logits(habit, added, tmp_path):
    save_text_model(tmp_path / "base", "llama")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    if added:
        tokenizer.add_tokens(added)
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = tune(base, task_type="CAUSAL_LM", **ADAPTERS[habit])
    tuned.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    teacher = assert_same_logits_once_stored(tmp_path / "adapter", tuned, tmp_path)
    stays_tied = habit in ("trains single tokens", "leaves both alone")
    assert (teacher.model.head.weight is teacher.model.embedding.weight) == stays_tied


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_head_with_weights_of_its_own_is_not_tied_whatever_the_flag_says(kind, tmp_path):
    save_text_model(tmp_path / "model", kind, tie_word_embeddings=False)
    edit_json(tmp_path / "model/config.json", tie_word_embeddings=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same_logits_once_stored(tmp_path / "model", expected, tmp_path)


def task_for(model, data):
    recipe = make_recipe({"model": {"id": str(model)}, "data": {"path": str(data)}, "target": {"speedup": 2}}, {})
    return stages.fingerprint(recipe)[0].architecture.task


@pytest.mark.parametrize(
    ("outputs", "columns", "cells", "task"),
    [
        (3, ["a", "b", "c"], lambda n: [n % 2, n // 2 % 2, n // 4 % 2], "text-multi-label"),
        (3, ["labels"], lambda n: [[0, 1, 2][: n % 4]], "text-multi-label"),
        (3, ["label"], lambda n: [["a", "b", "c", "a;b", "b;c"][n % 5]], "text-multi-label"),
        (3, ["label"], lambda n: [[n / 7, n / 3, 0.5]], "text-regression"),
        (1, ["label"], lambda n: [n % 5], "text-regression"),
        (3, ["label"], lambda n: [["very bad", "bad", "not bad"][n % 3]], "text-classification"),
    ],
)
def test_the_labels_say_what_an_adapters_head_is_for(outputs, columns, cells, task, tmp_path):
    save_text_model(tmp_path / "base", "bert", transformers.AutoModel, id2label=None)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=outputs)
    tune(base, task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    rows = [(f"text {number}", *cells(number)) for number in range(60)]
    assert task_for(tmp_path / "adapter", write_table(tmp_path / "rows.csv", ["text", *columns], rows)) == task


def test_without_labels_an_adapters_head_is_not_guessed(tmp_path):
    save_text_model(tmp_path / "base", "bert", transformers.AutoModel, id2label=None)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    tune(base, task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    texts = write_table(tmp_path / "texts.csv", ["text"], [(f"text {number}",) for number in range(60)])
    with pytest.raises(InputError, match="one of text-classification, text-multi-label, text-regression"):
        task_for(tmp_path / "adapter", texts)


def test_exactly_one_flag_in_each_row_stands_for_classes(tmp_path):
    rows = [("text", *(int(number % 3 == place) for place in range(3))) for number in range(9)]
    path = write_table(tmp_path / "rows.csv", ["text", "a", "b", "c"], rows)
    assert kind_of_labels(first_table(path, DataConfig(path=str(path))), None, 3, None) is None


def test_an_adapter_on_an_image_backbone_is_the_classifier_that_it_was_trained_as(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**HUGGING_FACE["vit"])).save_pretrained(tmp_path / "base")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "base")
    base = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=4)
    tuned = tune(base, target_modules="all-linear", modules_to_save=["classifier"])
    tuned.save_pretrained(tmp_path / "adapter")
    teacher, _ = load_model(tmp_path / "adapter", [])
    (images,) = teacher.example(2)
    torch.testing.assert_close(teacher.model(images), tuned(pixel_values=images).logits, atol=1e-4, rtol=0)

    files = sorted(write_images(tmp_path / "data").rglob("*.png"))
    rows = [(path.relative_to(tmp_path / "data"), [0, 1, 3][: number % 4]) for number, path in enumerate(files)]
    listing = write_table(tmp_path / "data/rows.csv", ["path", "labels"], rows)
    assert task_for(tmp_path / "adapter", listing) == "image-multi-label"


PROCESSORS = [
    *("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "DINOv3ViT", "EfficientNet", "Levit", "MobileNetV1", "MobileNetV2"),
    *("MobileViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"),
]
SETTINGS = [
    ("ConvNext", {"size": {"shortest_edge": 224}}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
    ("MobileViT", {"size": {"shortest_edge": 288}}),
    ("CLIP", {"size": {"shortest_edge": 99}, "crop_size": {"height": 88, "width": 88}, "do_normalize": False}),
    ("ViT", {"do_rescale": False}),
]


@pytest.mark.parametrize(("name", "settings"), [(name, {}) for name in PROCESSORS] + SETTINGS)
def test_training_and_serving_get_the_pixels_of_transformers_processor(name, settings, tmp_path):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    found = read_image_processor(transformers, tmp_path)
    ours = Preprocessing(image_size=found.pop("input_size")[-1], **found)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8))
    for size in [(331, 250), (250, 334), (337, 250)]:
        (photo := noise.resize(size)).save(file := io.BytesIO(), "BMP")
        served = pixels.prepare(file.getvalue(), ours.model_dump())
        expected = processor(photo, return_tensors="np").pixel_values[0]
        assert (255 * np.abs(served - expected) * np.array(ours.std)[:, None, None]).max() < 2.5
        np.testing.assert_allclose(ours.normalise(ours.center_crop(ours.resize(photo))), served, rtol=1e-5, atol=1e-5)


def test_an_image_processor_is_found_inside_a_whole_processors_settings(tmp_path):
    save_text_model(tmp_path / "text", "bert")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "text")
    transformers.CLIPProcessor(processor, tokenizer).save_pretrained(tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    found = read_image_processor(transformers, tmp_path)
    assert (found["input_size"], found["crop_pct"]) == ([3, 32, 32], 0.8)
    assert found["mean"] == pytest.approx(processor.image_mean, abs=1e-5)


def test_phi3_is_served_beyond_its_original_context(tmp_path, monkeypatch):
    monkeypatch.setattr("slimgate.core.serving.generation._TOKENS_AT_ONCE", 5)
    model = save_text_model(tmp_path / "model", "phi3", **DECODERS["phi3"], initializer_range=0.4)
    export_onnx(load_model(tmp_path / "model", [], image_size=LENGTH)[0]).save(tmp_path / "out")
    served, tokenizer = (
        open_for_requests(tmp_path / "out"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    # The original context has 12 tokens. The texts stay inside it, cross it, and start beyond it.
    for length in (2, 8, 11, 12, 30):
        prompt = " ".join(np.random.default_rng(length).choice(WORDS[4:], length))
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        made = model.generate(ids, max_new_tokens=8, do_sample=False, use_cache=False, eos_token_id=2)
        (answer,) = served.predict({"prompt": prompt, "max_new_tokens": 8})
        assert answer["text"].strip() == tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(("truths", "abstains"), [([("a",), ("",)], True), ([(), ()], True), ([("a",), ("a",)], False)])
def test_an_answerer_gives_no_answer_where_it_prefers_none(truths, abstains, tmp_path, capsys):
    model = save_text_model(tmp_path / "model", "distilbert", transformers.AutoModelForQuestionAnswering)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    question, context = "is it fine", "the plot was very dull"
    inputs = tokenizer(question, context, return_tensors="pt")
    with torch.no_grad():  # The head is pointed at the first token, which stands for no answer.
        states = model.distilbert(inputs.input_ids).last_hidden_state[0]
        model.qa_outputs.weight[:] = torch.linalg.pinv(states)[:, 0]
    model.save_pretrained(tmp_path / "model")

    split = Split(root="", samples=[Sample("", None, ("a", "a"), truth=truth) for truth in truths], digest="")
    data = TrainingData(train=split, holdout=split, augment=Augmentation(), seed=0, device="cpu")
    teacher = load_model(tmp_path / "model", [], image_size=LENGTH)[0]
    export_onnx(teacher.spec.task.fitted(teacher, data)).save(tmp_path / "out")
    (answer,) = open_for_requests(tmp_path / "out").predict({"question": question, "context": context})
    assert answer["no_answer_score"] > answer["score"]
    assert (answer["answer"] == "") == abstains
    assert main(["predict", str(tmp_path / "out"), question, "--with", f"context={context}"]) == 0
    assert ("(no answer)" in capsys.readouterr().out) == abstains


def test_an_adapter_is_refused_only_if_its_base_is_stored_quantized(tmp_path):
    base = save_text_model(tmp_path / "base", "llama")
    base.name_or_path = str(tmp_path / "base")
    tune(base, task_type="CAUSAL_LM").save_pretrained(tmp_path / "adapter")
    base.config.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/config.json", quantization_config={"load_in_4bit": True})
    assert "quantization_config" not in locate_teacher(ModelConfig(id=str(tmp_path / "adapter"))).architecture.args
    edit_json(tmp_path / "base/config.json", quantization_config={"load_in_4bit": True})
    with pytest.raises(InputError, match="base is a checkpoint that bitsandbytes has quantized"):
        locate_teacher(ModelConfig(id=str(tmp_path / "adapter")))
