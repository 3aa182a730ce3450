"""Vision transformers of timm (ViT, DeiT) and of Hugging Face."""

from typing import Any

from timm.layers import Attention, LayerScale, Mlp, PatchEmbed
from timm.models.vision_transformer import Block
from torch import nn

from slimgate.core.structure.families.sublayers import Layers, Sublayer, matches
from slimgate.core.structure.sites import Patches, Structure, spans
from slimgate.core.structure.tokens import BlockParts

_TIMM_BLOCK = BlockParts(
    "norm1",
    "attn",
    ("attn.qkv",),
    ("attn.q_norm", "attn.k_norm"),
    ("attn.proj", "attn.proj_drop", "ls1", "drop_path1"),
    ("norm2", "mlp", "ls2", "drop_path2"),
)
_HUGGING_FACE_BLOCK = BlockParts(
    "layernorm_before",
    "attention",
    ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    (),
    ("attention.o_proj", "dropout"),
    ("layernorm_after", "mlp", "dropout"),
)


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
    return _structure(Layers(model, sublayers), ["patch_embed.proj", *tokens], classifiers, norms, _timm_patches(model))


def _timm_patches(model: Any) -> Patches | None:
    embedding = model.patch_embed
    if (
        model.pos_embed is None
        or model.dynamic_img_size
        or len({*embedding.grid_size}) + len({*embedding.patch_size}) > 2
    ):
        return None
    blocks = tuple(f"blocks.{index}" for index in range(len(model.blocks))) if model.global_pool == "token" else ()
    size, side, prefix = embedding.patch_size[0], embedding.grid_size[0], model.num_prefix_tokens
    return Patches(size, side, "pos_embed", "patch_embed.img_size", prefix, blocks, _TIMM_BLOCK)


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
    embedding, patches = wrapper.model.vit.embeddings.patch_embeddings, None
    if len({*embedding.image_size}) + len({*embedding.patch_size}) == 2:
        size, blocks = embedding.patch_size[0], tuple(f"model.vit.layers.{x}" for x in range(len(sublayers) // 2))
        checked = "model.vit.embeddings.image_size"
        patches = Patches(size, embedding.image_size[0] // size, embeddings[2], checked, 1, blocks, _HUGGING_FACE_BLOCK)
    return _structure(Layers(wrapper, sublayers), embeddings, ["model.classifier"], ["model.vit.layernorm"], patches)


def _structure(
    layers: Layers, embeddings: list[str], classifiers: list[str], norms: list[str], patches: Patches | None
) -> Structure:
    stream = layers.stream("stream", spans(embeddings), spans(classifiers), spans(norms), layers.taps())
    return Structure((*layers.sites(), stream), layers.taps(), "dynamic", patches=patches)


def _is_plain(model: Any, blocks: list[str]) -> bool:
    expected: dict[str, type[nn.Module]] = {"patch_embed": PatchEmbed, "head": nn.Linear}
    for block in blocks:
        expected |= {block: Block, f"{block}.attn": Attention, f"{block}.mlp": Mlp}
        expected |= {f"{block}.attn.norm": nn.Identity, f"{block}.mlp.norm": nn.Identity}
        expected |= {f"{block}.norm1": nn.LayerNorm, f"{block}.norm2": nn.LayerNorm}
    return model.attn_pool is None and matches(model, expected) and all(b.attn.gate is None for b in model.blocks)
