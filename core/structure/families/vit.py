"""Vision transformers of timm (ViT, DeiT) and of Hugging Face."""

from typing import Any

from timm.layers import Attention, LayerScale, Mlp, PatchEmbed
from timm.models.vision_transformer import Block
from torch import nn

from slimgate.core.structure.families.sublayers import Layers, Sublayer, matches
from slimgate.core.structure.sites import Structure, spans


def describe_timm_vit(model: Any) -> Structure | None:
    if not _is_plain(model, [f"blocks.{index}" for index in range(len(model.blocks))]):
        return None
    layers, sublayers = dict(model.named_modules()), []
    for block in model.blocks:
        attention, mlp, counts = block.attn, block.mlp, ("num_heads", "attn_dim")
        first, second = (scale if isinstance(scale, LayerScale) else None for scale in (block.ls1, block.ls2))
        sublayers += [
            Sublayer(
                attention,
                [attention.qkv],
                attention.proj,
                norm=block.norm1,
                scale=first,
                heads=attention.num_heads,
                counts=counts,
            ),
            Sublayer(mlp, [mlp.fc1], mlp.fc2, norm=block.norm2, scale=second),
        ]
    tokens = [
        name for name in ("cls_token", "dist_token", "reg_token", "pos_embed") if getattr(model, name, None) is not None
    ]
    classifiers = [name for name in ("head", "head_dist") if name in layers]
    norms = [
        name for name in ("patch_embed.norm", "norm_pre", "norm", "fc_norm") if isinstance(layers[name], nn.LayerNorm)
    ]
    return _structure(Layers(model, sublayers), ["patch_embed.proj", *tokens], classifiers, norms)


def describe_hugging_face_vit(wrapper: Any) -> Structure:
    sublayers = []
    for layer in wrapper.model.vit.layers:
        attention, mlp = layer.attention, layer.mlp
        sublayers += [
            Sublayer(
                attention,
                [attention.q_proj, attention.k_proj, attention.v_proj],
                attention.o_proj,
                norm=layer.layernorm_before,
                heads=attention.num_attention_heads,
                counts=["num_attention_heads"],
                paired=True,
            ),
            Sublayer(mlp, [mlp.fc1], mlp.fc2, norm=layer.layernorm_after),
        ]
    embeddings = [
        f"model.vit.embeddings.{name}" for name in ("patch_embeddings.projection", "cls_token", "position_embeddings")
    ]
    return _structure(Layers(wrapper, sublayers), embeddings, ["model.classifier"], ["model.vit.layernorm"])


def _structure(layers: Layers, embeddings: list[str], classifiers: list[str], norms: list[str]) -> Structure:
    stream = layers.stream("stream", spans(embeddings), spans(classifiers), spans(norms), layers.taps())
    return Structure((*layers.sites(), stream), layers.taps(), "dynamic")


def _is_plain(model: Any, blocks: list[str]) -> bool:
    expected: dict[str, type[nn.Module]] = {"patch_embed": PatchEmbed, "head": nn.Linear}
    for block in blocks:
        expected |= {block: Block, f"{block}.attn": Attention, f"{block}.mlp": Mlp}
        expected |= {f"{block}.attn.norm": nn.Identity, f"{block}.mlp.norm": nn.Identity}
        expected |= {f"{block}.norm1": nn.LayerNorm, f"{block}.norm2": nn.LayerNorm}
    return model.attn_pool is None and matches(model, expected) and all(b.attn.gate is None for b in model.blocks)
