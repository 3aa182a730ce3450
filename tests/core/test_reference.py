"""The comparison of a rebuilt teacher with its own library: what it stops, and what it must let pass."""

import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

from slimgate.core import InputError
from slimgate.core.base.imports import lend
from slimgate.core.config.recipe import Augmentation, ModelConfig
from slimgate.core.data.chats import CHAT
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.source import locate_teacher
from slimgate.core.reference.check import compare_with_library
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.serving import generation, tasks, whole_samples, within_texts
from slimgate.core.structure.compact import widened_copy
from slimgate.core.tasks.plugin import TeacherOptions
from tests import nets
from tests.core.test_library_loading import ADAPTERS, edit_json, tune
from tests.core.test_more_families import towers  # noqa: F401  It is a fixture.
from tests.raw import TEMPLATE, photos
from tests.support import ARCHITECTURES, HUGGING_FACE
from tests.tasks import open_run
from tests.texts import save_embedder, save_reranker, save_text_model, write_reviews

TEXTS = ["a witty film", "the plot was very dull and it is weak " * 9, "this film is fine but the plot was poor"]
PROBLEMS = {"multi-label": "multi_label_classification", "regression": "regression", "classification": None}
OTHER_TAG = {"O": "B-MOOD", "B-MOOD": "I-MOOD", "I-MOOD": "O"}
IMAGE_TASKS = ["image-classification", "image-multi-label", "image-regression", "image-embedding"]
TEXT_TASKS = [
    *("text-classification", "text-multi-label", "text-regression", "text-embedding", "reranking"),
    *("token-classification", "question-answering", "text-generation"),
]


def split_of(samples, root=""):
    return Split(root=str(root), samples=samples, digest="")


def write_photos(folder):
    """One is turned by its EXIF data, one is transparent, one is a strip, and one has 16 bits."""
    folder.mkdir()
    for number, content in enumerate(photos()):
        (folder / f"{number}.image").write_bytes(content)
    Image.fromarray(np.random.default_rng(0).integers(2**16, size=(45, 50), dtype=np.uint16)).save(folder / "3.png")
    return split_of([Sample(path.name, None) for path in sorted(folder.iterdir())], folder)


def save_image_model(folder, task="image-classification"):
    config = transformers.ResNetConfig(
        **HUGGING_FACE["resnet"] | {"depths": [1, 1]},
        id2label=dict(enumerate(["moth", "ant", "bee"])),
        problem_type=PROBLEMS.get(task.removeprefix("image-")),
    )
    kind = transformers.ResNetModel if task == "image-embedding" else transformers.ResNetForImageClassification
    kind(config).save_pretrained(folder)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.9).save_pretrained(folder)


def save_text_subject(task, folder):
    """Gives the texts of its samples."""
    if task == "text-generation":
        save_text_model(folder, "llama", tie_word_embeddings=False)
    elif task == "text-embedding":
        save_embedder(folder, general={"prompts": {"query": "this is ", "document": "a "}})
    elif task == "reranking":
        save_reranker(folder)
    elif task == "token-classification":
        tags = dict(enumerate(["O", "B-MOOD", "I-MOOD"]))
        save_text_model(folder, "bert", transformers.AutoModelForTokenClassification, id2label=tags)
        return [tuple(text.split()) for text in TEXTS]
    elif task == "question-answering":
        save_text_model(folder, "distilbert", transformers.AutoModelForQuestionAnswering)
    else:
        save_text_model(folder, "bert", problem_type=PROBLEMS[task.removeprefix("text-")])
    is_paired = task in ("reranking", "question-answering", "text-regression")
    return [("is it great", text) if is_paired else (text,) for text in TEXTS]


class Case:
    """A teacher as a run loads it, with samples to compare it on."""

    def __init__(self, model_id, split, classes=(), size=None, **config):
        self.source, self.split = locate_teacher(ModelConfig(id=str(model_id), **config)), split
        task = self.source.architecture.plugin()
        teacher, untaught = task.load_teacher(self.source, TeacherOptions(list(classes), size, False, "auto"))
        data = TrainingData(train=split, holdout=split, augment=Augmentation(), seed=0, device="cpu")
        self.teacher = teacher.spec.task.fitted(teacher, data)
        self.options = {"untaught": untaught, "resized": size is not None}

    def compare(self, teacher=None):
        return compare_with_library(self.source, teacher or self.teacher, self.split, **self.options)

    def with_preprocessing(self, **changes):
        preprocessing = self.teacher.spec.preprocessing.model_copy(update=changes)
        return replace(self.teacher, spec=self.teacher.spec.model_copy(update={"preprocessing": preprocessing}))


