"""Text encoders of the BERT kind, which normalise after each sum."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from slimgate.core.structure.families.sublayers import Layers, Sublayer
from slimgate.core.structure.sites import Structure, spans

# What reads the stream at its end, in these families.
_READERS = (".pooler.dense", "model.pre_classifier", "model.classifier.dense")
_TOKEN_HEADS = ("model.classifier", "model.qa_outputs")


def describe_bert(wrapper: Any) -> Structure:
    return _with_stream(wrapper, Layers(wrapper, list(bert_sublayers(wrapper.model))))


def describe_distilbert(wrapper: Any) -> Structure:
    return _with_stream(wrapper, Layers(wrapper, list(distilbert_sublayers(wrapper.model))))


def describe_mpnet(wrapper: Any) -> Structure:
    return replace(_with_stream(wrapper, Layers(wrapper, list(_mpnet_sublayers(wrapper.model)))), fuses=False)


def describe_deberta(wrapper: Any) -> Structure:
    """Its projections also read the table of distances, so the stream stays whole."""
    return replace(Layers(wrapper, list(_deberta_sublayers(wrapper.model))).with_whole_stream(), fuses=False)


def _with_stream(wrapper: Any, layers: Layers) -> Structure:
    """Every table of its width writes to the stream, and every such norm lies on it. ELECTRA projects narrower ones."""
    modules, width = dict(wrapper.named_modules()), wrapper.model.config.hidden_size
    tables, norms = (
        [name for name, x in modules.items() if isinstance(x, kind) and x.weight.shape[-1] == width]
        for kind in (nn.Embedding, nn.LayerNorm)
    )
    tables += [name for name in modules if name.endswith(".embeddings_project")]
    readers = [name for name in modules if name.endswith(_READERS)] or [x for x in _TOKEN_HEADS if x in modules]
    if not readers:
        return layers.with_whole_stream()
    stream = layers.stream("stream", spans(tables), spans(readers), spans(norms), layers.taps())
    return Structure((*layers.sites(), stream), layers.taps(), "dynamic")


def _sublayers_of(
    layer: Any, attention: Any, firsts: list[nn.Linear], last: nn.Linear, head_columns: Sequence[str] = ()
) -> Iterator[Sublayer]:
    """Describes a layer that has BERT's MLP, and counts its heads as BERT does."""
    heads, counts = attention.num_attention_heads, ["num_attention_heads", "all_head_size"]
    yield Sublayer(attention, firsts, last, heads=heads, counts=counts, head_columns=head_columns, paired=True)
    yield Sublayer(layer.intermediate, [layer.intermediate.dense], layer.output.dense)


def bert_sublayers(model: Any) -> Iterator[Sublayer]:
    """RoBERTa, CamemBERT and ELECTRA have the same layers."""
    for layer in model.base_model.encoder.layer:
        attention = layer.attention.self
        firsts = [attention.query, attention.key, attention.value]
        yield from _sublayers_of(layer, attention, firsts, layer.attention.output.dense)


def _mpnet_sublayers(model: Any) -> Iterator[Sublayer]:
    for layer in model.base_model.encoder.layer:
        attention = layer.attention.attn
        yield from _sublayers_of(layer, attention, [attention.q, attention.k, attention.v], attention.o, ["kept_heads"])


def number_mpnet_heads(attention: nn.Module) -> None:
    """All layers share one position bias, of which each then takes the heads that it has left."""
    attention.register_buffer("kept_heads", torch.arange(cast(int, attention.num_attention_heads)), persistent=False)
    attention.register_forward_pre_hook(_own_bias)


def _own_bias(attention: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    states, mask, bias = args
    is_whole = len(attention.kept_heads) == int(bias.shape[1])
    return states, mask, bias if is_whole else bias.index_select(1, attention.kept_heads)


def _deberta_sublayers(model: Any) -> Iterator[Sublayer]:
    for layer in model.base_model.encoder.layer:
        attention = layer.attention.self
        # The values come first, as the only projection that runs once.
        names = "value_proj", "query_proj", "key_proj", "pos_query_proj", "pos_key_proj"
        firsts = [getattr(attention, name) for name in names if hasattr(attention, name)]
        yield from _sublayers_of(layer, attention, firsts, layer.attention.output.dense)


def distilbert_sublayers(model: Any) -> Iterator[Sublayer]:
    for layer in model.base_model.transformer.layer:
        attention = layer.attention
        projections = [attention.q_lin, attention.k_lin, attention.v_lin]
        yield Sublayer(
            attention, projections, attention.out_lin, heads=attention.n_heads, counts=["n_heads"], paired=True
        )
        yield Sublayer(layer.ffn, [layer.ffn.lin1], layer.ffn.lin2)
