import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata


class InputError(ValueError):
    """The recipe, model or data cannot be used. The message names the cause."""


class Fault(RuntimeError):
    """A failure that is not due to the input, such as a damaged store. The message names the cause."""


class Withheld(Fault):
    """A timing stayed spoilt by other work on the machine, so there is no figure."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Around the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = shlex.join(["pip", "install", *_requirements_of(name)])
        raise InputError(f"This needs {error.name}, of slimgate's `{name}` extra. Install that: {command}") from error


def _requirements_of(extra: str) -> Iterator[str]:
    """Spelled out, so that the command holds however slimgate was installed."""
    for line in metadata.requires("slimgate") or ():
        requirement, _, marker = line.partition("; ")
        if marker == f'extra == "{extra}"':
            inner = requirement.removeprefix("slimgate[").removesuffix("]")
            yield from _requirements_of(inner) if requirement.startswith("slimgate[") else [requirement]