@pytest.fixture(scope="module", params=IMAGE_TASKS + TEXT_TASKS)
def case(request, tmp_path_factory):
    task, folder = request.param, tmp_path_factory.mktemp(request.param)
    if task in IMAGE_TASKS:
        save_image_model(folder / "model", task)
        split = write_photos(folder / "data")
    else:
        rows = save_text_subject(task, folder / "model")
        split = split_of([Sample(f"row {number}", None, texts) for number, texts in enumerate(rows)])
    named = task if task in ("reranking", "text-embedding") else None
    found = Case(folder / "model", split, task=named)
    assert found.source.architecture.task == task
    return found


def with_a_wrong_layer(teacher):
    model = widened_copy(teacher.model)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    with torch.no_grad():
        matrices[-2] *= 1.2
    return Bundle(model, teacher.spec)


def test_a_right_rebuild_passes(case):
    assert case.compare() >= 2


def test_a_wrong_answer_is_stopped(case, monkeypatch):
    task = case.source.architecture.task
    if task == "token-classification":
        served, spoil = within_texts.Tagger, lambda answer: {"tags": [OTHER_TAG[tag] for tag in answer["tags"]]}
    elif task == "question-answering":
        served, spoil = within_texts.Answerer, lambda answer: {"answer": answer["answer"] + " film"}
    elif task == "text-generation":
        served, spoil = generation.Generator, lambda answer: {"text": answer["text"][:-1]}
    else:
        name = tasks.BUILT_IN[task].served.removeprefix("whole_samples:")
        kind, (reading,) = getattr(whole_samples, name).func, getattr(whole_samples, name).args
        monkeypatch.setattr(whole_samples, name, lambda *args: kind(lambda x, labels: reading(-x, labels), *args))
        served, spoil = whole_samples.OneOutput, lambda answer: {}
    right = served.answer
    monkeypatch.setattr(served, "answer", lambda *args: [answer | spoil(answer) for answer in right(*args)])
    with pytest.raises(InputError, match="in its answers"):
        case.compare()


def test_a_wrong_input_is_stopped(case, monkeypatch):
    # Preprocessing is no part of the file, so this needs no export of its own.
    baseline = export_baseline(case.teacher)
    monkeypatch.setattr("slimgate.core.reference.served_path.export_baseline", lambda *_: baseline)
    if case.source.architecture.task in IMAGE_TASKS:
        wrong, place = case.with_preprocessing(crop_rounding="nearest"), "pixels"
    else:
        files = case.teacher.spec.preprocessing.files
        tokenizer = json.loads(files["tokenizer.json"])
        tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": "plot"}, "content": "film"}
        wrong, place = case.with_preprocessing(files=files | {"tokenizer.json": json.dumps(tokenizer)}), "tokens"
    with pytest.raises(InputError, match=f"in its {place}"):
        case.compare(wrong)


def test_a_wrong_layer_is_stopped(case):
    with pytest.raises(InputError, match="in its outputs"):
        case.compare(with_a_wrong_layer(case.teacher))


def test_a_module_is_compared_with_its_own_code():
    model, data = "tests.own_modules:table", "tests.own_modules:rows"
    teacher, _, training, _ = open_run(model, data)
    source = locate_teacher(ModelConfig(id=model, task="module"))
    assert compare_with_library(source, teacher, training.train) == 3
    with pytest.raises(InputError, match="differs from the module itself in its outputs"):
        compare_with_library(source, with_a_wrong_layer(teacher), training.train)


def test_a_run_stops_before_its_work(tmp_path, monkeypatch):
    save_text_model(tmp_path / "model", "bert")
    monkeypatch.setattr("slimgate.core.tasks.text.Encoder.finish", lambda self, output, mask: 2 * output.logits)
    with pytest.raises(InputError, match=r"differs from transformers' pipeline in its outputs\. For reviews\.csv"):
        open_run(tmp_path / "model", write_reviews(tmp_path / "reviews.csv", 60))


def test_a_narrowed_head_passes_and_one_whose_labels_are_swapped_is_stopped(tmp_path):
    save_image_model(tmp_path / "model")
    case = Case(tmp_path / "model", write_photos(tmp_path / "data"), ["Bee", "moth"])
    assert case.compare() == 3
    swapped = replace(case.teacher, spec=case.teacher.spec.model_copy(update={"labels": ["Bee", "moth"]}))
    with pytest.raises(InputError, match="in its outputs"):
        case.compare(swapped)


def test_a_new_head_and_the_recipes_own_pixels_pass(tmp_path):
    save_image_model(tmp_path / "model")
    own = {"mean": [0.2] * 3, "std": [0.7] * 3, "crop_pct": 0.7, "size": 40}
    assert Case(tmp_path / "model", write_photos(tmp_path / "data"), list("wxyz"), **own).compare() == 3


