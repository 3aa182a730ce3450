"""timm's Swin transformers."""

from typing import Any

from timm.layers import Mlp, PatchEmbed
from timm.models.swin_transformer import PatchMerging, SwinTransformerBlock, WindowAttention
from torch import nn

from slimgate.core.structure.families.sublayers import Layers, Sublayer, matches
from slimgate.core.structure.sites import Site, Span, Structure, spans

_MERGED_PATCHES = 4


def describe_swin(model: Any) -> Structure | None:
    stages = {
        f"layers.{number}": [f"layers.{number}.blocks.{index}" for index in range(len(stage.blocks))]
        for number, stage in enumerate(model.layers)
    }
    if not _is_plain(model, stages):
        return None
    sites: list[Site] = []
    taps = []
    writer, entry_norms = "patch_embed.proj", spans(["patch_embed.norm"])
    for (stage, blocks), following in zip(stages.items(), [*list(stages)[1:], None], strict=True):
        layers = Layers(model, [sublayer for block in blocks for sublayer in _sublayers(model.get_submodule(block))])
        sites += layers.sites()
        width = len(model.get_parameter(f"{writer}.weight"))
        # Patch merging lays four neighbours side by side, normalises them together and projects them.
        starts = range(0, _MERGED_PATCHES * width, width) if following else range(1)
        norm, reader = (
            (f"{following}.downsample.norm", f"{following}.downsample.reduction") if following else ("norm", "head.fc")
        )
        norms, readers = (tuple(Span(layer, start) for start in starts) for layer in (norm, reader))
        taps.append(writer if following else norm)
        sites.append(layers.stream(f"{stage}.stream", spans([writer]), readers, entry_norms + norms, (taps[-1],)))
        writer, entry_norms = reader, ()
    return Structure(tuple(sites), tuple(taps), "dynamic")


def _sublayers(block: Any) -> list[Sublayer]:
    attention = Sublayer(
        block.attn,
        [block.attn.qkv],
        block.attn.proj,
        norm=block.norm1,
        heads=block.attn.num_heads,
        counts=["num_heads"],
        head_columns=["relative_position_bias_table"],
        droppable=False,  # The block itself cuts the windows and joins them again.
    )
    return [attention, Sublayer(block.mlp, [block.mlp.fc1], block.mlp.fc2, norm=block.norm2)]


def _is_plain(model: nn.Module, stages: dict[str, list[str]]) -> bool:
    expected: dict[str, type[nn.Module]] = {"patch_embed": PatchEmbed, "norm": nn.LayerNorm, "head.fc": nn.Linear}
    for number, (stage, blocks) in enumerate(stages.items()):
        expected[f"{stage}.downsample"] = PatchMerging if number else nn.Identity
        for block in blocks:
            expected |= {block: SwinTransformerBlock, f"{block}.attn": WindowAttention, f"{block}.mlp": Mlp}
    return matches(model, expected)
