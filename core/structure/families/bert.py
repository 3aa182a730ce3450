"""Text encoders of the BERT kind, which normalise after each sum."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from slimgate.core.structure.families.sublayers import Layers, Sublayer
from slimgate.core.structure.sites import Structure, spans

# What reads the stream at its end, in BERT, DistilBERT and RoBERTa.
_READERS = (".pooler.dense", "model.pre_classifier", "model.classifier.dense")
_TOKEN_HEADS = ("model.classifier", "model.qa_outputs")


def describe_bert(wrapper: Any) -> Structure:
    return _with_stream(wrapper, Layers(wrapper, list(bert_sublayers(wrapper.model))))


def describe_distilbert(wrapper: Any) -> Structure:
    return _with_stream(wrapper, Layers(wrapper, list(distilbert_sublayers(wrapper.model))))


def _with_stream(wrapper: Any, layers: Layers) -> Structure:
    """Every table writes to the stream, and every norm lies on it."""
    modules = dict(wrapper.named_modules())
    tables, norms = (
        [name for name, x in modules.items() if isinstance(x, kind)] for kind in (nn.Embedding, nn.LayerNorm)
    )
    readers = [name for name in modules if name.endswith(_READERS)] or [x for x in _TOKEN_HEADS if x in modules]
    if not readers:
        return layers.with_whole_stream()
    stream = layers.stream("stream", spans(tables), spans(readers), spans(norms), layers.taps())
    return Structure((*layers.sites(), stream), layers.taps(), "dynamic")


def bert_sublayers(model: Any) -> Iterator[Sublayer]:
    """RoBERTa has the same layers."""
    for layer in model.base_model.encoder.layer:
        attention = layer.attention.self
        yield Sublayer(
            attention,
            [attention.query, attention.key, attention.value],
            layer.attention.output.dense,
            heads=attention.num_attention_heads,
            counts=["num_attention_heads", "all_head_size"],
            paired=True,
        )
        yield Sublayer(layer.intermediate, [layer.intermediate.dense], layer.output.dense)


def distilbert_sublayers(model: Any) -> Iterator[Sublayer]:
    for layer in model.base_model.transformer.layer:
        attention = layer.attention
        projections = [attention.q_lin, attention.k_lin, attention.v_lin]
        yield Sublayer(
            attention, projections, attention.out_lin, heads=attention.n_heads, counts=["n_heads"], paired=True
        )
        yield Sublayer(layer.ffn, [layer.ffn.lin1], layer.ffn.lin2)
