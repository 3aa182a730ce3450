"""Encoders that normalise before each sub-layer: ModernBERT, and the towers of CLIP and SigLIP."""

from dataclasses import replace
from typing import Any

from slimgate.core.structure.families.sublayers import Layers, Sublayer
from slimgate.core.structure.sites import Structure


def describe_modernbert(wrapper: Any) -> Structure:
    """Most of its layers see only a window of the tokens."""
    sublayers = []
    for layer in wrapper.model.base_model.layers:
        attention, heads = layer.attn, wrapper.model.config.num_attention_heads
        sublayers += [
            Sublayer(attention, [attention.Wqkv], attention.Wo, norm=layer.attn_norm, heads=heads, paired=True),
            Sublayer(layer.mlp, [layer.mlp.Wi], layer.mlp.Wo, norm=layer.mlp_norm),
        ]
    return replace(Layers(wrapper, sublayers).with_whole_stream(), fuses=False)


def describe_tower(wrapper: Any) -> Structure | None:
    """Describes a tower that is used as an embedder. A classifier on it is left to the graph."""
    if hasattr(wrapper.model, "classifier"):
        return None
    tower, sublayers = wrapper.model.base_model, []
    for layer in tower.encoder.layers:
        attention, mlp = layer.self_attn, layer.mlp
        firsts, heads = [attention.q_proj, attention.k_proj, attention.v_proj], attention.num_heads
        sublayers += [
            Sublayer(attention, firsts, attention.out_proj, norm=layer.layer_norm1, heads=heads, paired=True),
            Sublayer(mlp, [mlp.fc1], mlp.fc2, norm=layer.layer_norm2),
        ]
    return replace(Layers(wrapper, sublayers).with_whole_stream(), fuses="vision" in tower.config.model_type)
