"""Rewrite a model, in place, into one that computes the same with the layers that slimgate knows."""

from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from timm.layers import Conv2dSame, ScaledStdConv2dSame, StdConv2dSame
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from slimgate.core.base.errors import InputError
from slimgate.core.structure.adapter import Adapter
from slimgate.core.structure.graph.recorder import Graph, Node, Slot, trace
from slimgate.core.structure.layers import replace_module
from slimgate.core.structure.plain_attention import PlainAttention, TurnedDecoderLayer, TurnedEncoderLayer, linear_of
from slimgate.core.structure.resizing import KeptBatch, run_within
from slimgate.core.structure.sub_pixel import SubPixelConv

_TURNED: dict[type, type] = {
    nn.TransformerEncoderLayer: TurnedEncoderLayer,
    nn.TransformerDecoderLayer: TurnedDecoderLayer,
}
_LOGITS_KEYS = ("logits", "logit", "out", "output", "pred", "preds", "prediction", "predictions", "scores")


def is_lazy(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.lazy.LazyModuleMixin) for layer in model.modules())


@torch.no_grad()
def wake(model: nn.Module, inputs: tuple[Slot, ...], seed: int) -> bool:
    """Give lazy layers their sizes. Says whether there were any."""
    if lazy := is_lazy(model):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model(*(slot.example(2) for slot in inputs))
    return lazy


@torch.no_grad()
def make_plain(model: nn.Module, inputs: tuple[Slot, ...], picks_logits: bool, sub_pixel: bool) -> bool:
    """Says whether anything has changed. With `sub_pixel`, transposed convolutions are rewritten too."""
    changed = [_settle_weights(layer) for layer in list(model.modules())]
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.MultiheadAttention and layer.bias_k is None and not layer.add_zero_attn:
            replace_module(model, name, PlainAttention(layer))
            changed.append(True)
    _leave_fused_paths(model)
    graph = trace(model.eval(), inputs)
    for name, call in {call.module: call for call in graph.calls[:-1]}.items():
        if not (call.input and call.output):
            continue
        layer = model.get_submodule(name)
        if plain := (sub_pixel and SubPixelConv.of(layer)) or _plain_layer(layer, call.input, call.output):
            replace_module(model, name, plain.eval())
            changed.append(True)
    if any(node.op == "squeeze" and len(node.args) == 1 and not node.kwargs for node in graph.nodes):
        run_within(model, KeptBatch)
        changed.append(True)
    if picks_logits and graph.calls[-1].output is None:
        model.register_forward_hook(partial(_pick, _find_logits(graph)))
        changed.append(True)
    if isinstance(model, Adapter):
        model.adapt_convolutions()
    return any(changed)


def _settle_weights(layer: Any) -> bool:
    """Stores the weights of a layer that computes them from other tensors before each call."""
    hooks = list(layer._forward_pre_hooks.values())
    for hook in hooks:
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(layer, hook._tensor_name)
    is_parametrized = parametrize.is_parametrized(layer)
    if changed := is_parametrized or len(layer._forward_pre_hooks) < len(hooks):
        layer._load_state_dict_pre_hooks.clear()  # They would ask for the tensors that are gone.
    if not is_parametrized:
        return changed
    # `remove_parametrizations` changes the layer's class, which a copy shares with the user's own module.
    tensors = {name: getattr(layer, name) for name in layer.parametrizations}
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations
    for name, tensor in tensors.items():
        layer.register_parameter(name, nn.Parameter(tensor.detach().clone()))
    return True


def _leave_fused_paths(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
        attentions = [child for child in layer.children() if isinstance(child, PlainAttention)]
        if type(layer) in _TURNED and attentions and not attentions[0].batch_first:
            layer.__class__ = _TURNED[type(layer)]
            for attention in attentions:
                attention.batch_first = True


def _plain_layer(layer: Any, given: Node, result: Node) -> nn.Module | None:
    is_frozen = type(layer).__name__.endswith("FrozenBatchNorm2d") and hasattr(layer, "running_var")
    if (type(layer) is nn.SyncBatchNorm or is_frozen) and len(given.shape) <= 4:
        kind = nn.BatchNorm2d if len(given.shape) == 4 else nn.BatchNorm1d
        flags = layer.weight is not None, layer.running_var is not None
        norm = kind(given.shape[1], getattr(layer, "eps", 1e-5), getattr(layer, "momentum", 0.1), *flags)
        norm.load_state_dict(layer.state_dict(), strict=False)
        return norm
    # A subclass that only changes its weights before it uses them, as one that standardises them does.
    pads = type(layer) in (ScaledStdConv2dSame, StdConv2dSame) and layer.same_pad
    is_known = isinstance(layer, nn.Conv2d | nn.Linear) and result.op in ("conv2d", "linear") and len(result.args) > 1
    if not (is_known and (pads or result.args[0] is given)) or not all(map(_is_constant, result.inputs[1:])):
        return None
    with _LastCall(functional.conv2d if result.op == "conv2d" else functional.linear) as call:
        layer(torch.zeros(given.shape))
    flat = linear_of(call.named["weight"].flatten(1), call.named.get("bias"))
    if result.op == "linear":
        return flat
    shape, settings = call.named["weight"].shape, {x: y for x, y in call.named.items() if x not in ("weight", "bias")}
    conv = (Conv2dSame if pads else nn.Conv2d)(given.shape[1], shape[0], tuple(shape[2:]), **settings)
    conv.weight, conv.bias = nn.Parameter(flat.weight.reshape(shape)), flat.bias
    return conv


def _is_constant(node: Node) -> bool:
    return node.op in ("parameter", "constant") or (node.op != "input" and all(map(_is_constant, node.inputs)))


class _LastCall(TorchFunctionMode):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function, self.named = function, dict[str, Any]()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is self._function:
            names = "weight", "bias", "stride", "padding", "dilation", "groups"
            self.named = dict(zip(names, args[1:], strict=False)) | (kwargs or {})
        return function(*args, **kwargs or {})


def _find_logits(graph: Graph) -> tuple[Any, ...]:
    """Among several outputs: by their name, or as the only rows from which no other output is made."""
    rows = {path: node for path, node in graph.outputs.items() if len(node.shape) == 2}
    named = [path for key in _LOGITS_KEYS for path in rows if path[-1:] == (key,)]
    ends = [path for path, node in rows.items() if not _reaches_a_layer(node)]
    found = named[:1] or [path for path in ends if rows[path].op == "Linear"] or ends
    if len(found) != 1:
        shapes = ", ".join(f"{'.'.join(map(str, path))} {node.shape[1:]}" for path, node in graph.outputs.items())
        raise InputError(
            f"Which of the model's outputs are its logits? It gives {shapes or 'no tensor'}. Return them alone, or "
            "under the key logits. To keep all outputs, give it a dataset of tensors, as docs/python.md shows."
        )
    return found[0]


def _reaches_a_layer(node: Node) -> bool:
    return any(user.op == "Linear" or _reaches_a_layer(user) for user in node.users)


def _pick(path: tuple[Any, ...], _: nn.Module, __: object, output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else reduce(getitem, path, output)
