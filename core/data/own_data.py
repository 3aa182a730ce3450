"""Samples that the user's own code gives: a Dataset, a DataLoader or tensors, alone or by split."""

import functools
import json
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, default_collate

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.base.hashing import hash_parts, hash_tensors
from slimgate.core.base.imports import is_lent, resolve
from slimgate.core.base.progress import track
from slimgate.core.base.secrets import reveal
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.batch import Batch, Entry, Reader
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.signature import Signature, Tensors, divide
from slimgate.core.data.split_names import SPLIT_NAMES, group_by_split
from slimgate.core.structure.adapter import leaves
from slimgate.core.structure.graph.recorder import Slot

_ALL = "sample"  # The name of data that has no splits.
_HELD_OUT_VALUES, _LEAST_HELD_OUT = 2**27, 16  # The teacher's outputs for those samples stay in memory.


def by_split(data: Any) -> dict[str, Any]:
    """Each can be measured and indexed. The training split comes first."""
    if isinstance(data, Mapping) and data and all(str(key).lower() in SPLIT_NAMES for key in data):
        return {name: _indexable(data[name]) for name, *_ in group_by_split("The data", list(data))}
    return {_ALL: _indexable(data)}


def list_items(config: DataConfig) -> tuple[list[list[Sample]], dict[Sample, str]]:
    """Lists the samples of each split, and the hash of each sample."""
    _made.cache_clear()
    splits, contents = [], {}
    for name, items in _open(config.path, config.args).items():
        if not len(items):
            where = "" if name == _ALL else f" in its {name} split"
            raise InputError(f"{config.path} has no samples{where}.")
        splits.append(samples := [Sample(f"{name} {index}", None) for index in range(len(items))])
        with _keeping_random_state():
            for index, sample in enumerate(track(samples, "reading the samples")):
                contents[sample] = hash_parts(_hash_of(x) for _, x in leaves(_read(items, index, index, sample)))
    return splits, contents


def read_items(split: Split, indices: Sequence[int], seeds: Sequence[int] | None = None) -> list[Any]:
    """A dataset that draws random numbers draws the same ones for the same seed."""
    sources, items = _open(split.root, split.args), []
    with _keeping_random_state():
        for place, sample in enumerate(split.samples[index] for index in indices):
            name, _, number = sample.name.rpartition(" ")
            items.append(_read(sources[name], int(number), seeds[place] if seeds else int(number), sample))
    return items


def read_batch(split: Split, names: list[str], indices: Sequence[int], seeds: Sequence[int] | None = None) -> Batch:
    """The targets are the details of its truth."""
    samples, truth = list[dict[str, torch.Tensor]](), []
    for index, item in zip(indices, read_items(split, indices, seeds), strict=True):
        sample = split.samples[index]
        try:
            inputs, target = divide(item, names)
        except InputError as error:
            raise InputError(f"Cannot use {sample.name}: {error}.") from None
        _check_alike(sample, inputs, {name: Slot.of(x) for name, x in (samples or [inputs])[0].items()})
        samples.append(inputs)
        truth.append(Entry(index, index, sample, target))
    return Batch(Tensors(default_collate(samples)), None, truth=truth)


class ItemReader(Reader):
    def __init__(self, split: Split, device: torch.device, signature: Signature) -> None:
        super().__init__(split, None, device)
        self._signature, self._values = signature, sum(map(np.prod, signature.outputs.values()))
        self.scored_together = int(np.clip(2**22 // self._values, 1, self.scored_together))

    def collate(self, indices: Sequence[int], draws: Sequence[np.random.Generator] | None = None) -> Batch:
        seeds = [int(rng.integers(2**32)) for rng in draws or ()]
        batch = read_batch(self.split, list(self._signature.inputs), indices, seeds)
        first = {name: x[0] for name, x in batch.inputs.tensors.items()}
        _check_alike(self.split.samples[indices[0]], first, self._signature.inputs)
        return batch.changed(lambda tensor: tensor.to(self.device))

    def check(self) -> None:
        for group in self.grouped(list(range(len(self)))):
            self.collate(group)

    def spread(self, most: int | None) -> list[int]:
        return super().spread(most and min(most, max(_LEAST_HELD_OUT, int(_HELD_OUT_VALUES // self._values))))


def _check_alike(sample: Sample, inputs: dict[str, torch.Tensor], slots: dict[str, Slot]) -> None:
    for name, tensor in inputs.items():
        if (slot := Slot.of(tensor)) != slots[name]:
            raise InputError(
                f"The {name} of {sample.name} is {slot}, and that of others is {slots[name]}. "
                "Pad or resize all samples to the size that you serve."
            )
        if not tensor.isfinite().all():
            raise InputError(f"The {name} of {sample.name} holds a NaN or an infinity.")


def _open(path: str, args: Mapping[str, Any]) -> dict[str, Any]:
    if args and is_lent(path):
        raise InputError("data.args has no effect on data that is there already.")
    return resolve(path) if is_lent(path) else _made(path, json.dumps(args))


@functools.lru_cache(maxsize=1)
def _made(path: str, args: str) -> dict[str, Any]:
    source = resolve(path)
    if not callable(source):
        if json.loads(args):
            raise InputError(f"data.args is for a function or a class, and {path} is neither.")
        return by_split(source)
    try:
        with _keeping_random_state():
            _seed(0)  # Every step calls it anew, and `random_split` must split alike.
            return by_split(source(**reveal(json.loads(args))))
    except InputError:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"{path} fails with the data.args {args}: {first_line(error)}") from error


def _indexable(data: Any) -> Any:
    if isinstance(data, DataLoader):
        items = _indexable(data.dataset)
        sampler = getattr(data.batch_sampler, "sampler", data.sampler)
        if isinstance(chosen := getattr(sampler, "indices", sampler), Sequence | np.ndarray | torch.Tensor):
            items = Subset(items, sorted(map(int, chosen)))
        is_plain = data.collate_fn is default_collate or data.batch_sampler is None
        return items if is_plain else _Collated(items, data.collate_fn)
    if isinstance(data, IterableDataset):
        return list(data)
    if isinstance(data, tuple | Mapping):
        try:
            return StackDataset(**data) if isinstance(data, Mapping) else StackDataset(*data)
        except (TypeError, ValueError) as error:
            raise InputError(f"The data's tensors must each have one row for each sample: {error}.") from error
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(f"The data is a {type(data).__name__}. Give a path, a Dataset, a DataLoader or tensors.")
    return data


@dataclass(frozen=True)
class _Collated:
    """A loader's own function may make the tensors, as one that tokenizes does."""

    items: Any
    collate: Any

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        def first(part: Any, is_whole: bool = False) -> Any:
            if isinstance(part, Mapping):
                return {key: first(inner) for key, inner in part.items()}
            if isinstance(part, list | tuple) and (is_whole or len(part) > 1):
                return [first(inner) for inner in part]
            return part[0]

        return first(self.collate([self.items[index]]), is_whole=True)


def _read(items: Any, index: int, seed: int, sample: Sample) -> Any:
    _seed(seed)
    try:
        return items[index]
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"Cannot read {sample.name}: {first_line(error)}") from error


def _hash_of(value: Any) -> str | bytes:
    if isinstance(value, torch.Tensor):
        return hash_tensors({"": value.float() if value.dtype == torch.bfloat16 else value})
    return pickle.dumps(value)


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
