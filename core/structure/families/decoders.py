"""Causal language models. The first attention stays, because transformers reads the cache's length from it."""

from collections.abc import Iterator
from typing import Any

from slimgate.core.structure.families.sublayers import Sublayer


def gpt2_sublayers(model: Any) -> Iterator[Sublayer]:
    for index, layer in enumerate(model.base_model.h):
        yield Sublayer(
            layer.attn,
            [layer.attn.c_attn],
            layer.attn.c_proj,
            norm=layer.ln_1,
            heads=layer.attn.num_heads,
            counts=["num_heads", "split_size"],
            paired=True,
            droppable=index > 0,
        )
        yield Sublayer(layer.mlp, [layer.mlp.c_fc], layer.mlp.c_proj, norm=layer.ln_2)


def llama_sublayers(model: Any) -> Iterator[Sublayer]:
    for index, layer in enumerate(model.base_model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        yield Sublayer(
            attention,
            [attention.q_proj, attention.k_proj, attention.v_proj],
            attention.o_proj,
            norm=layer.input_layernorm,
            heads=model.config.num_key_value_heads,
            paired=True,
            droppable=index > 0,
        )
        yield Sublayer(mlp, [mlp.gate_proj, mlp.up_proj], mlp.down_proj, norm=layer.post_attention_layernorm)
