"""Which of a graph's inputs and outputs is which, in the names that transformers gives them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import MODULE
from slimgate.core.base.record import Record

PIXELS, LOGITS, POOLED, STATES = "pixel_values", "logits", "pooler_output", "last_hidden_state"
TOKEN_ROLES = ("input_ids", "attention_mask", "token_type_ids")
_OLDER_NAMES = {"input_mask": "attention_mask", "segment_ids": "token_type_ids"}
_SPANS = ("start_logits", "end_logits")
_VECTORS = ("sentence_embedding", "text_embeds", "image_embeds")
_AS_A_MODULE = "On a dataset of tensors it may work: see docs/python.md."
_Tensors = Sequence[onnx.ValueInfoProto]


class Roles(Record):
    """Each role has the name of a tensor in the user's file."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    channels_last: bool = False
    dropped_activation: str | None = None  # The Softmax or Sigmoid that the file has after its logits.


def true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [tensor for tensor in graph.input if tensor.name not in weights]


def sizes_of(tensor: onnx.ValueInfoProto) -> list[int | None]:
    """Gives the tensor's sizes, with None where one is left open."""
    return [size.dim_value if size.dim_value > 0 else None for size in tensor.type.tensor_type.shape.dim]


def takes_images(graph: onnx.GraphProto) -> bool:
    inputs = true_inputs(graph)
    return len(inputs) == 1 and len(sizes_of(inputs[0])) == 4


def is_channels_last(image: onnx.ValueInfoProto) -> bool:
    """Whether the image has its channels last, as TensorFlow's converter leaves a model."""
    sizes = sizes_of(image)
    return sizes[1] not in (1, 3) and sizes[3] in (1, 3)


def gives_vectors(graph: onnx.GraphProto) -> bool:
    """Whether its pooling is a part of it."""
    return any(output.name in _VECTORS for output in graph.output)


def find_roles(path: Path, graph: onnx.GraphProto, task: str, name: str, args: dict[str, Any]) -> Roles:
    """`name` and `args` are those of the architecture."""
    inputs, outputs = true_inputs(graph), list(graph.output)
    if task == MODULE:
        return Roles(inputs=_as_identifiers(inputs), outputs=_as_identifiers(outputs))
    answers = _find_answers(path, outputs, task, name, args)
    if not task.startswith("image-"):
        return Roles(inputs=_find_tokens(path, inputs), outputs=answers)
    if not takes_images(graph):
        raise InputError(f"{path} takes {_listed(inputs)}, and a model for {task} takes one image. {_AS_A_MODULE}")
    return Roles(inputs={PIXELS: inputs[0].name}, outputs=answers, channels_last=is_channels_last(inputs[0]))


def _as_identifiers(tensors: _Tensors) -> dict[str, str]:
    return {re.sub(r"\W|^(?=\d)", "_", tensor.name): tensor.name for tensor in tensors}


def _find_tokens(path: Path, inputs: _Tensors) -> dict[str, str]:
    bare = {tensor.name: tensor.name.removesuffix(":0") for tensor in inputs}  # TensorFlow numbers its tensors.
    roles = {_OLDER_NAMES.get(word, word): name for name, word in bare.items()}
    if not set(TOKEN_ROLES[:2]) <= roles.keys() <= set(TOKEN_ROLES):
        raise InputError(
            f"{path} takes {_listed(inputs)}. A model for texts must take input_ids and attention_mask, "
            f"and may take token_type_ids. {_AS_A_MODULE}"
        )
    return roles


def _find_answers(path: Path, outputs: _Tensors, task: str, name: str, args: dict[str, Any]) -> dict[str, str]:
    names, rank = [x.name for x in outputs], {x.name: len(sizes_of(x)) for x in outputs}
    if task == "question-answering":
        if set(_SPANS) <= set(names):
            return dict(zip(_SPANS, _SPANS, strict=True))
        raise InputError(f"{path} gives {_listed(outputs)}, and an answerer gives {' and '.join(_SPANS)}.")

    if task == "text-embedding" and args["embedding"]["pooling"] != "own":
        choices = [(STATES, x) for x in names if rank[x] == 3]
    elif task.endswith("-embedding"):
        # A ViT's pooler is seldom trained, so its class token is the vector.
        wanted = _VECTORS if name == "vit" else (*_VECTORS, POOLED)
        choices = [(POOLED, x) for x in wanted if x in names] or [(STATES if rank[names[0]] == 3 else POOLED, names[0])]
    else:
        fitting = [x for x in names if rank[x] == (3 if task == "token-classification" else 2)]
        choices = [(LOGITS, x) for x in fitting if x == LOGITS or len(fitting) == 1]
    if not choices:
        raise InputError(f"{path} gives {_listed(outputs)}, of which none is plainly that of {task}. {_AS_A_MODULE}")
    return dict(choices[:1])


def _listed(tensors: _Tensors) -> str:
    return ", ".join(f"{x.name} {[size or 'any' for size in sizes_of(x)]}".replace("'", "") for x in tensors)
