"""An ONNX graph as a PyTorch module that is called as a model of transformers is, so that each task can wrap it."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import onnx
import torch
from cachetools import LRUCache
from torch import nn

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.plugins import MODULE, TASKS
from slimgate.core.models.graphs.layers import count_macs, open_plain_session
from slimgate.core.models.graphs.reading import ROLES_KEY
from slimgate.core.models.graphs.roles import LOGITS, PIXELS, Roles, sizes_of

PLACEHOLDER = "Graph"  # The operator that stands for the graph in a traced wrapper.
DOMAIN = "slimgate"
_SESSIONS: LRUCache[tuple[str, int], Any] = LRUCache(2)  # It holds the teacher's session, and that of its rounded copy.
_Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class _Facts:
    """What is read from the graph once. Copies of the module share it."""

    content: bytes  # As a tensor it could not be read while a trace is recorded.
    digest: str
    roles: Roles
    input_types: dict[str, np.dtype]  # The keys are the inputs' roles.
    output_sizes: list[list[int | None]]
    weights: int

    def __deepcopy__(self, _: object) -> "_Facts":
        return self


class _KeptOutputs(nn.Module):
    """Stands where a classifier's last layer does. Its weight numbers the logits that stay, so it can be narrowed."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(1)), None

    def reset_parameters(self) -> NoReturn:
        raise InputError(
            "An ONNX file cannot be trained for other classes. If it knows these, list its outputs in model.labels."
        )


class _Outputs(dict[str, torch.Tensor]):
    """Read by key or by attribute, as the outputs of transformers are."""

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class GraphModel(nn.Module):
    """The graph's bytes are a buffer, so it is hashed, saved and loaded as any weights are."""

    content: torch.Tensor
    facts: _Facts

    def __init__(self, args: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.head = SimpleNamespace(**args | {"model_type": "onnx"}), _KeptOutputs()
        self.register_buffer("content", torch.zeros(1, dtype=torch.uint8))
        self._calls: list[_Arrays] | None = None

    def take(self, model: onnx.ModelProto) -> None:
        """Its first graph, of which all logits stay."""
        self.replace_graph(model)
        if LOGITS in self.facts.roles.outputs and len(self.facts.output_sizes) == 1:
            self.head.weight = nn.Parameter(torch.arange(float(self.facts.output_sizes[0][-1] or 1)))

    def replace_graph(self, model: onnx.ModelProto) -> None:
        self.content = torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)
        self._read_facts()

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        self.content = state[f"{prefix}content"].clone()
        self.head.weight = nn.Parameter(torch.empty_like(state[f"{prefix}head.weight"]))
        self._read_facts()
        super()._load_from_state_dict(state, prefix, *args)

    def _read_facts(self) -> None:
        model = onnx.load_from_string(content := self.content.numpy().tobytes())
        roles = Roles.model_validate_json(next(x.value for x in model.metadata_props if x.key == ROLES_KEY))
        tensors = {tensor.name: tensor for tensor in (*model.graph.input, *model.graph.output)}
        types = {role: tensors[name].type.tensor_type.elem_type for role, name in roles.inputs.items()}
        self.facts = _Facts(
            content=content,
            digest=hash_parts([content]),
            roles=roles,
            input_types={role: onnx.helper.tensor_dtype_to_np_dtype(kind) for role, kind in types.items()},
            output_sizes=[sizes_of(tensors[name]) for name in roles.outputs.values()],
            weights=sum(math.prod(x.dims) for x in model.graph.initializer if x.data_type == x.FLOAT),
        )

    def proto(self) -> onnx.ModelProto:
        return onnx.load_from_string(self.facts.content)

    @property
    def __signature__(self) -> inspect.Signature:
        """By this, a dataset's items are divided into inputs and targets."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(role, kind) for role in self.facts.roles.inputs])

    def forward(self, *positional: torch.Tensor, return_dict: bool = True, **named: torch.Tensor | None) -> _Outputs:
        roles = self.facts.roles
        given = dict(zip(roles.inputs, positional, strict=False)) | {k: x for k, x in named.items() if x is not None}
        if "input_ids" in given:
            ids = given["input_ids"]
            given = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)} | given
        if roles.channels_last:
            given[PIXELS] = given[PIXELS].permute(0, 2, 3, 1)
        results = _Call.apply(self, *(given[role] for role in roles.inputs))
        outputs = _Outputs(zip(roles.outputs, results, strict=True))
        if len(outputs) == 1 and LOGITS in outputs and len(self.head.weight) < (self.facts.output_sizes[0][-1] or 1):
            outputs[LOGITS] = outputs[LOGITS].index_select(outputs[LOGITS].ndim - 1, self.head.weight.long())
        return outputs

    def run(self, arrays: _Arrays) -> list[np.ndarray]:
        """Takes the inputs by the file's own names, and gives the outputs in the order of their roles."""
        if self._calls is not None:
            self._calls.append(arrays)
        key = self.facts.digest, torch.get_num_threads()
        if key not in _SESSIONS:
            _SESSIONS[key] = open_plain_session(self.facts.content, key[1])
        shapes = ", ".join(str(list(array.shape)) for array in arrays.values())
        refusal = f"the ONNX file does not run on inputs of the shape {shapes}, so export it with dynamic axes"
        try:
            outputs = _SESSIONS[key].run(list(self.facts.roles.outputs.values()), arrays)
        except Exception as error:  # ONNX Runtime's errors have no other common base.
            raise RuntimeError(f"{refusal} ({first_line(error)[-160:]})") from error
        # A reshape with fixed sizes can move the pixels of one image into the batch.
        if any(output.shape[:1] != next(iter(arrays.values())).shape[:1] for output in outputs):
            raise RuntimeError(refusal)
        return outputs

    @contextmanager
    def recording(self) -> Iterator[list[_Arrays]]:
        """Collects the inputs of each call, as the graph itself gets them."""
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None


