"""A pretended GPU. Its tensors are the CPU's, with a mark on their storage, and it refuses what CUDA would refuse.

Operations inside the backward pass are not seen, and neither are those that one of PyTorch's own makes for its work.
"""

import torch
from torch.overrides import TorchFunctionMode

SECOND = torch.device("cpu", 1)  # PyTorch takes this wherever it takes a device, and then drops the number.

_MOVES = {"to", "cpu", "type_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# These read only the shape or type of their other operand, or copy from any device.
_ANY_DEVICE = {"copy_", "__set__", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_ANY_DEVICE |= {"result_type", "is_same_size"}
_NO_SCALARS = {"cat", "stack"}
_HOST_ONLY = {"numpy", "__array__", "pin_memory", "share_memory_"}


class StrayTensor(BaseException):
    """Not an Exception, which the product may catch as a model's own."""


def is_second(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_second_device", False)


def _mark(tensor):
    tensor.untyped_storage().on_second_device = True


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple) and value and not isinstance(value[0], float):
        return [tensor for item in value for tensor in _tensors(item)]
    return []


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.place = torch.device(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self.place


class SecondDevice(TorchFunctionMode):
    """Counts the operations that ran there. `torch.Generator` must be the class above meanwhile."""

    def __init__(self):
        super().__init__()
        self.operations = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            return self._attribute(func, args[0])
        given = _tensors([*args, *kwargs.values()])
        there = [tensor for tensor in given if is_second(tensor)]
        target = _target(name, args, kwargs)
        if target is not None:
            second = target == SECOND
        elif name in _ANY_DEVICE or name in _INDEXING:
            second = is_second(args[0])
        else:
            second = bool(there)
        if there and target is None:
            _check(name, args, kwargs, given)
        if (generator := kwargs.get("generator")) is not None and (generator.device == SECOND) != second:
            raise StrayTensor(f"{name} got a generator of the wrong device")

        result = func(*args, **kwargs)
        if target is not None and any(result is x or _share_memory(result, x) for x in given if is_second(x) != second):
            result = result.clone()  # A real move copies.
        if second:
            self.operations += 1
            for tensor in _tensors(result):
                _mark(tensor)
        return result

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name in ("device", "is_cpu", "grad") and is_second(tensor):
            if name != "grad":
                return SECOND if name == "device" else False
            if value is not None:
                _mark(value)
        return value


def _share_memory(result, tensor):
    return isinstance(result, torch.Tensor) and result.untyped_storage() is tensor.untyped_storage()


def _target(name, args, kwargs):
    """The device that the call names, if any."""
    if name == "cpu":
        return torch.device("cpu")
    named = kwargs.get("device")
    if name in _MOVES:
        named = next((x for x in args[1:2] if isinstance(x, str | torch.device | torch.Tensor)), named)
    if isinstance(named, torch.Tensor):
        return SECOND if is_second(named) else named.device
    return None if named is None else torch.device(named)


def _check(name, args, kwargs, given):
    """Of a call with at least one operand on the second device."""
    if name in _HOST_ONLY and not kwargs.get("force"):
        raise StrayTensor(f"{name} needs a tensor on the CPU")
    if name in _ANY_DEVICE:
        return
    if name in _INDEXING:
        # Indices may lie on the CPU, and an assignment to a plain slice is a copy.
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        tensors = [index for index in _tensors(indices) if index.ndim]
        if not is_second(args[0]) and any(map(is_second, tensors)):
            raise StrayTensor(f"{name} got indices on the second device for a tensor on the CPU")
        if not (args[2:] and (tensors or any(isinstance(index, list) for index in indices))):
            return
        given = _tensors([args[0], args[2]])
        if not any(map(is_second, given)):
            return
    in_place = name in _INDEXING or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    for tensor in given:
        as_number = tensor.ndim == 0 and name not in _NO_SCALARS and not (in_place and tensor is given[0])
        if not (is_second(tensor) or as_number):
            raise StrayTensor(f"{name} got a CPU tensor of the shape {tuple(tensor.shape)} beside the second device's")
