"""OpenAI's route for speech. Whatever `model` a request names, the served one answers."""

import html
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import FormData, UploadFile

from slimgate.core.serving.requests import BadRequest
from slimgate.core.serving.sequences import Transcriber
from slimgate.pipelines.server.deployed import Version

router = APIRouter(prefix="/v1")
_WITH_TIMESTAMPS = ("verbose_json", "srt", "vtt")
_FORMATS = ("json", "text", *_WITH_TIMESTAMPS)
_READ = ("file", "model", "language", "response_format")
# Many clients send these, and they are taken at the values that change nothing.
_NEUTRAL = {
    "temperature": ("0", "0.0"),
    "stream": ("false",),
    "prompt": ("",),
    "timestamp_granularities[]": ("segment",),
}


@router.post("/audio/transcriptions")
async def transcribe(request: Request) -> Response:
    version: Version = request.state.version
    if not isinstance(transcriber := version.served, Transcriber):
        raise BadRequest(f"This model does {version.task}, and takes no speech. Send requests to /invocations.")
    async with request.form(max_files=1) as form:
        _refuse_unsupported(form)
        if not isinstance(file := form.get("file"), UploadFile):
            raise BadRequest("The request must be multipart/form-data, with the recording in the field file.")
        kind = form.get("response_format", "json")
        if kind not in _FORMATS:
            raise BadRequest(f"response_format must be one of {', '.join(_FORMATS)}.")
        asked = {"audio": await file.read(), "language": form.get("language") or None}
    (answer,) = await run_in_threadpool(transcriber.predict, [asked | {"timestamps": kind in _WITH_TIMESTAMPS}])

    if kind == "json":
        return JSONResponse({"text": answer["text"]})
    if kind == "verbose_json":
        segments = [{"id": number, **segment} for number, segment in enumerate(answer["segments"])]
        return JSONResponse(answer | {"segments": segments})
    return PlainTextResponse(answer["text"] + "\n" if kind == "text" else _subtitles(answer["segments"], kind))


def _refuse_unsupported(form: FormData) -> None:
    """A field would otherwise be ignored in silence."""
    for name, value in form.multi_items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:
            raise BadRequest(f"This server takes {name} only as {_NEUTRAL[name][0]!r}.")
        if name not in (*_READ, *_NEUTRAL):
            raise BadRequest(f"This server does not support {name}.")


def _subtitles(segments: list[dict[str, Any]], kind: str) -> str:
    """Writes the segments in SubRip or WebVTT."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        mark = "," if kind == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{mark}{milliseconds % 1000:03}"

    cues = []
    for number, segment in enumerate(segments, start=1):
        # An empty line would end the cue, and WebVTT reads a text as markup.
        text = " ".join(segment["text"].split())
        text = text if kind == "srt" else html.escape(text, quote=False)
        cues.append(f"{number}\n{clock(segment['start'])} --> {clock(segment['end'])}\n{text}\n\n")
    return ("WEBVTT\n\n" if kind == "vtt" else "") + "".join(cues)
