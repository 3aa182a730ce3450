"""The tasks that answer a recording or a text with a text."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from slimgate.core.serving import audio
from slimgate.core.serving.graphs import Graphs
from slimgate.core.serving.requests import BadRequest, Request, file_content, text_of
from slimgate.core.serving.sequence_models import Ctc, SequenceModel, TextToText, Written
from slimgate.core.serving.served import Answer, Served, noting_cut
from slimgate.core.serving.whisper import Whisper

_MODELS: dict[str, type[SequenceModel]] = {"text": TextToText, "whisper": Whisper, "ctc": Ctc}


def open_sequence_model(rules: Mapping[str, Any], files: Mapping[str, str], graphs: Graphs) -> SequenceModel:
    return _MODELS[rules["kind"]](rules, files, graphs)


def _answer_of(written: Written) -> Answer:
    return {"text": written.text, "finish_reason": "stop" if written.has_ended else "length"}


class Writer(Served):
    """Its verdict has timed whole requests, so a server that checks the promise sets a `timer` around each."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._model: Any = open_sequence_model(self.rules, self.files, self.graphs)
        self.timer: Callable[[], AbstractContextManager[Any]] = nullcontext

    def _write(self, source: np.ndarray, **options: Any) -> Written:
        with self.timer():
            return self._model.write(source, **options)


class Rewriter(Writer):
    fields = ("text",)

    def prepare(self, request: Request) -> tuple[np.ndarray, bool]:
        if not (text := text_of(request, "text")).strip():
            raise BadRequest("it has no text")
        return self._model.read(text)

    def answer(self, prepared: list[tuple[np.ndarray, bool]]) -> list[Answer]:
        return [noting_cut(_answer_of(self._write(ids)), is_cut) for ids, is_cut in prepared]


class Transcriber(Writer):
    fields = ("audio", "language", "timestamps")
    prepared_together = 1  # An hour of samples takes 230 MB.

    def prepare(self, request: Request) -> tuple[np.ndarray, dict[str, Any]]:
        options, content = self._options(request), file_content(request, "audio")
        try:
            return audio.decode(content, self.rules["sampling_rate"], self.rules["most_seconds"]), options
        except ValueError as error:
            raise BadRequest(f"audio cannot be read, as {error}") from error

    def _options(self, request: Request) -> dict[str, Any]:
        language, timestamps = request.get("language"), request.get("timestamps", False)
        if not isinstance(timestamps, bool):
            raise BadRequest("timestamps must be true or false")
        if not isinstance(self._model, Whisper):
            if language or timestamps:
                raise BadRequest("this model gives no timestamps, and takes no language")
            return {}
        known = list(self.rules["prompt"]["languages"]) or ["en"]
        if language is not None and language not in known:
            raise BadRequest(f"language is {language!r:.40}, and this model knows {', '.join(known)}")
        return {"language": language, "timestamps": timestamps}

    def answer(self, prepared: list[tuple[np.ndarray, dict[str, Any]]]) -> list[Answer]:
        answers = []
        for samples, options in prepared:
            written = self._write(samples, **options)
            answer = _answer_of(written) | {"duration": round(len(samples) / self.rules["sampling_rate"], 3)}
            if written.language:
                answer["language"] = written.language
            if options.get("timestamps"):
                answer["segments"] = written.segments
            answers.append(answer)
        return answers
