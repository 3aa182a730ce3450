"""OpenAI's routes for embedders and language models. Whatever `model` a request names, the served one answers."""

import base64
import json
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, model_validator

from slimgate.core.serving.generation import MOST_TOKENS, Generator, Piece, Prompt
from slimgate.core.serving.requests import BadRequest
from slimgate.core.serving.sampling import Sampling
from slimgate.core.serving.whole_samples import EmbeddedTexts
from slimgate.pipelines.server.deployed import Version

router = APIRouter(prefix="/v1")
TokenCount = Annotated[int, Field(ge=1, le=MOST_TOKENS)]
Stop = Annotated[str, Field(min_length=1)]


class _Body(BaseModel):
    """A field that is not listed is refused, as it would otherwise be ignored in silence."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    model: str = ""
    user: str = ""

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return {key: x for key, x in values.items() if x is not None} if isinstance(values, dict) else values


class EmbeddingRequest(_Body):
    input: str | list[str]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    role: str = ""  # slimgate's own: query, document or the name of a prompt.


class _StreamOptions(_Body):
    include_usage: bool = False


class _GenerationRequest(_Body):
    max_tokens: TokenCount = MOST_TOKENS
    temperature: float = Field(default=0.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = None
    stop: Stop | list[Stop] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # Many clients send these, and they are taken at the values that change nothing.
    n: Literal[1] = 1
    frequency_penalty: float = Field(default=0.0, ge=0, le=0)
    presence_penalty: float = Field(default=0.0, ge=0, le=0)
    logprobs: Literal[False] = False

    @property
    def sampling(self) -> Sampling:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return Sampling(self.temperature, self.top_p, None if self.seed is None else self.seed % 2**64, stop)


class CompletionRequest(_GenerationRequest):
    prompt: str
    max_tokens: TokenCount = 16


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: str
    content: str | list[_TextPart]

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        # Chat templates know OpenAI's `developer` by its older name.
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatRequest(_GenerationRequest):
    messages: list[_Message]
    max_completion_tokens: TokenCount | None = None


def explain(error: RequestValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) == 1:
        return "The request must be a JSON object, with the Content-Type application/json."
    field = first["loc"][1]
    if first["type"] == "extra_forbidden":
        return f"This server does not support {first['loc'][-1]}."
    if field == "input" and first["type"] != "missing":
        return "input must be a text or a list of texts. Tokens are not taken, as this model has its own tokenizer."
    return f"{field}: {first['msg']}."


@router.get("/models")
async def list_models(request: Request) -> dict[str, Any]:
    version: Version = request.state.version
    model = {"id": version.name, "object": "model", "created": version.loaded_at, "owned_by": "slimgate"}
    return {"object": "list", "data": [model]}


@router.post("/embeddings")
def embed(body: EmbeddingRequest, request: Request) -> Response:
    version: Version = request.state.version
    if not isinstance(embedder := version.served, EmbeddedTexts):
        raise BadRequest(f"This model does {version.task}, and embeds no texts. Send requests to /invocations.")
    texts = [body.input] if isinstance(body.input, str) else body.input
    data = []
    for index, answer in enumerate(embedder.predict({"text": texts, "role": body.role})):
        vector = answer["embedding"]
        if body.dimensions not in (None, len(vector)):
            raise BadRequest(f"This model's vectors have {len(vector)} dimensions, and were scored only with all.")
        if body.encoding_format == "base64":
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        data.append(answer | {"object": "embedding", "index": index, "embedding": vector})
    tokens = sum(len(embedder.encoder.encode([text])) for text in texts)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse({"object": "list", "model": version.name, "data": data, "usage": usage})


@router.post("/completions")
def complete(body: CompletionRequest, request: Request) -> Response:
    asked = {"prompt": body.prompt, "max_new_tokens": body.max_tokens}
    return _Completion(request.state.version, body, asked).respond()


@router.post("/chat/completions")
def chat(body: ChatRequest, request: Request) -> Response:
    messages = [message.for_template() for message in body.messages]
    asked = {"messages": messages, "max_new_tokens": body.max_completion_tokens or body.max_tokens}
    return _Completion(request.state.version, body, asked).respond()


class _Completion:
    """The prompt is prepared at once, so that a bad one gets its 400 before a stream begins."""

    def __init__(self, version: Version, body: _GenerationRequest, asked: dict[str, Any]) -> None:
        if not isinstance(generator := version.served, Generator):
            raise BadRequest(f"This model does {version.task}, and writes no text. Send requests to /invocations.")
        self._body, self._is_chat = body, isinstance(body, ChatRequest)
        self._prompt: Prompt = generator.prepare(asked)
        self._pieces = generator.stream(self._prompt, body.sampling)
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": version.name}

    def respond(self) -> Response:
        if self._body.stream:
            return StreamingResponse(self._events(), media_type="text/event-stream")
        pieces = list(self._pieces)
        choice = self._choice("message", "".join(piece.text for piece in pieces), pieces[-1].finish_reason)
        kind = "chat.completion" if self._is_chat else "text_completion"
        return JSONResponse(self._head | {"object": kind, "choices": [choice], "usage": self._usage(pieces[-1])})

    def _events(self) -> Iterator[str]:
        """Each token is computed when the next event is asked for, so a client that hangs up ends the work."""
        head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        for number, piece in enumerate(self._pieces):
            choice = self._choice("delta", piece.text, piece.finish_reason, with_role=number == 0)
            yield _event(head | {"choices": [choice]})
            if piece.finish_reason and self._body.stream_options.include_usage:
                yield _event(head | {"choices": [], "usage": self._usage(piece)})
        yield "data: [DONE]\n\n"

    def _choice(self, key: str, text: str, finish_reason: str | None, with_role: bool = True) -> dict[str, Any]:
        message = {"role": "assistant", "content": text} if with_role else {"content": text}
        content = {key: message} if self._is_chat else {"text": text}
        return {"index": 0, "finish_reason": finish_reason, "logprobs": None, **content}

    def _usage(self, last: Piece) -> dict[str, int]:
        read, written = len(self._prompt.ids), last.new_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
