"""What a request costs at its usual size, at ten times that, and past the limit."""

import io
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from benchmarks.page import Lines
from benchmarks.whole_runs import new_folder
from slimgate.core.base.process_memory import peak_bytes, release_freed, reset_peak
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import locate_teacher
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.serving.requests import BadRequest
from slimgate.core.tasks.plugin import TeacherOptions

_TITLE = "Large requests"
_WORDS = ["the", "film", "was", "fine"]
_IMAGES, _TAGGER, _ANSWERER = "images", "tagger", "answerer"
# For each model: what is counted, and the usual size, ten times that, and a size past the limit.
_SIZES = {
    _IMAGES: ("thumbnails, for a classifier at 224 px", (120, 1200, 120_000)),
    _TAGGER: ("words, for a tagger", (2000, 20_000, 2_000_000)),
    _ANSWERER: ("words of context, for an answerer", (2000, 20_000, 2_000_000)),
}
_REPEATS = 3


def measure_requests(_data: Path) -> Lines:
    """The models are tiny and random, so that the figures show the work around them."""
    folder = new_folder("requests")
    for model, (unit, sizes) in _SIZES.items():
        _save_bundle(model, folder / model)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measured = [pool.submit(_ask, model, folder / model, size).result() for size in sizes]
        for size, (outcome, seconds, added) in zip(sizes, measured, strict=True):
            line = {"request": f"{size:,} {unit}", "outcome": outcome, "time": f"{1000 * seconds:.1f} ms"}
            yield _TITLE, line | {"memory": f"{added / 1e6:.0f} MB more"}


def _save_bundle(model: str, folder: Path) -> None:
    if model == _IMAGES:
        config = ModelConfig(id="resnet10t", pretrained=False, args={"channels": [8] * 4, "num_classes": 10})
    else:
        config = ModelConfig(id=str(_save_bert(model, folder.with_suffix(".teacher"))))
    source = locate_teacher(config)
    size = 224 if model == _IMAGES else 128
    teacher, _ = source.architecture.plugin().load_teacher(source, TeacherOptions(size=size))
    export_onnx(teacher).save(folder)


def _save_bert(model: str, folder: Path) -> Path:
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(vocabulary), id2label={0: "O", 1: "B-title"}, **sizes)
    kind = transformers.BertForTokenClassification if model == _TAGGER else transformers.BertForQuestionAnswering
    kind(config).save_pretrained(folder)
    return folder


def _request(model: str, size: int) -> dict[str, Any]:
    if model == _IMAGES:
        Image.effect_noise((32, 32), 20).save(file := io.BytesIO(), "JPEG")
        return {"image": [file.getvalue()] * size}
    text = " ".join(_WORDS * (size // len(_WORDS)))
    return {"text": text} if model == _TAGGER else {"question": "the film", "context": text}


def _ask(model: str, folder: Path, size: int) -> tuple[str, float, int]:
    """The outcome, the seconds of the fastest call, and the bytes that the calls add to the process's peak."""
    served, request = open_for_requests(folder), _request(model, size)
    served.predict(_request(model, 4))
    release_freed()
    reset_peak()
    before, seconds, outcome = peak_bytes(), [], "answered"
    for _ in range(_REPEATS):
        start = time.perf_counter()
        try:
            served.predict(request)
        except BadRequest:
            outcome = "refused"
        seconds.append(time.perf_counter() - start)
    return outcome, min(seconds), peak_bytes() - before
