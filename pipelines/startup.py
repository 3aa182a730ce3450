"""A cached run is mostly start-up. These measures remove about a third of it."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata


@contextmanager
def importing() -> Iterator[None]:
    """Imports create millions of objects that live to the end, and the collector would walk them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def hasten_zenml() -> None:
    from zenml.environment import Environment
    from zenml.utils import source_utils

    # ZenML scans every installed distribution each time that it names a class,
    source_utils._get_package_for_module = functools.cache(source_utils._get_package_for_module)
    # and starts `pip freeze` twice in a run.
    Environment.get_python_packages = staticmethod(_installed_packages)  # type: ignore[method-assign]


@functools.cache
def _installed_packages() -> list[str]:
    return sorted(f"{found.name}=={found.version}" for found in metadata.distributions())
