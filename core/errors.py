from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The recipe, model or data cannot be used. The message names the cause."""


class Fault(RuntimeError):
    """A failure that is not due to the input, such as a damaged store. The message names the cause."""


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Around the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"This needs {error.name}. In slimgate's folder, run: pip install '.[{name}]'") from error
