"""Tasks and runtimes by name: ours, and those that other packages add as entry points."""

import inspect
from importlib import metadata
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.serving.tasks import BUILT_IN

FAMILIES = "slimgate.families"
LLAMA_CPP = "llama.cpp"  # The one runtime that reads a GGUF file.
MODULE = "module"  # The task of any model whose samples the user's own code gives.


class Plugins:
    """Each is imported on first use, which is how the layers below its file reach it."""

    def __init__(self, group: str, own: dict[str, str]) -> None:
        self.group = group
        self._own = {name: metadata.EntryPoint(name, f"slimgate.core.{path}", group) for name, path in own.items()}

    def names(self) -> list[str]:
        return list(self._own | dict.fromkeys(x.name for x in metadata.entry_points(group=self.group)))

    def __getitem__(self, name: str) -> Any:
        for point in [self._own[name]] if name in self._own else metadata.entry_points(group=self.group, name=name):
            return load_plugin(point)()
        raise InputError(f"{name} is not among the installed {self.group}: {', '.join(self.names())}.")


TASKS = Plugins("slimgate.tasks", {name: f"tasks.{task.plugin}" for name, task in BUILT_IN.items()})
RUNTIMES = Plugins(
    "slimgate.runtimes",
    {
        "onnxruntime": "runtimes.onnx_runtime:OnnxRuntime",
        "openvino": "runtimes.open_vino:OpenVino",
        LLAMA_CPP: "runtimes.llama_cpp:LlamaCpp",
        "pytorch": "runtimes.pytorch:PyTorch",
    },
)


def load_plugin(point: metadata.EntryPoint) -> Any:
    try:
        return point.load()
    except (AttributeError, ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import {point.value}, which describes {point.name}: {error}") from error


def plugin_sources() -> list[str | bytes]:
    """Gives the source of other packages' plugins, for the cache key."""
    points = sorted(x for group in (FAMILIES, TASKS.group, RUNTIMES.group) for x in metadata.entry_points(group=group))
    return [part for x in points for part in (x.name, x.value, Path(inspect.getfile(load_plugin(x))).read_bytes())]
