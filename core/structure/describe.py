"""Find the description that fits a model: one of ours, one that another package adds, or its traced graph."""

import inspect
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import nn

from slimgate.core.base.errors import InputError
from slimgate.core.structure.families.bert import bert_sublayers, distilbert_sublayers
from slimgate.core.structure.families.decoders import gpt2_sublayers, llama_sublayers
from slimgate.core.structure.families.sublayers import Layers, Sublayer
from slimgate.core.structure.families.swin import describe_swin
from slimgate.core.structure.graph.find_sites import describe_traced
from slimgate.core.structure.families.vit import describe_hugging_face_vit, describe_timm_vit
from slimgate.core.base.hashing import hash_file, hash_parts
from slimgate.core.structure.wrapper import LanguageModel, TextClassifier, Wrapper
from slimgate.core.structure.sites import Structure

# Gives None for a variant that it does not cover.
Family = Callable[[Any], Structure | None]

_ENTRY_POINTS = "slimgate.families"


def _by_sublayers(list_sublayers: Callable[[Any], Iterable[Sublayer]]) -> Family:
    return lambda model: Layers(model, list(list_sublayers(_unwrapped(model)))).with_whole_stream()


# By the name of the class, so that no library is imported for a family that is not in use.
_FAMILIES: dict[str, Family] = {
    "timm.models.vision_transformer.VisionTransformer": describe_timm_vit,
    "timm.models.deit.VisionTransformerDistilled": describe_timm_vit,
    "timm.models.swin_transformer.SwinTransformer": describe_swin,
    "transformers.ViTForImageClassification": describe_hugging_face_vit,
    "transformers.BertForSequenceClassification": _by_sublayers(bert_sublayers),
    "transformers.RobertaForSequenceClassification": _by_sublayers(bert_sublayers),
    "transformers.XLMRobertaForSequenceClassification": _by_sublayers(bert_sublayers),
    "transformers.DistilBertForSequenceClassification": _by_sublayers(distilbert_sublayers),
    "transformers.GPT2LMHeadModel": _by_sublayers(gpt2_sublayers),
    "transformers.LlamaForCausalLM": _by_sublayers(llama_sublayers),
}


def describe(model: nn.Module, shape: tuple[int, ...]) -> Structure:
    """The sites of an unpruned model that takes inputs of this shape."""
    family = find_family(model)
    return (family(model) if family else None) or describe_traced(model, shape)


def find_family(model: nn.Module) -> Family | None:
    """None leaves it to the traced graph, which serves only for images."""
    kind = type(_unwrapped(model))
    name = f"{'transformers' if isinstance(model, Wrapper) else kind.__module__}.{kind.__qualname__}"
    if name in _FAMILIES:
        return _FAMILIES[name]
    for plugin in metadata.entry_points(group=_ENTRY_POINTS, name=name):
        return _by_sublayers(_load(plugin))
    if isinstance(model, TextClassifier | LanguageModel):
        raise InputError(
            f"slimgate has no description of the attention and the MLP of {name}. "
            "It knows BERT, DistilBERT and RoBERTa classifiers, GPT-2 and Llama; docs/families.md shows how to add one."
        )
    return None


def hash_plugins() -> str:
    plugins = sorted(metadata.entry_points(group=_ENTRY_POINTS), key=lambda plugin: plugin.name)
    return hash_parts(f"{x.name} {x.value} {hash_file(Path(inspect.getfile(_load(x))))}" for x in plugins)


def _load(plugin: metadata.EntryPoint) -> Any:
    try:
        return plugin.load()
    except (AttributeError, ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import {plugin.value}, which describes {plugin.name}: {error}") from error


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, Wrapper) else model
