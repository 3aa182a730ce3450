"""Load a teacher's weights into its model."""

import pickle
from collections import Counter
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.progress import log
from slimgate.core.models.architecture import Architecture, select_outputs
from slimgate.core.models.checkpoints import State, read_checkpoint
from slimgate.core.models.graphs.module import graph_in
from slimgate.core.models.graphs.reading import read_graph
from slimgate.core.models.libraries import hugging_face, torchvision_zoo, ultralytics_checkpoints
from slimgate.core.models.source import TeacherSource


def load_weights(model: nn.Module, architecture: Architecture, heads: list[str], source: TeacherSource) -> None:
    """The heads take as many outputs as the checkpoint has."""
    path = Path(str(source.weights))
    if graph := graph_in(model):
        graph.take(read_graph(path, architecture.task, architecture.name, architecture.args))
        return
    state, misfit = _read(model, source, path), f"{path} does not fit {architecture.name}"
    if source.headless:
        state = hugging_face.head_state(model) | state
    for head in heads:
        if f"{head}.weight" not in state:
            raise InputError(f"{misfit}: it holds no classifier named {head}. It has {_some(state)}.")
        select_outputs(model.get_submodule(head), [0] * len(state[f"{head}.weight"]))
    if architecture.library == "transformers":
        _untie_where_tuned_apart(model, state)
    # Older checkpoints store buffers that the model now computes.
    unused = dict(model.named_buffers()).keys() - model.state_dict().keys()
    if architecture.library == "timm" and architecture.args.get("num_classes") == 0:
        named = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
        unused |= {key for key in state if key.rpartition(".")[0] in ([named] if isinstance(named, str) else named)}
    try:
        model.load_state_dict({key: tensor for key, tensor in state.items() if key not in unused})
    except RuntimeError as error:
        raise InputError(f"{misfit}: {str(error).splitlines()[1].strip()[:200]}") from error


def _untie_where_tuned_apart(model: nn.Module, state: State) -> None:
    """A configuration may tie the head to the embedding, though tuning has given each its own weights."""
    first_names: dict[int, str] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        first = first_names.setdefault(id(parameter), name)
        if first != name and {first, name} <= state.keys() and not torch.equal(state[first], state[name]):
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, nn.Parameter(torch.empty_like(parameter)))


def _some(state: State) -> str:
    return ", ".join(list(state)[-3:]) + (f" and {len(state) - 3} more" if len(state) > 3 else "")


def _read(model: nn.Module, source: TeacherSource, path: Path) -> State:
    architecture, adapter = source.architecture, Path(source.adapter) if source.adapter else None
    if architecture.library == "transformers":
        dtype = torch.bfloat16 if architecture.compact else torch.float32
        try:
            return hugging_face.read_weights(
                path, adapter, architecture.name, architecture.args, architecture.task, dtype
            )
        except (AttributeError, EOFError, OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            raise InputError(f"transformers cannot load {path}: {first_line(error)}") from error
    if architecture.library == "ultralytics":
        return ultralytics_checkpoints.read_weights(path)
    state, names = read_checkpoint(path), set(model.state_dict())
    if any(".lora_A" in key for key in state) and not any(".lora_A" in name for name in names):
        raise InputError(f"{path} holds an unmerged LoRA adapter. Merge it, or give the folder that PEFT has saved.")
    if architecture.library == "torchvision":
        state = {torchvision_zoo.current_name(key): tensor for key, tensor in state.items()}
    return _unwrapped(state, names, path)


def _unwrapped(state: State, names: set[str], path: Path) -> State:
    """Lightning and DataParallel save a model as a part of another module, beside which a loss may have tensors."""
    starts = ((key, at) for key in state for at in range(len(key)) if not at or key[at - 1] == ".")
    fitting = Counter(key[:at] for key, at in starts if key[at:] in names)
    best = [prefix for prefix, count in fitting.items() if count == max(fitting.values())]
    if not best or "" in best or 2 * fitting[best[0]] < len(names):
        return state
    if len(best) > 1:
        raise InputError(f"{path} holds this model several times: under {' and '.join(best)} Save the one to use.")
    if beside := {key: tensor for key, tensor in state.items() if not key.startswith(best[0])}:
        log.warning(
            "The model is read from under %s in %s, and these are left out: %s.", best[0], path.name, _some(beside)
        )
    return {key.removeprefix(best[0]): tensor for key, tensor in state.items() if key.startswith(best[0])}
