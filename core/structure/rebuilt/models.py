"""The two kinds of rebuilt model: an encoder-decoder, and an encoder that is read by CTC."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from slimgate.core.structure.families.sublayers import Layers
from slimgate.core.structure.layers import Rebuilt, WideHeaded
from slimgate.core.structure.rebuilt.transformer import Cache, Context, FrameConv, Stack
from slimgate.core.structure.sites import Site, Span, Structure


class Positions(nn.Module):
    """A vector for each position or, as in T5, a bucket for each distance from a query to a key."""

    buckets: torch.Tensor | None

    def __init__(self, table: torch.Tensor | None = None, buckets: torch.Tensor | None = None) -> None:
        """`buckets` has the distance of zero in its middle. Keys beyond its ends count as at those."""
        super().__init__()
        self.table = None if table is None else nn.Embedding.from_pretrained(table.detach().clone(), freeze=False)
        self.register_buffer("buckets", buckets, persistent=False)

    def forward(self, x: torch.Tensor, start: int = 0) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The tokens with their positions, and the buckets. `start` tokens have come before these."""
        if self.table is not None:
            return x + self.table.weight[start : start + x.shape[1]], None
        assert self.buckets is not None
        places, reach = torch.arange(start + x.shape[1], device=x.device), len(self.buckets) // 2
        return x, self.buckets[(places - places[start:, None]).clamp(-reach, reach) + reach]


class EncoderDecoder(Rebuilt, WideHeaded):
    def __init__(
        self,
        embedding: nn.Embedding,
        encoder: tuple[Positions, Stack],
        decoder: tuple[Positions, Stack],
        head: nn.Linear,
        embedding_scale: float = 1.0,
        convolutions: list[FrameConv] | None = None,
    ) -> None:
        """With `convolutions`, the source is a spectrogram and not a text."""
        super().__init__()
        self.convolutions = nn.Sequential(*convolutions or ())
        self.embedding, self.embedding_scale = embedding, embedding_scale
        self.source_positions, self.encoder = encoder
        self.positions, self.decoder = decoder
        self.head = head

    def forward(self, source: torch.Tensor, decoder_input_ids: torch.Tensor, *masks: torch.Tensor) -> torch.Tensor:
        """The logits after each of the decoder's tokens."""
        return self.head(self.states(source, decoder_input_ids, *masks))

    def states(self, source: torch.Tensor, ids: torch.Tensor, *masks: torch.Tensor) -> torch.Tensor:
        """Of the masks, the second is the source's. The decoder's padding is last, and so unseen by its tokens."""
        return self.decode(ids, self.encode(source, masks[1] if len(masks) > 1 else None))

    def encode(self, source: torch.Tensor, mask: torch.Tensor | None = None, cache: Cache | None = None) -> Context:
        """Gives the decoder's context. A `cache` is filled with the keys and values of the encoder's attentions."""
        x = self.convolutions(source) if len(self.convolutions) else self.embedding(source) * self.embedding_scale
        x, buckets = self.source_positions(x)
        bias = None if mask is None else _bias(mask[:, None, None].bool(), x)
        return Context(source=self.encoder(x, Context(bias, buckets=buckets, cache=cache)), source_bias=bias)

    def decode(self, ids: torch.Tensor, context: Context, start: int = 0) -> torch.Tensor:
        """`start` tokens are in the context's cache."""
        x, buckets = self.positions(self.embedding(ids) * self.embedding_scale, start)
        places = torch.arange(start + ids.shape[1], device=ids.device)
        return self.decoder(x, replace(context, bias=_bias(places <= places[start:, None], x), buckets=buckets))

    def describe(self, shape: tuple[int, ...]) -> Structure:
        """`shape` has the positions of a usual source, and the tokens that are written for it."""
        structure = Layers(self, [*self.encoder.sublayers(), *self.decoder.sublayers()]).with_whole_stream()
        crossing = {name for name, module in self.named_modules() if getattr(module, "is_cross", False)}
        sites = [
            replace(site, density=shape[0] / shape[1]) if site.name.removesuffix(".heads") in crossing else site
            for site in structure.sites
        ]
        # The keys and values of a cross-attention are computed once, with the encoder.
        once = {f"{name}.{part}" for name in crossing for part in ("key", "value")}
        decoding = (f"decoder.{name}" for name, layer in self.decoder.named_modules() if isinstance(layer, nn.Linear))
        stepwise = ("head", *(name for name in decoding if name not in once))
        return replace(structure, sites=tuple(sites), stepwise=stepwise, any_layout=False)


def _bias(visible: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(like.dtype)


class CtcEncoder(Rebuilt):
    """wav2vec2 and HuBERT. The recordings of a batch are of one length."""

    def __init__(
        self,
        convolutions: list[FrameConv],
        projection: tuple[nn.Module, nn.Linear],
        positions: nn.Conv1d,
        encoder: Stack,
        symbols: nn.Linear,
    ) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(*convolutions)
        self.feature_norm, self.projection = projection
        self.positions, self.encoder, self.symbols = positions, encoder, symbols

    def forward(self, input_values: torch.Tensor) -> torch.Tensor:
        """Turns (batch, sample) into the logits of each frame."""
        x = self.projection(self.feature_norm(self.convolutions(input_values[..., None])))
        # A kernel of even size gives one frame too many.
        positions = self.positions(x.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)
        return self.symbols(self.encoder(x + functional.gelu(positions), Context()))

    def describe(self, shape: tuple[int, ...]) -> Structure:
        structure = Layers(self, list(self.encoder.sublayers())).with_whole_stream()
        return replace(structure, sites=(*self._channel_sites(), *structure.sites), any_layout=False)

    def _channel_sites(self) -> list[Site]:
        """Finds the channels between two convolutions.

        The second reads each channel once for every frame of its window.
        """
        sites, convolutions = [], [module for module in self.convolutions if isinstance(module, FrameConv)]
        for number, (first, second) in enumerate(pairwise(convolutions)):
            name, width = f"convolutions.{number}", first.linear.out_features
            norm = () if isinstance(first.norm, nn.Identity) else (Span(f"{name}.norm"),)
            mixes_channels = isinstance(first.norm, nn.LayerNorm)
            reading = tuple(Span(f"convolutions.{number + 1}.linear", tap * width) for tap in range(second.size))
            producers, norms = (Span(f"{name}.linear"), *norm), norm if mixes_channels else ()
            sites.append(Site(name, "channels", width, producers=producers, consumers=reading, norms=norms))
        return sites
