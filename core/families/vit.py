"""Vision transformers of timm (ViT, DeiT) and of Hugging Face."""

from typing import Any

from timm.layers import Attention, LayerScale, Mlp, PatchEmbed
from timm.models.vision_transformer import Block
from torch import nn

from slimgate.core.families.sublayers import Sublayer, matches, spread_taps, stream_site, sublayer_sites
from slimgate.core.pruning.sites import Structure, spans


def describe_timm_vit(model: Any) -> Structure | None:
    blocks = [f"blocks.{index}" for index in range(len(model.blocks))]
    if not _is_plain(model, blocks):
        return None
    layers, sublayers = dict(model.named_modules()), []
    for block in blocks:
        first, second = (
            name if isinstance(layers[name], LayerScale) else None for name in (f"{block}.ls1", f"{block}.ls2")
        )
        heads, counts = layers[f"{block}.attn"].num_heads, ("num_heads", "attn_dim")
        sublayers += [
            Sublayer(f"{block}.attn", f"{block}.norm1", ("qkv",), "proj", first, heads, counts),
            Sublayer(f"{block}.mlp", f"{block}.norm2", ("fc1",), "fc2", second),
        ]
    tokens = [
        name for name in ("cls_token", "dist_token", "reg_token", "pos_embed") if getattr(model, name, None) is not None
    ]
    classifiers = [name for name in ("head", "head_dist") if name in layers]
    norms = [
        name for name in ("patch_embed.norm", "norm_pre", "norm", "fc_norm") if isinstance(layers[name], nn.LayerNorm)
    ]
    return _structure(model, model.embed_dim, blocks, sublayers, ["patch_embed.proj", *tokens], classifiers, norms)


def describe_hugging_face_vit(model: Any) -> Structure:
    config, sublayers = model.model.config, []
    blocks = [f"model.vit.layers.{index}" for index in range(config.num_hidden_layers)]
    for block in blocks:
        sublayers += [
            Sublayer(
                f"{block}.attention",
                f"{block}.layernorm_before",
                ("q_proj", "k_proj", "v_proj"),
                "o_proj",
                heads=config.num_attention_heads,
                counts=("num_attention_heads",),
                paired=True,
            ),
            Sublayer(f"{block}.mlp", f"{block}.layernorm_after", ("fc1",), "fc2"),
        ]
    embeddings = [
        f"model.vit.embeddings.{name}" for name in ("patch_embeddings.projection", "cls_token", "position_embeddings")
    ]
    return _structure(
        model, config.hidden_size, blocks, sublayers, embeddings, ["model.classifier"], ["model.vit.layernorm"]
    )


def _structure(
    model: nn.Module,
    width: int,
    blocks: list[str],
    sublayers: list[Sublayer],
    embeddings: list[str],
    classifiers: list[str],
    norms: list[str],
) -> Structure:
    taps = spread_taps(blocks)
    stream = stream_site("stream", width, sublayers, spans(embeddings), spans(classifiers), spans(norms), taps)
    return Structure((*(site for each in sublayers for site in sublayer_sites(model, each)), stream), taps, "dynamic")


def _is_plain(model: Any, blocks: list[str]) -> bool:
    expected: dict[str, type[nn.Module]] = {"patch_embed": PatchEmbed, "head": nn.Linear}
    for block in blocks:
        expected |= {block: Block, f"{block}.attn": Attention, f"{block}.mlp": Mlp}
        expected |= {f"{block}.attn.norm": nn.Identity, f"{block}.mlp.norm": nn.Identity}
        expected |= {f"{block}.norm1": nn.LayerNorm, f"{block}.norm2": nn.LayerNorm}
    return model.attn_pool is None and matches(model, expected) and all(b.attn.gate is None for b in model.blocks)
