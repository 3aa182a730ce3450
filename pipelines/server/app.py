"""The server's routes: MLflow's /invocations, OpenAI's API, health and metrics."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slimgate.core.runtimes.onnx_runtime import KERNEL_ERRORS
from slimgate.core.serving import bodies
from slimgate.core.serving.requests import BadRequest
from slimgate.pipelines.server import openai_api, transcriptions
from slimgate.pipelines.server.deployed import Deployed, Version

VERSION_HEADER = "X-Slimgate-Version"


def make_app(deployed: Deployed) -> FastAPI:
    # The pages of documentation would load their scripts from another host.
    app = FastAPI(title="slimgate", docs_url=None, redoc_url=None)
    app.add_middleware(_OneVersionForEachRequest, deployed)
    app.add_exception_handler(BadRequest, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    app.include_router(openai_api.router)
    app.include_router(transcriptions.router)

    @app.get("/health")
    @app.get("/ping")
    async def health(request: Request) -> dict[str, str]:
        return {"version": request.state.version.name, "task": request.state.version.task}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(deployed.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.post("/invocations")
    async def invocations(request: Request) -> Response:
        kind, content = bodies.media_type(request.headers.get("content-type")), await request.body()
        return await run_in_threadpool(_invoke, request.state.version, kind, content)

    return app


def _invoke(version: Version, kind: str, content: bytes) -> Response:
    served = version.served
    if kind == bodies.JSON:
        body = bodies.unwrap(bodies.read_json(content))
    elif kind == bodies.CSV and served:
        body = bodies.read_csv(content, served.fields[0])
    else:
        wanted = f"{bodies.JSON} or {bodies.CSV}" if served else bodies.JSON
        return _error(f"The Content-Type must be {wanted}, and is {kind or 'missing'}.", 415)

    predictions: Any
    if served and not bodies.are_tensors(body.data, version.input_types):
        predictions = served.predict(body.data, body.shared)
    else:
        predictions = _run_on_tensors(version, body.data)
    return JSONResponse({"predictions": predictions, "version": version.name})


def _run_on_tensors(version: Version, data: Any) -> dict[str, Any]:
    tensors = bodies.as_tensors(data, version.input_types)
    if version.served:
        version.served.check_tensors(tensors)
    try:
        outputs = version.session.run(None, tensors)
    except KERNEL_ERRORS as error:
        raise BadRequest(f"The model does not run on these tensors: {error}") from error
    named = zip(version.session.get_outputs(), outputs, strict=False)  # llama.cpp gives a client no cache.
    return {output.name: x.tolist() for output, x in named}


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return _error(openai_api.explain(error), 400)
    return _error(str(error), 400)


def _error(message: str, status: int) -> Response:
    """MLflow's clients read `message`, and OpenAI's `error`."""
    message = message.encode(errors="replace").decode()  # It may quote half of a surrogate pair.
    details = {"message": message, "type": "invalid_request_error"}
    return JSONResponse({"error_code": "BAD_REQUEST", "message": message, "error": details}, status)


class _OneVersionForEachRequest:
    """Gives a request the version that answers it, names that in a header, and times it to its last byte."""

    def __init__(self, app: ASGIApp, deployed: Deployed) -> None:
        self._app, self._deployed = app, deployed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        version, start, status = self._deployed.current, time.perf_counter(), 500
        scope.setdefault("state", {})["version"] = version

        async def send_with_version(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[VERSION_HEADER] = version.name.encode("unicode_escape").decode()
            await send(message)

        try:
            await self._app(scope, receive, send_with_version)
        finally:
            # Unknown paths are left out, or a client could make any number of series.
            if scope["method"] == "POST" and "route" in scope:
                series = self._deployed.metrics.requests.labels(version.name, scope["route"].path, status)
                series.observe(time.perf_counter() - start)