class _Call(torch.autograd.Function):
    """Runs the graph. In a trace it leaves one node, in whose place the export puts the graph."""

    @staticmethod
    def forward(_: Any, model: GraphModel, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        facts = model.facts
        arrays = {
            name: np.ascontiguousarray(tensor.detach().cpu().numpy(), facts.input_types[role])
            for (role, name), tensor in zip(facts.roles.inputs.items(), tensors, strict=True)
        }
        return tuple(torch.from_numpy(output).float().to(tensors[0].device) for output in model.run(arrays))

    @staticmethod
    def symbolic(graph: Any, model: GraphModel, *values: Any) -> Any:
        sizes = model.facts.output_sizes
        made = graph.op(f"{DOMAIN}::{PLACEHOLDER}", *values, outputs=len(sizes))
        for value, shape in zip(made if len(sizes) > 1 else [made], sizes, strict=True):
            value.setType(values[0].type().with_dtype(torch.float32).with_sizes(shape))
        return made


def build(task: str, args: dict[str, Any]) -> nn.Module:
    """It has no graph until it takes one, or loads its state."""
    model = GraphModel(args)
    return model if task == MODULE else TASKS[task].wrapper(model)


def graph_in(model: nn.Module) -> GraphModel | None:
    return next((module for module in model.modules() if isinstance(module, GraphModel)), None)


def heads_of(model: nn.Module) -> dict[str, int]:
    """Gives the heads of a task's wrapper around a graph, as an architecture lists them."""
    graph = graph_in(model)
    assert graph is not None
    if LOGITS not in graph.facts.roles.outputs:
        return {}
    if graph.facts.output_sizes[0][-1] is None:
        raise InputError("The ONNX file does not say how many logits it gives. Export it with that size fixed.")
    return {"model.head": len(graph.head.weight)}


def macs_by_operator(model: nn.Module, *inputs: torch.Tensor) -> Counter[str]:
    graph = graph_in(model)
    assert graph is not None
    with graph.recording() as calls, torch.no_grad():
        model(*inputs)
    return count_macs(graph.proto(), calls[0])
