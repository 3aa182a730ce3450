"""The sites of pre-norm transformer layers, from short descriptions."""

from dataclasses import dataclass

from torch import nn

from slimgate.core.pruning.sites import Branch, Site, Span, spans

_TAPS = 4


@dataclass(frozen=True)
class Sublayer:
    """Computes `x + scale(module(norm(x)))`. `firsts` and `last` are linear layers inside `module`."""

    module: str
    norm: str
    firsts: tuple[str, ...]
    last: str
    scale: str | None = None
    heads: int | None = None  # None for an MLP.
    counts: tuple[str, ...] = ()  # Attributes of `module` that are proportional to the number of heads.
    head_columns: tuple[str, ...] = ()  # Parameters of `module` with one column for each head.
    paired: bool = False  # Whether `module` returns a pair.
    droppable: bool = True

    def inside(self, names: tuple[str, ...]) -> list[str]:
        return [f"{self.module}.{name}" for name in names]

    @property
    def writer(self) -> str:
        return f"{self.module}.{self.last}"


def sublayer_sites(model: nn.Module, sublayer: Sublayer) -> list[Site]:
    name, width = sublayer.module, model.get_parameter(f"{sublayer.writer}.weight").shape[1]
    size = sublayer.heads or width
    # A fused QKV holds the site three times over.
    producers = [
        Span(first, start)
        for first in sublayer.inside(sublayer.firsts)
        for start in range(0, len(model.get_parameter(f"{first}.weight")), width)
    ]
    inner = Site(
        f"{name}.heads" if sublayer.heads else f"{name}.units",
        "heads" if sublayer.heads else "mlp",
        size,
        width // size,
        producers=(*producers, *(Span(table, unit=1) for table in sublayer.inside(sublayer.head_columns))),
        consumers=(Span(sublayer.writer),),
        counts=tuple(sublayer.inside(sublayer.counts)),
        block=name if sublayer.droppable else None,
    )
    if not sublayer.droppable:
        return [inner]
    branch = Branch(
        (sublayer.norm, name, *filter(None, [sublayer.scale])),
        sublayer.scale or sublayer.writer,
        zeroed=(name,),
        paired=sublayer.paired,
        entry=sublayer.norm,
        last=sublayer.writer,
    )
    return [Site(name, "block", 1, branch=branch), inner]


def stream_site(
    name: str,
    width: int,
    sublayers: list[Sublayer],
    producers: tuple[Span, ...],
    consumers: tuple[Span, ...],
    norms: tuple[Span, ...],
    taps: tuple[str, ...],
) -> Site:
    """The residual stream of `sublayers`, which also runs through the given layers before and after them."""
    return Site(
        name,
        "stream",
        width,
        producers=producers + spans(layer for each in sublayers for layer in (each.writer, each.scale) if layer),
        consumers=spans(first for each in sublayers for first in each.inside(each.firsts)) + consumers,
        norms=spans(each.norm for each in sublayers) + norms,
        taps=spans(taps),
    )


def spread_taps(layers: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(layers[-(-len(layers) * number // _TAPS) - 1] for number in range(1, _TAPS + 1)))


def matches(model: nn.Module, expected: dict[str, type[nn.Module]]) -> bool:
    """Whether each module is of the class that a description was written for. Any layer norm passes for another."""
    layers = dict(model.named_modules())
    return all(
        isinstance(layers.get(name), kind) if kind is nn.LayerNorm else type(layers.get(name)) is kind
        for name, kind in expected.items()
    )
