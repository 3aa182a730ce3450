"""Text encoders of the BERT kind, which normalise after each sum."""

from collections.abc import Iterator
from typing import Any

from slimgate.core.structure.families.sublayers import Sublayer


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
