"""Find the nodes of a module in its model's file, by what stands before their names."""

import re
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

import torch

from slimgate.core.models.bundle import Bundle


def scope_of(node_name: str | None) -> str:
    return (node_name or "").rpartition("/")[0]


def scopes(bundle: Bundle, modules: Collection[str]) -> dict[str, str]:
    """The module of each scope: `/layer1.0.conv1` or, in a traced file, `/layer1/layer1.0/conv1`."""
    if not modules:
        return {}
    running: list[str] = []
    found = {f"/{name}": name for name in modules}

    def enter(name: str, *_: object) -> None:
        running.append(name)

    def leave(*_: object) -> None:
        if running[-1] in modules:
            # Each running module gives the last word of its name, and the numbers after that.
            found["".join("/" + re.sub(r"^.*\.(?=\d*[^.\d])", "", name) for name in running[1:])] = running[-1]
        running.pop()

    with ExitStack() as hooks, torch.no_grad():
        for name, module in bundle.model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        bundle.model(*bundle.example(1, ragged=True))
    return found
