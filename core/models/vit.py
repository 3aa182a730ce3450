"""timm vision transformers."""

from timm.layers import Attention, LayerScale, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from slimgate.core.errors import InputError
from slimgate.core.pruning.sites import Branch, Site, Structure, Tap

_TAPS = 4


def describe_vit(model: VisionTransformer) -> Structure:
    _check_layers(model)
    sites = []
    tokens = [name for name in ("cls_token", "reg_token", "pos_embed") if getattr(model, name) is not None]
    writers, readers = ["patch_embed.proj", *tokens], []

    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block) and isinstance(block.attn, Attention)
        for number, part, first, last in ((1, "attn", "qkv", "proj"), (2, "mlp", "fc1", "fc2")):
            name, norm, scale = (f"blocks.{index}.{child}" for child in (part, f"norm{number}", f"ls{number}"))
            first, last = f"{name}.{first}", f"{name}.{last}"
            scales = [scale] if isinstance(model.get_submodule(scale), LayerScale) else []
            branch = Branch(norm, last, scale if scales else last, bypassed=(norm, scale), zeroed=(name,))
            sites.append(Site(name, "block", 1, branch=branch))
            if part == "attn":
                size, unit = block.attn.num_heads, block.attn.head_dim
                sites.append(Site(f"{name}.heads", "heads", size, unit, (first,), (last,), block=name))
            else:
                sites.append(
                    Site(
                        f"{name}.units",
                        "mlp",
                        len(model.get_parameter(f"{first}.weight")),
                        1,
                        (first,),
                        (last,),
                        block=name,
                    )
                )
            writers += [last, *scales]
            readers.append(first)

    norms = tuple(
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.LayerNorm) and not name.endswith(("q_norm", "k_norm"))
    )
    sites.append(Site("stream", "stream", model.embed_dim, 1, tuple(writers), (*readers, "head"), norms))
    depth = len(model.blocks)
    tapped = sorted({-(-depth * number // _TAPS) - 1 for number in range(1, _TAPS + 1)})
    return Structure(tuple(sites), tuple(Tap(f"blocks.{index}", "stream") for index in tapped), "dynamic")


def _check_layers(model: VisionTransformer) -> None:
    expected: dict[str, tuple[type, ...]] = {"patch_embed": (PatchEmbed,), "head": (nn.Linear,)}
    if model.attn_pool is not None:
        raise InputError("attn_pool is attention pooling, which slimgate cannot prune.")
    for index in range(len(model.blocks)):
        block = f"blocks.{index}"
        expected |= {block: (Block,), f"{block}.attn": (Attention,), f"{block}.mlp": (Mlp,)}
        expected |= {f"{block}.attn.norm": (nn.Identity,), f"{block}.mlp.norm": (nn.Identity,)}
        expected |= {f"{block}.norm1": (nn.LayerNorm,), f"{block}.norm2": (nn.LayerNorm,)}
    for name, types in expected.items():
        layer = model.get_submodule(name)
        if not isinstance(layer, types) or (isinstance(layer, Attention) and layer.gate is not None):
            raise InputError(f"{name} is a kind of {type(layer).__name__} that slimgate cannot prune.")
