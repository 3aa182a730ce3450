"""Names that resolve on first use: the public ones, and the old module paths that stored ZenML records hold."""

import importlib
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "core.export.bundle": "core.models.bundle",
    "core.export.quantize": "core.runtimes.quantize",
    "core.hardware": "core.base.hardware",
    "core.history": "core.base.journal",
    "core.latency.benchmark": "core.measure.benchmark",
    "core.latency.profile": "core.measure.latency_profile",
    "core.latency.throughput": "core.measure.throughput",
    "core.option_checks": "core.toolbox.checks",
    "core.recipe": "core.config.recipe",
    "core.report": "core.reports.report",
    "core.scores": "core.models.scores",
    "steps.options": "steps.compression",
}
_RENAMED = {"History": "Journal", "Profile": "LatencyProfile"}


def lazy_exports(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__` that imports on first use, so that `--help` does not wait for PyTorch."""

    def resolve(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return resolve


class Forwarder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        known = any(f"slimgate.{old}.".startswith(f"{fullname}.") for old in _MOVED)
        return ModuleSpec(fullname, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        if new := _MOVED.get(module.__name__.removeprefix("slimgate.")):
            home = importlib.import_module(f"slimgate.{new}")
            vars(module)["__getattr__"] = lambda name: getattr(home, _RENAMED.get(name) or name)
