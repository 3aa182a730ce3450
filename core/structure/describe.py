"""Find the description that fits a model: one of ours, one that another package adds, or its traced graph."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib import metadata
from typing import Any

from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import FAMILIES, load_plugin
from slimgate.core.structure.adapter import Adapter
from slimgate.core.structure.dense.models import DenseModel
from slimgate.core.structure.dense.query_decoder import QueryDecoder
from slimgate.core.structure.families.bert import describe_bert, describe_deberta, describe_distilbert, describe_mpnet
from slimgate.core.structure.families.decoders import LIKE_LLAMA, gpt2_sublayers, llama_sublayers, stock_heads
from slimgate.core.structure.families.encoders import describe_modernbert, describe_tower
from slimgate.core.structure.families.sublayers import Layers, Sublayer
from slimgate.core.structure.families.swin import describe_swin
from slimgate.core.structure.families.vit import describe_dinov2, describe_hugging_face_vit, describe_timm_vit
from slimgate.core.structure.graph.find_sites import describe_traced
from slimgate.core.structure.graph.recorder import Shape
from slimgate.core.structure.layers import Causal, Wrapper, is_language_model
from slimgate.core.structure.rebuilt.models import CtcEncoder, EncoderDecoder
from slimgate.core.structure.sites import Structure

# Gives None for a variant that it does not cover.
Family = Callable[[Any], Structure | None]


def _by_sublayers(list_sublayers: Callable[[Any], Iterable[Sublayer]]) -> Family:
    return lambda model: Layers(model, list(list_sublayers(_unwrapped(model)))).with_whole_stream()


# By the backbone's class, so that any head will do, and by its name, so that no unused library is imported.
_FAMILIES: dict[str, Family] = {
    "timm.models.vision_transformer.VisionTransformer": describe_timm_vit,
    "timm.models.deit.VisionTransformerDistilled": describe_timm_vit,
    "timm.models.swin_transformer.SwinTransformer": describe_swin,
    "transformers.ViTModel": describe_hugging_face_vit,
    "transformers.Dinov2Model": describe_dinov2,
    "transformers.BertModel": describe_bert,
    "transformers.RobertaModel": describe_bert,
    "transformers.XLMRobertaModel": describe_bert,
    "transformers.CamembertModel": describe_bert,
    "transformers.ElectraModel": describe_bert,
    "transformers.MPNetModel": describe_mpnet,
    "transformers.DebertaV2Model": describe_deberta,
    "transformers.ModernBertModel": describe_modernbert,
    **{
        f"transformers.{name}{tower}Model": describe_tower
        for name in ("CLIP", "Siglip")
        for tower in ("Text", "Vision")
    },
    "transformers.DistilBertModel": describe_distilbert,
    "transformers.GPT2Model": _by_sublayers(gpt2_sublayers),
    "transformers.LlamaModel": _by_sublayers(llama_sublayers),
}


def describe(model: nn.Module, shape: Shape) -> Structure:
    """The sites of an unpruned model that takes inputs of this shape."""
    if isinstance(model, EncoderDecoder | CtcEncoder):
        return model.describe(shape)
    if isinstance(model, Adapter):
        return replace(describe_traced(model, shape), scaling=model.scaling)
    if isinstance(model, DenseModel):
        structure, decoder = describe_traced(model, shape), QueryDecoder.find(model)
        if decoder:
            detached = (site.name for site in structure.sites if decoder.is_detached(site.name))
            structure = structure.leaving(dict.fromkeys(detached, "it picks or moves the queries, with no gradient"))
        taps = tuple(tap for tap in structure.taps if not (decoder and decoder.is_unsteady(tap)))
        return replace(structure, taps=taps, scaling=model.scaling, query_decoder=decoder)
    family = find_family(model)
    structure = (family(model) if family else None) or describe_traced(model, shape)
    return (
        replace(structure, stock_heads=stock_heads(_unwrapped(model).config)) if is_language_model(model) else structure
    )


def find_family(model: nn.Module) -> Family | None:
    """None leaves it to the graph, which does not serve for a language model and its cache."""
    names = [f"{type(model).__module__}.{type(model).__qualname__}"]
    if isinstance(model, Wrapper):
        names = [f"transformers.{type(x).__qualname__}" for x in (model.model, model.model.base_model)]
    for name in names:
        if name in _FAMILIES:
            return _FAMILIES[name]
        for plugin in metadata.entry_points(group=FAMILIES, name=name):
            return _by_sublayers(load_plugin(plugin))
    if isinstance(model, Causal):
        if model.model.config.model_type in LIKE_LLAMA:  # After the plug-ins, whose sites stored plans may name.
            return _by_sublayers(llama_sublayers)
        raise InputError(
            f"slimgate has no description of the attention and the MLP of {names[0]}. "
            "Of language models it knows GPT-2, Llama, Mistral, Qwen2, Qwen3, Gemma 3 and Phi-3; "
            "docs/developing.md shows how to add one."
        )
    return None


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, Wrapper) else model
