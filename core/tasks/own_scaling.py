"""Check what a user's `Task.maps_back` says of their module, before any smaller image relies on it."""

from typing import cast, get_args

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.data.signature import Signature
from slimgate.core.structure.adapter import Adapter, leaves
from slimgate.core.structure.scaling import MapsBack, Scaling, find_multiple


def find_scaling(adapter: Adapter, signature: Signature, maps_back: str | dict[str, str] | None) -> Scaling | None:
    if maps_back is None:
        return None
    ways = dict.fromkeys(signature.outputs, maps_back) if isinstance(maps_back, str) else maps_back
    if ways.keys() != signature.outputs.keys() or not set(ways.values()) <= set(get_args(MapsBack)):
        raise InputError(f"maps_back must give same, grid or pixels for each output: {', '.join(signature.outputs)}.")
    images = {name: slot for name, slot in signature.inputs.items() if len(slot.shape) == 3}
    if len(images) != 1:
        raise InputError("maps_back is for a module with one input of the shape (batch, channel, row, column).")
    ((name, slot),) = images.items()
    side, example = min(slot.shape[1:]), signature.example(1).tensors
    shapes: list[tuple[int, ...]] = []

    def run(images: torch.Tensor) -> None:
        shapes[:] = [tuple(x.shape[1:]) for _, x in leaves(adapter.call(*(example | {name: images}).values()))]

    if (multiple := find_multiple(run, slot.shape[0], side)) is None:
        raise InputError("The task has maps_back, but the module runs on no other size of image.")
    for (output, own), other in zip(signature.outputs.items(), shapes, strict=True):
        if not _fits(ways[output], own, other):
            raise InputError(
                f"maps_back says {ways[output]} for {output}, which has the shape {own}, and {other} at another size."
            )
    outputs = [(cast(MapsBack, ways[name]), shape) for name, shape in signature.outputs.items()]
    return Scaling(side=side, multiple=multiple, outputs=outputs)


def _fits(way: str, own: tuple[int, ...], other: tuple[int, ...]) -> bool:
    if way == "grid":
        return len(own) in (2, 3) and own[:-2] == other[:-2]
    return own == other and (way == "same" or (len(own) > 0 and own[-1] % 2 == 0))
