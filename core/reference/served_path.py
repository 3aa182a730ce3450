"""slimgate's side of the comparison: raw requests through `core/serving`, on the unpruned teacher's file."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.models.bundle import Bundle, Manifest
from slimgate.core.models.manifest_file import FORMAT_VERSION, MANIFEST
from slimgate.core.runtimes import llama_cpp
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.onnx_runtime import open_session
from slimgate.core.serving.graphs import MAIN, PAST, PRESENT, Graphs
from slimgate.core.serving.opening import open_served
from slimgate.core.serving.requests import BadRequest, Request
from slimgate.core.serving.served import Answer, Arrays, Served


@dataclass(frozen=True)
class FileCall:
    """One run of the file, without a language model's cache."""

    inputs: Arrays
    outputs: list[np.ndarray]


@dataclass(frozen=True)
class Trace:
    """All that became of one request."""

    request: Request
    calls: list[FileCall]
    answer: Answer


class _RecordingSession:
    def __init__(self, session: Any, calls: list[FileCall]) -> None:
        self._session, self.calls = session, calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, names: None, inputs: Arrays) -> list[np.ndarray]:
        outputs = self._session.run(names, inputs)
        named_outputs = zip(self._session.get_outputs(), outputs, strict=True)
        self.calls.append(
            FileCall(
                {name: array for name, array in inputs.items() if not name.startswith(PAST)},
                # A search writes into the logits.
                [array.copy() for output, array in named_outputs if not output.name.startswith(PRESENT)],
            )
        )
        return outputs


def open_sessions(exported: Bundle, device: str = "cpu") -> Graphs:
    """An ONNX file runs in ONNX Runtime, whatever it was timed in."""
    if exported.gguf:
        return {MAIN: llama_cpp.open_session(exported.gguf, torch.get_num_threads())}
    assert exported.onnx is not None
    return {name: open_session(x, device, torch.get_num_threads()) for name, x in exported.onnx.by_graph.items()}


def open_baseline(teacher: Bundle, runtime: str = "onnxruntime") -> Graphs:
    """The sessions of the teacher's files, which the checks before this one have left in the cache."""
    return open_sessions(export_baseline(teacher, runtime))


def as_served(bundle: Bundle, graphs: Graphs) -> Served:
    with tempfile.TemporaryDirectory() as folder:
        _write_without_weights(bundle, Path(folder))
        served = open_served(Path(folder), graphs, batch_size=1)
    assert served is not None
    return served


def serve(teacher: Bundle, requests: dict[str, Request], runtime: str = "onnxruntime") -> dict[str, Trace]:
    """Answers each request alone. One that a server would refuse, such as an empty text, has no trace."""
    calls: list[FileCall] = []
    sessions = open_baseline(teacher, runtime)
    served = as_served(teacher, {name: _RecordingSession(session, calls) for name, session in sessions.items()})
    traces = {}
    for name, request in requests.items():
        calls.clear()
        try:
            (answer,) = served.predict([request])
        except BadRequest:
            continue
        traces[name] = Trace(request, calls.copy(), answer)
    return traces


def _write_without_weights(teacher: Bundle, folder: Path) -> None:
    """Serving reads only the manifest and the tokenizer, and the weights may take gigabytes."""
    files = teacher.spec.preprocessing.files
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    listed = dict.fromkeys(files, "")
    manifest = Manifest(**dict(teacher.spec), format_version=FORMAT_VERSION, precision="fp32", files=listed)
    (folder / MANIFEST).write_text(manifest.model_dump_json(exclude={"preprocessing": {"files"}}), encoding="utf-8")
