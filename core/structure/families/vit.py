"""Vision transformers of timm (ViT, DeiT) and of Hugging Face (ViT, DINOv2)."""

from dataclasses import replace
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
_DINOV2_BLOCK = replace(
    _HUGGING_FACE_BLOCK,
    norm="norm1",
    after_attention=("attention.o_proj", "layer_scale1", "drop_path"),
    mlp=("norm2", "mlp", "layer_scale2", "drop_path"),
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
    classifiers = [name for name in ("head", "head_dist") if isinstance(layers.get(name), nn.Linear)]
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
    return Patches(size, side, "pos_embed", "patch_embed.img_size", prefix, blocks, _TIMM_BLOCK, model.embed_dim)


def describe_hugging_face_vit(wrapper: Any) -> Structure:
    vit, sublayers = wrapper.model.base_model, []
    at, classifiers = ("model", []) if vit is wrapper.model else ("model.vit", ["model.classifier"])
    for layer in vit.layers:
        mlp = Sublayer(layer.mlp, [layer.mlp.fc1], layer.mlp.fc2, norm=layer.layernorm_after)
        sublayers += [_attention(layer.attention, layer.layernorm_before), mlp]
    embeddings = [f"{at}.embeddings.{x}" for x in ("patch_embeddings.projection", "cls_token", "position_embeddings")]
    patches = _hugging_face_patches(vit, at, [f"{at}.layers.{x}" for x in range(len(vit.layers))], _HUGGING_FACE_BLOCK)
    return _structure(Layers(wrapper, sublayers), embeddings, classifiers, [f"{at}.layernorm"], patches)


def describe_dinov2(wrapper: Any) -> Structure | None:
    """Describes DINOv2 as an embedder. Its classifier also reads the patches, and is left to the graph."""
    model, sublayers = wrapper.model, []
    if model is not model.base_model:
        return None
    for layer in model.encoder.layer:
        mlp = layer.mlp
        *firsts, last = (
            (mlp.gate_proj, mlp.up_proj, mlp.down_proj) if model.config.use_swiglu_ffn else (mlp.fc1, mlp.fc2)
        )
        sublayers += [
            _attention(layer.attention, layer.norm1, layer.layer_scale1),
            Sublayer(mlp, firsts, last, norm=layer.norm2, scale=layer.layer_scale2),
        ]
    blocks = [f"model.encoder.layer.{x}" for x in range(len(model.encoder.layer))]
    patches = _hugging_face_patches(model, "model", blocks, _DINOV2_BLOCK)
    if patches:
        patches = replace(patches, image_size="model.embeddings.patch_embeddings.image_size")
    return _structure(Layers(wrapper, sublayers), [], [], [], patches)


def _attention(attention: Any, norm: nn.Module, scale: nn.Module | None = None) -> Sublayer:
    return Sublayer(
        attention,
        [attention.q_proj, attention.k_proj, attention.v_proj],
        attention.o_proj,
        norm=norm,
        scale=scale,
        heads=attention.num_attention_heads,
        counts=["num_attention_heads"],
        paired=True,
    )


def _hugging_face_patches(model: Any, at: str, blocks: list[str], parts: BlockParts) -> Patches | None:
    embedding = model.embeddings.patch_embeddings
    if len({*embedding.image_size}) + len({*embedding.patch_size}) > 2:
        return None
    size, names = embedding.patch_size[0], (f"{at}.embeddings.position_embeddings", f"{at}.embeddings.image_size")
    return Patches(size, embedding.image_size[0] // size, *names, 1, tuple(blocks), parts, model.config.hidden_size)


def _structure(
    layers: Layers, embeddings: list[str], classifiers: list[str], norms: list[str], patches: Patches | None
) -> Structure:
    if not classifiers:  # The stream is the output.
        return replace(layers.with_whole_stream(), patches=patches)
    stream = layers.stream("stream", spans(embeddings), spans(classifiers), spans(norms), layers.taps())
    return Structure((*layers.sites(), stream), layers.taps(), "dynamic", patches=patches)


def _is_plain(model: Any, blocks: list[str]) -> bool:
    expected: dict[str, type[nn.Module]] = {"patch_embed": PatchEmbed}
    expected["head"] = nn.Linear if model.num_classes else nn.Identity
    for block in blocks:
        expected |= {block: Block, f"{block}.attn": Attention, f"{block}.mlp": Mlp}
        expected |= {f"{block}.attn.norm": nn.Identity, f"{block}.mlp.norm": nn.Identity}
        expected |= {f"{block}.norm1": nn.LayerNorm, f"{block}.norm2": nn.LayerNorm}
    return model.attn_pool is None and matches(model, expected) and all(b.attn.gate is None for b in model.blocks)
