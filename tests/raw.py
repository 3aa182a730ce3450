"""A tiny bundle of each task, with raw requests for it and the rows that scoring gets for the same samples."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from slimgate.core.data.dataset import Sample, Split
from slimgate.core.feeding.feed import open_reader
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.models.bundle import Bundle
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.tuning import Tuning
from tests import sequences
from tests.core import test_answering, test_tagging
from tests.photos import CLASSES, save_transformers, scene
from tests.support import load_model, make_teacher
from tests.texts import LENGTH, save_embedder, save_reranker, save_text_model, text_teacher

IMAGE_TASKS = ["image-classification", "image-multi-label", "image-regression", "image-embedding"]
TEXT_TASKS = ["text-classification", "text-multi-label", "text-regression", "text-embedding", "reranking"]
TASKS = [*IMAGE_TASKS, *TEXT_TASKS, "token-classification", "question-answering", "text-generation"]
TASKS += ["speech-recognition", "text-to-text", "object-detection", "semantic-segmentation"]
_ON_PHOTOS = {"object-detection": "detr", "semantic-segmentation": "segformer"}
TEXTS = ["a witty film", "the plot was very dull and it is weak " * 4, "fine"]
TEMPLATE = (
    "{{ bos_token }}{% for x in messages %} {{ x.content }}{% endfor %}{% if add_generation_prompt %} it{% endif %}"
)


def photos():
    """One is turned by its EXIF data, one is transparent, and one is a strip."""
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 14, 4), dtype=np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    kinds = [("RGB", (91, 53), "JPEG", {"exif": exif}), ("RGBA", (40, 77), "PNG", {}), ("L", (900, 7), "PNG", {})]
    for mode, size, form, options in kinds:
        noise.resize(size).convert(mode).save(file := io.BytesIO(), form, **options)
        yield file.getvalue()


def mask_in(answer):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["mask"]))))


def shipped_for(task, folder):
    if task in _ON_PHOTOS:
        save_transformers(folder, _ON_PHOTOS[task])
        return export_onnx(load_model(folder, [])[0])
    if task in IMAGE_TASKS:
        spec = (teacher := make_teacher()).spec
        preprocessing = spec.preprocessing.model_copy(update={"crop_pct": 0.875, "interpolation": "bicubic"})
        architecture = spec.architecture.model_copy(update={"task": task})
        changes = {"architecture": architecture, "preprocessing": preprocessing}
        return export_onnx(
            Bundle(teacher.model, spec.model_copy(update=changes | {"labels": []} if "embed" in task else changes))
        )
    if task in ("speech-recognition", "text-to-text"):
        sequences.save_model(folder, "whisper" if task == "speech-recognition" else "t5")
        return export_onnx(sequences.load_teacher(folder))
    if task == "text-generation":
        text_teacher(folder, "llama", tie_word_embeddings=False, eos_token_id=2)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    elif task == "text-embedding":
        save_embedder(folder, general={"prompts": {"query": "this is ", "document": "a "}})
    elif task == "reranking":
        save_reranker(folder)
    elif task == "token-classification":
        test_tagging.save_tagger(folder)
    else:
        save_text_model(folder, "bert", transformers.AutoModelForQuestionAnswering if "answer" in task else None)
    teacher = load_model(folder, [], image_size=LENGTH, task=task)[0]
    return export_onnx(teacher, Tuning(operators="cached" if task == "text-generation" else "usual"))


def case_for(shipped, folder):
    """Requests that JSON can hold, and a check of their answers against what is scored."""
    task, labels = shipped.spec.architecture.task, shipped.spec.labels
    if task == "text-generation":
        return _generation_case(shipped)
    if task in ("speech-recognition", "text-to-text"):
        return _writing_case(task, folder / "library")
    if task in _ON_PHOTOS:
        return _photo_case(task, folder / "library")
    if task in IMAGE_TASKS:
        requests = [{"image": base64.b64encode(content).decode()} for content in photos()]
        samples = [Sample(f"{number}.image", None) for number in range(3)]
        for sample, content in zip(samples, photos(), strict=True):
            (folder / sample.name).write_bytes(content)
    elif task == "token-classification":
        requests = [{"words": words} for words, _ in test_tagging.sentences(6)]
        samples = [Sample("", None, tuple(x["words"])) for x in requests]
    elif task == "question-answering":
        requests = [{key: x[key] for key in ("question", "context")} for x in test_answering.questions(6)]
        samples = [Sample("", None, tuple(x.values())) for x in requests]
    elif task == "text-embedding":
        requests = [{"text": text, "role": role} for text, role in zip(TEXTS, ("query", "document", ""), strict=True)]
        samples = [Sample("", None, (x["text"],), role=x["role"]) for x in requests]
    else:
        fields = ("query", "passage") if task == "reranking" else ("text", "text_pair")
        requests = [dict(zip(fields, pair, strict=True)) for pair in zip(TEXTS, reversed(TEXTS), strict=True)]
        samples = [Sample("", None, tuple(x.values())) for x in requests]
    reader = open_reader(Split(root=str(folder), samples=samples, digest=""), shipped.spec, torch.device("cpu"))
    batch = reader.collate(range(len(reader)))
    rows, scoring = open_predictor(shipped, "onnxruntime", "cpu")(batch.inputs), shipped.spec.task

    def check(answers):
        if task == "token-classification":
            assert [x["tags"] for x in answers] == scoring._tags(scoring.keep(rows, rows, batch.truth), batch.truth)
        elif task == "question-answering":
            spans = scoring.keep(rows, rows, batch.truth)
            assert [x["answer"] for x in answers] == scoring._answers(spans, batch.truth)
        else:
            found = [
                x.get("embedding") or [x.get("probabilities", x.get("values", x))[y] for y in labels or ["score"]]
                for x in answers
            ]
            expected = rows.softmax(1) if "class" in task else rows.sigmoid() if "label" in task else rows
            np.testing.assert_allclose(found, expected[:, -len(found[0]) :], atol=1e-4)

    return requests, check


def _writing_case(task, folder):
    """The library's model is made again, with the same seed."""
    library = sequences.save_model(folder, "whisper" if task == "speech-recognition" else "t5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if task == "speech-recognition":
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        sounds = [sequences.chirps(1.1), sequences.chirps(2, seed=1)]
        requests = [{"audio": base64.b64encode(sequences.encoded(sound, "flac")).decode()} for sound in sounds]
        features = extractor(sounds, sampling_rate=sequences.RATE, return_tensors="pt").input_features
        made = [library.generate(one[None])[0] for one in features]
        made = [tokens[tokens < tokenizer.eos_token_id] for tokens in made]
    else:
        requests = [{"text": text} for text in sequences.sentences(3)]
        made = [library.generate(**tokenizer(x["text"], return_tensors="pt"))[0] for x in requests]
    expected = [tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in made]

    def check(answers):
        assert [x["text"] for x in answers] == expected
        assert any(expected)

    return requests, check


def _photo_case(task, folder):
    """The library's model is made again, with the same seed. Its processor rounds the pixels a little otherwise."""
    library, given = save_transformers(folder, _ON_PHOTOS[task]), [scene(number)[0] for number in range(2)]
    processor, requests = transformers.AutoImageProcessor.from_pretrained(folder), []
    for photo in given:
        photo.save(file := io.BytesIO(), "PNG")
        requests.append({"image": base64.b64encode(file.getvalue()).decode()})

    @torch.no_grad()
    def check(answers):
        for photo, answer in zip(given, answers, strict=True):
            outputs, sizes = library(**processor(photo, return_tensors="pt")), [photo.size[::-1]]
            if task == "semantic-segmentation":
                (mask,) = processor.post_process_semantic_segmentation(outputs, sizes)
                assert (mask_in(answer) == mask.numpy()).mean() > 0.99
                continue
            (found,) = processor.post_process_object_detection(outputs, 0.1, sizes)
            order = found["scores"].argsort(descending=True)
            assert [x["label"] for x in answer["objects"]] == [CLASSES[x] for x in found["labels"][order]] != []
            np.testing.assert_allclose([x["box"] for x in answer["objects"]], found["boxes"][order], atol=0.5)

    return [x | ({"threshold": 0.1} if task == "object-detection" else {}) for x in requests], check


def _generation_case(shipped):
    tokenizer, expected = shipped.spec.preprocessing.open_tokenizer(False), []
    for ids in (tokenizer.encode(text).ids for text in ("the film was", "the film it")):
        made = shipped.model.generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False)[0, len(ids) :].tolist()
        expected.append((tokenizer.decode(made), "stop" if made[-1] == 2 else "length"))
    requests = [{"prompt": "the film was"}, {"messages": [{"role": "user", "content": "the film"}]}]

    def check(answers):
        assert [(x["text"].strip(), x["finish_reason"]) for x in answers] == expected
        assert all(text for text, _ in expected)

    return [x | {"max_new_tokens": 9} for x in requests], check
