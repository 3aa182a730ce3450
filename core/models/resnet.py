"""timm ResNets, with basic or bottleneck blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from slimgate.core.errors import InputError
from slimgate.core.pruning.sites import Branch, Site, Structure, Tap

Block = BasicBlock | Bottleneck


@dataclass
class _Stream:
    """The channels that identity shortcuts tie together."""

    name: str
    size: int
    producers: list[str]
    consumers: list[str] = field(default_factory=list)
    last_block: str | None = None


def describe_resnet(model: ResNet) -> Structure:
    stem = _stem_pairs(model)
    folds = list(stem)
    sites = _inner_sites(model, stem, None)
    streams = [_Stream("stem.stream", _conv(model, stem[-1][0]).out_channels, list(stem[-1]))]
    left_whole = {}

    for name, block in _blocks(model):
        pairs = [(f"{name}.conv{n}", f"{name}.bn{n}") for n in (1, 2, 3) if hasattr(block, f"conv{n}")]
        folds += pairs
        streams[-1].consumers.append(pairs[0][0])
        if block.downsample is not None:
            (shortcut,) = _sequential_pairs(block.downsample, f"{name}.downsample")
            folds.append(shortcut)
            streams[-1].consumers.append(shortcut[0])
            width = _conv(model, shortcut[0]).out_channels
            streams.append(_Stream(f"{name.partition('.')[0]}.stream", width, list(shortcut)))
        streams[-1].producers += pairs[-1]
        streams[-1].last_block = name

        # The input of a block has passed a ReLU, so a block without its branch is the identity.
        final_activation = block.act3 if isinstance(block, Bottleneck) else block.act2
        droppable = block.downsample is None and block.se is None and isinstance(final_activation, nn.ReLU)
        if droppable:
            branch = Branch(entry=name, last=pairs[-1][0], exit=pairs[-1][1], bypassed=(name,))
            sites.append(Site(name, "block", 1, branch=branch))
        if block.se is not None:
            left_whole[streams[-1].name] = "an attention module mixes its channels"
        if any(_conv(model, conv).groups > 1 for conv, _ in pairs):
            left_whole[f"{name}.conv*"] = "grouped convolution"
        else:
            sites += _inner_sites(model, pairs, name if droppable else None)

    streams[-1].consumers.append("fc")
    sites += [
        Site(stream.name, "stream", stream.size, producers=tuple(stream.producers), consumers=tuple(stream.consumers))
        for stream in streams
        if stream.name not in left_whole
    ]
    _check_layers(model, folds)
    taps = tuple(Tap(stream.last_block, stream.name) for stream in streams if stream.last_block)
    return Structure(tuple(sites), taps, "static", tuple(folds), left_whole)


def _blocks(model: ResNet) -> Iterator[tuple[str, Block]]:
    for stage in ("layer1", "layer2", "layer3", "layer4"):
        for index, block in model.get_submodule(stage).named_children():
            if type(block) not in (BasicBlock, Bottleneck):
                raise InputError(f"{stage}.{index} is a {type(block).__name__}, which slimgate cannot prune.")
            assert isinstance(block, Block)
            yield f"{stage}.{index}", block


def _stem_pairs(model: ResNet) -> list[tuple[str, str]]:
    if not isinstance(model.conv1, nn.Sequential):
        return [("conv1", "bn1")]
    return [*_sequential_pairs(model.conv1, "conv1"), (f"conv1.{len(model.conv1) - 1}", "bn1")]


def _sequential_pairs(layers: nn.Module, name: str) -> list[tuple[str, str]]:
    """Each convolution of a sequence with the norm that follows it."""
    neighbours = pairwise(layers.named_children())
    return [(f"{name}.{a}", f"{name}.{b}") for (a, layer), (b, _) in neighbours if isinstance(layer, nn.Conv2d)]


def _inner_sites(model: ResNet, pairs: list[tuple[str, str]], block: str | None) -> list[Site]:
    return [
        Site(
            conv, "channels", _conv(model, conv).out_channels, producers=(conv, norm), consumers=(reader,), block=block
        )
        for (conv, norm), (reader, _) in pairwise(pairs)
    ]


def _conv(model: ResNet, name: str) -> nn.Conv2d:
    layer = model.get_submodule(name)
    assert isinstance(layer, nn.Conv2d)
    return layer


def _check_layers(model: ResNet, folds: list[tuple[str, str]]) -> None:
    """Refuse variants that hold per-channel state which the sites above do not cover."""
    described = {name for pair in folds for name in pair} | {"fc"}
    for name, layer in model.named_modules():
        stateful = any(True for _ in layer.parameters(recurse=False)) or hasattr(layer, "channels")
        known = name in described and type(layer) in (nn.Conv2d, nn.BatchNorm2d, nn.Linear)
        if (stateful or name in described) and not known and name and "se" not in name.split("."):
            raise InputError(f"{name} is a {type(layer).__name__}, which slimgate cannot prune.")
