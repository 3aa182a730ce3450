"""The sites of transformer layers, from short descriptions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.structure.sites import Branch, Site, Span, Structure, spans

_TAPS = 4


@dataclass(frozen=True)
class Sublayer:
    """The attention or the MLP of a transformer layer, whose result is added to the stream. See docs/developing.md."""

    module: nn.Module
    firsts: Sequence[nn.Linear]  # These read the stream,
    last: nn.Linear  # and this writes to it. It lies in `module`, or runs straight after it.
    _: KW_ONLY
    norm: nn.Module | None = None  # This comes before `module`. A norm after the sum is no part of the sub-layer.
    scale: nn.Module | None = None  # One factor for each channel, after `last`.
    after: nn.Module | None = None  # A norm between `last` and the sum.
    parts: Sequence[int] = ()  # The widths within a fused first layer, if they differ.
    # This counts the heads of keys and values, which take their queries with them. None for an MLP.
    heads: int | None = None
    counts: Sequence[str] = ()  # Attributes of `module` that are proportional to the number of heads.
    head_columns: Sequence[str] = ()  # Parameters of `module` with one column for each head.
    paired: bool = False  # Whether `module` returns a pair.
    droppable: bool = True


class Layers:
    """A model's sub-layers, which this turns into sites."""

    def __init__(self, model: nn.Module, sublayers: Sequence[Sublayer]) -> None:
        self._sublayers = sublayers
        self._names = {module: name for name, module in model.named_modules()}
        for sublayer in sublayers:
            if not all(isinstance(x, nn.Linear) and x in self._names for x in (*sublayer.firsts, sublayer.last)):
                raise InputError(f"The description of {type(sublayer.module).__name__} must name its nn.Linear layers.")

    def sites(self) -> list[Site]:
        return [site for sublayer in self._sublayers for site in self._sites(sublayer)]

    def taps(self) -> tuple[str, ...]:
        """A few of the layers that hold the sub-layers, spread over the depth."""
        mlps = [self._names[sublayer.module] for sublayer in self._sublayers if not sublayer.heads]
        layers = [name.rpartition(".")[0] for name in mlps if "." in name]
        return tuple(dict.fromkeys(layers[-(-len(layers) * n // _TAPS) - 1] for n in range(1, _TAPS + 1) if layers))

    def stream(
        self,
        name: str,
        producers: tuple[Span, ...],
        consumers: tuple[Span, ...],
        norms: tuple[Span, ...],
        taps: tuple[str, ...],
    ) -> Site:
        """The residual stream, which also runs through the given layers before and after the sub-layers."""
        return Site(
            name,
            "stream",
            self._sublayers[0].last.out_features,
            producers=producers + spans(x for each in self._sublayers for x in self._named(each.last, each.scale)),
            consumers=spans(x for each in self._sublayers for x in self._named(*each.firsts)) + consumers,
            norms=spans(x for each in self._sublayers for x in self._named(each.norm)) + norms,
            taps=spans(taps),
        )

    def with_whole_stream(self) -> Structure:
        return Structure(tuple(self.sites()), self.taps(), "dynamic", left_whole={"stream": "tied to the embeddings"})

    def _sites(self, sublayer: Sublayer) -> list[Site]:
        name, last, width = self._names[sublayer.module], self._names[sublayer.last], sublayer.last.in_features
        size = sublayer.heads or width
        # A fused QKV holds the site three times over, and shared keys and values are narrower than it.
        producers = [
            Span(self._names[first], start, first.out_features // size if first.out_features < width else None)
            for first in sublayer.firsts
            for start in range(0, first.out_features, width)
        ]
        if parts := sublayer.parts:
            producers = [Span(producers[0].layer, sum(parts[:n]), part // size) for n, part in enumerate(parts)]
        inner = Site(
            f"{name}.heads" if sublayer.heads else f"{name}.units",
            "heads" if sublayer.heads else "mlp",
            size,
            width // size,
            producers=(*producers, *(Span(f"{name}.{table}", unit=1) for table in sublayer.head_columns)),
            consumers=(Span(last),),
            counts=tuple(f"{name}.{count}" for count in sublayer.counts),
            block=name if sublayer.droppable else None,
        )
        if not sublayer.droppable:
            return [inner]
        outside = None if last.startswith(f"{name}.") else sublayer.last
        branch = Branch(
            self._named(sublayer.norm, sublayer.module, outside, sublayer.scale, sublayer.after),
            self._named(sublayer.after, sublayer.scale, sublayer.last)[0],
            zeroed=(name,),
            paired=sublayer.paired,
            entry=None if sublayer.after else self._named(sublayer.norm, *sublayer.firsts)[0],
            last=last,
        )
        return [Site(name, "block", 1, branch=branch), inner]

    def _named(self, *modules: nn.Module | None) -> tuple[str, ...]:
        return tuple(self._names[module] for module in modules if module is not None)


def matches(model: nn.Module, expected: dict[str, type[nn.Module]]) -> bool:
    """Whether each module is of the class that a description was written for. Any layer norm passes for another."""
    layers = dict(model.named_modules())
    return all(
        isinstance(layers.get(name), kind) if kind is nn.LayerNorm else type(layers.get(name)) is kind
        for name, kind in expected.items()
    )