@pytest.mark.parametrize(("kind", "settings"), [("basic", {}), ("vit", {"size": 48, "crop_pct": 0.8})])
def test_a_folder_of_timm_passes_and_a_wrong_interpolation_is_stopped(kind, settings, tmp_path):
    name, args = ARCHITECTURES[kind]
    model = timm.create_model(name, num_classes=3, pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **args)
    timm.models._hub.save_for_hf(model, tmp_path / "model", model_args=args, safe_serialization=True)
    case = Case(tmp_path / "model", write_photos(tmp_path / "data"), **settings)
    assert case.compare() == 3
    with pytest.raises(InputError, match="timm's transform and model in its pixels"):
        case.compare(case.with_preprocessing(interpolation="nearest"))


def test_checkpoints_of_torchvision_and_of_an_own_module_pass(tmp_path):
    split = write_photos(tmp_path / "data")
    save_file(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), path := tmp_path / "squeeze.safetensors")
    assert Case(path, split, ["c", "a"], architecture="torchvision:squeezenet1_1", labels=list("abc")).compare() == 3
    save_file(nets.Net().state_dict(), path := tmp_path / "net.safetensors")
    assert Case(path, split, size=32, architecture="tests.nets:Net", mean=[0.5] * 3, std=[0.3] * 3).compare() == 3


def reviews():
    return split_of([Sample(f"row {number}", None, (text,)) for number, text in enumerate(TEXTS)])


def test_a_backbone_passes_with_its_new_head(tmp_path):
    save_text_model(tmp_path, "distilbert", transformers.AutoModelForMaskedLM)
    assert Case(tmp_path, reviews(), list("xyz")).compare() == 3


@pytest.mark.parametrize(("task", "outputs"), [("text-multi-label", 3), ("reranking", 1)])
def test_an_adapter_is_compared_unmerged(task, outputs, tmp_path, monkeypatch):
    save_text_model(tmp_path / "base", "bert", transformers.AutoModel)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=outputs)
    tune(base, task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    split = split_of([sample._replace(texts=("a film", *sample.texts)) for sample in reviews().samples])
    assert Case(tmp_path / "adapter", split, task=task).compare() == 3
    monkeypatch.setattr(peft.tuners.lora.layer.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(InputError, match="in its outputs"):
        Case(tmp_path / "adapter", split, task=task).compare()


def test_a_chat_model_that_is_held_in_bf16_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("slimgate.core.tasks.text.LARGE", 0)
    save_text_model(tmp_path, "gemma3_text", head_dim=16)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=3.0, repetition_penalty=1.5)
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "fine"}] for text in TEXTS]
    case = Case(tmp_path, split_of([Sample("chat", None, (json.dumps(chat),), role=CHAT) for chat in chats]))
    assert case.source.architecture.compact
    assert case.compare() == 2


def test_outputs_that_tie_pass(tmp_path):
    model = save_text_model(tmp_path, "llama", tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[:] = model.lm_head.weight[0] * (1 + 1e-7 * torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    assert Case(tmp_path, reviews()).compare() == 2


def test_a_live_classifier_passes(tmp_path):
    with lend(nets.Net()) as name:
        case = Case(name, write_photos(tmp_path / "data"), size=32, mean=[0.5] * 3, std=[0.3] * 3)
        assert case.compare() == 3


@pytest.mark.slow
def test_each_tower_passes(towers, tmp_path):  # noqa: F811
    assert Case(tmp_path, write_photos(tmp_path / "data"), task="image-embedding").compare() == 3
    assert Case(tmp_path, reviews(), task="text-embedding").compare() == 5


@pytest.mark.slow
def test_a_tuned_embedder_on_a_decoder_passes_with_each_prompt(tmp_path):
    save_text_model(tmp_path / "base", "qwen3", transformers.AutoModel, head_dim=16)
    modules = [Transformer(str(tmp_path / "base")), Pooling(48, "lasttoken"), Dense(48, 20)]
    prompts = {"query": "this is ", "passage": "a film", "likeness": "it was "}
    model = SentenceTransformer(modules=modules, device="cpu", prompts=prompts)
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, task_type="FEATURE_EXTRACTION"))
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert Case(tmp_path / "model", reviews()).compare() == 7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("habit", ["saves both tables", "trains single tokens"])
def test_an_adapter_with_an_added_token_passes_on_a_model_in_bf16(habit, tmp_path, monkeypatch):
    monkeypatch.setattr("slimgate.core.tasks.text.LARGE", 0)
    save_text_model(tmp_path / "base", "llama")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<call>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tune(base, task_type="CAUSAL_LM", **ADAPTERS[habit]).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert Case(tmp_path / "adapter", reviews()).compare() == 2
