"""Causal language models. The first attention stays, because transformers reads the cache's length from it."""

from collections.abc import Iterator
from typing import Any

from slimgate.core.structure.families.sublayers import Sublayer

LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3")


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
        attention, mlp, groups = layer.self_attn, layer.mlp, model.config.num_key_value_heads
        # Gemma 3 has a norm after each branch too. The first has the name that the others give to the MLP's.
        is_gemma, is_phi = hasattr(layer, "pre_feedforward_layernorm"), hasattr(attention, "qkv_proj")
        yield Sublayer(
            attention,
            [attention.qkv_proj] if is_phi else [attention.q_proj, attention.k_proj, attention.v_proj],
            attention.o_proj,
            norm=layer.input_layernorm,
            after=layer.post_attention_layernorm if is_gemma else None,
            parts=[attention.o_proj.in_features, *[groups * attention.head_dim] * 2] if is_phi else (),
            heads=groups,
            counts=["num_key_value_heads"] if is_phi else (),
            paired=True,
            droppable=index > 0,
        )
        yield Sublayer(
            mlp,
            [mlp.gate_up_proj] if is_phi else [mlp.gate_proj, mlp.up_proj],
            mlp.down_proj,
            norm=layer.pre_feedforward_layernorm if is_gemma else layer.post_attention_layernorm,
            after=layer.post_feedforward_layernorm if is_gemma else None,
        )


class OwnHeads:
    """Stands in for the configuration of an attention of Phi-3, which reads its number of queries from there."""

    def __init__(self, attention: Any) -> None:
        self._attention, self._shared = attention, attention.config

    @property
    def num_attention_heads(self) -> int:
        return self._attention.num_key_value_heads * self._attention.num_key_value_groups

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # A copy asks for those before it has its attributes.
            raise AttributeError(name)
        return getattr(self._shared, name)


def stock_settings(model: Any) -> dict[str, int]:
    """What changes in the configuration of a cut model whose layers are all alike."""
    if model.config.model_type == "gpt2":
        return {"n_inner": model.base_model.h[0].mlp.c_proj.in_features}
    layer = model.base_model.layers[0]
    attention, heads = layer.self_attn, layer.self_attn.o_proj.in_features // layer.self_attn.head_dim
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads // attention.num_key_value_groups}
    return sizes | {"head_dim": attention.head_dim, "intermediate_size": layer.mlp.down_proj.in_features}


def stock_heads(config: Any) -> tuple[int, ...]:
    """The numbers of key heads that transformers can build. None, if the family is not one of these."""
    if config.model_type not in LIKE_LLAMA:
        return (config.n_head,) if config.model_type == "gpt2" else ()
    groups = config.num_key_value_heads
    if config.rope_parameters.get("rope_type") == "longrope":  # Its factors are counted by the stream and the heads.
        return (groups,)
    sharing = config.num_attention_heads // groups
    # Some of the configurations insist on this, and others derive the size of a head from it.
    return tuple(
        count for count in range(1, groups + 1) if count == groups or not config.hidden_size % (count * sharing)
    )
