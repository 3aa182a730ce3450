"""Speech recognition and translation: whole runs, and their files beside CTranslate2's int8."""

import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.common import RUNS, WORK
from benchmarks.page import Cells, Lines
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.models.bundle import Stored
from slimgate.core.reports.output import read_report
from slimgate.core.runtimes.onnx_runtime import open_graphs
from slimgate.core.serving import audio, whisper
from slimgate.core.serving.sequences import open_sequence_model

_RUNS, _RIVAL, _LONG = "Speech and text-to-text", "Beside CTranslate2", "Long recordings"
_RECORDINGS, _SENTENCES = 110, 300
_JOINED, _LONG_RECORDINGS = 10, 4


def whole_run(name: str, data: Path) -> Lines:
    run, folder = RUNS[name], new_folder(name)
    _, seconds, peak_bytes, _ = run_slimgate(folder, run.keys(data))
    report = read_report(folder / "out")
    metric, models = "WER" if "WER" in report.student.named_scores else "BLEU", (report.teacher, report.student)
    line = {"run": run.title, "metric": metric, "samples": report.samples}
    line |= {"teacher": f"{models[0].named_scores[metric]:.2f}", "student": f"{models[1].named_scores[metric]:.2f}"}
    line |= {"drop": report.drop_in_words, "endless, teacher and student": ", ".join(str(x.endless) for x in models)}
    line |= {"speed-up": f"{report.speedup:.2f}×", "ms": " and ".join(f"{x.median_ms:.0f}" for x in models)}
    line |= {"file": report.precision_alone, "weights kept": f"{models[1].parameters / models[0].parameters:.0%}"}
    yield _RUNS, line | {"time": f"{seconds / 60:.1f} min", "memory": f"{peak_bytes / 1e9:.1f} GB"}


class _Shipped:
    """The bundle that a row has left, and the reporting split of its data."""

    def __init__(self, name: str, data: Path) -> None:
        self.stored, self.run = Stored.open(WORK / name / "out"), RUNS[name]
        spec, self._folder = self.stored.spec, data / self.run.data
        self.rules = spec.portable_preprocessing()
        self.model: Any = open_sequence_model(self.rules, spec.preprocessing.files, open_graphs(self.stored.onnx, 1))

    def samples(self, count: int | None) -> list[tuple[Any, str]]:
        """Spread over the split, each with its reference. Recordings are decoded."""
        is_text = self.rules["kind"] == "text"
        with (self._folder / ("test.csv" if is_text else "test/metadata.csv")).open(encoding="utf-8") as file:
            _, *rows = csv.reader(file)
        rows = rows[:: len(rows) // count][:count] if count else rows
        if is_text:
            return [(source, reference) for source, reference in rows]
        return [(audio.decode((self._folder / "test" / x).read_bytes(), 16_000, 60), text) for x, text in rows]

    def score(self, texts: list[str], references: list[str]) -> Cells:
        measures = self.stored.spec.task.measure_texts(texts, references)
        return {x.name: f"{x.points():.2f}" for x in measures if x.name != "word accuracy"}


def beside_ctranslate2(name: str, data: Path) -> Lines:
    """Both answer the same samples in turn on one thread, with the same features, beams and detection of language."""
    import ctranslate2  # An extra, which no other row needs.

    shipped, converted = _Shipped(name, data), str(WORK / name / "ctranslate2")
    ctranslate2.converters.TransformersConverter(shipped.run.model).convert(converted, quantization="int8", force=True)
    options = {"compute_type": "int8", "intra_threads": 1}
    if is_text := shipped.rules["kind"] == "text":
        theirs = _translating(ctranslate2.Translator(converted, **options), shipped)
    else:
        theirs = _transcribing(ctranslate2.models.Whisper(converted, **options), ctranslate2.StorageView, shipped)

    def ours(source: Any) -> str:
        return shipped.model.write(shipped.model.read(source)[0] if is_text else source).text

    samples, tools = shipped.samples(_SENTENCES if is_text else _RECORDINGS), {"slimgate": ours, "CTranslate2": theirs}
    texts, seconds = {tool: [] for tool in tools}, {tool: [] for tool in tools}
    for source, _ in samples:
        for tool, write in tools.items():
            start = time.perf_counter()
            texts[tool].append(write(source))
            seconds[tool].append(time.perf_counter() - start)
    references = [reference for _, reference in samples]
    first, second = (shipped.stored.spec.task.measure_texts(texts[tool], references)[0] for tool in tools)
    (low, high), _ = first.gain_over(second)
    leads = {"slimgate": f"{low:+.2f} to {high:+.2f}", "CTranslate2": ""}
    for tool in tools:
        line = {"model": name, "tool": tool, "samples": len(samples), "mean ms": f"{1000 * np.mean(seconds[tool]):.0f}"}
        yield _RIVAL, line | shipped.score(texts[tool], references) | {"lead in quality, 95% interval": leads[tool]}


def _translating(translator: Any, shipped: _Shipped) -> Callable[[str], str]:
    tokenizer, settings = shipped.model.encoder.cut, shipped.rules["generation"]

    def translate(text: str) -> str:
        tokens = tokenizer.encode(shipped.rules["prefix"] + text).tokens
        options = {"beam_size": settings["num_beams"], "max_decoding_length": settings["max_new_tokens"]}
        (result,) = translator.translate_batch([tokens], **options)
        return shipped.model.spell([tokenizer.token_to_id(token) for token in result.hypotheses[0]])

    return translate


def _transcribing(model: Any, storage: Any, shipped: _Shipped) -> Callable[[np.ndarray], str]:
    def transcribe(samples: np.ndarray) -> str:
        features = audio.log_mel(samples, shipped.rules)[: shipped.rules["window_frames"]]
        states = model.encode(storage.from_array(np.ascontiguousarray(features.T[None])))
        language = model.detect_language(states)[0][0][0].strip("<|>")
        opening = whisper.constraints_for(shipped.rules, language, timestamps=False).opening
        return shipped.model.spell(model.generate(states, [opening], beam_size=1)[0].sequences_ids[0])

    return transcribe


def transcribe_long(name: str, data: Path) -> Lines:
    """Clips that follow each other are joined, and the teacher reads them through its own library."""
    shipped = _Shipped(name, data)
    clips = shipped.samples(None)
    groups = [clips[start : start + _JOINED] for start in range(0, len(clips), len(clips) // _LONG_RECORDINGS)]
    recordings = [np.concatenate([samples for samples, _ in group]) for group in groups]
    references = [" ".join(text for _, text in group) for group in groups]

    processor = transformers.AutoProcessor.from_pretrained(shipped.run.model)
    teacher = transformers.WhisperForConditionalGeneration.from_pretrained(shipped.run.model)

    def by_library(samples: np.ndarray) -> str:
        inputs = processor(samples, sampling_rate=16_000, truncation=False, padding="longest", return_tensors="pt")
        return processor.decode(teacher.generate(**inputs, return_timestamps=True)[0], skip_special_tokens=True)

    line = {"model": name, "seconds": ", ".join(f"{len(samples) / 16_000:.0f}" for samples in recordings)}
    for tool, write in {"transformers": by_library, "slimgate": lambda x: shipped.model.write(x).text}.items():
        silence = repr(write(np.zeros(31 * 16_000, np.float32)).strip())
        scores = shipped.score([write(samples) for samples in recordings], references)
        yield _LONG, line | {"tool": tool, **scores, "on 31 s of silence": silence}
