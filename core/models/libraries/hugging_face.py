"""Models of Hugging Face's transformers library. A repository's own code is never run."""

import functools
import statistics
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo
from torch import nn

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.models.libraries.hub import fetch
from slimgate.core.models.libraries.listing import Listing
from slimgate.core.models.libraries.processors import read_image_processor, read_tokenizer
from slimgate.core.structure.wrapper import ImageClassifier, LanguageModel, TextClassifier, Wrapper
from slimgate.core.config.recipe import Task

_NOT_ARCHITECTURE = frozenset(
    {"attn_implementation", "auto_map", "dtype", "id2label", "label2id", "model_type", "torch_dtype"}
)
_CLASSES: dict[Task, tuple[str, type[Wrapper]]] = {
    "image-classification": ("AutoModelForImageClassification", ImageClassifier),
    "text-classification": ("AutoModelForSequenceClassification", TextClassifier),
    "text-generation": ("AutoModelForCausalLM", LanguageModel),
}
_BACKBONES = ("Model", "ForMaskedLM", "ForPreTraining")


def build(name: str, args: dict[str, Any], task: Task) -> nn.Module:
    factory, wrapper = _CLASSES[task]
    model = getattr(library(), factory).from_config(_config(name, args), trust_remote_code=False)
    return wrapper(_with_linear_layers(model))


def list_saved(repository: str | Path, config: dict[str, Any]) -> Listing:
    name, saved_as = config["model_type"], (config.get("architectures") or ["Model"])[0]
    task, args = _task(name, saved_as), _architecture(config)
    if task == "text-generation":
        return Listing(name, args, read_tokenizer(library(), repository, _config(name, args)), task=task)

    named = {int(output): label for output, label in config.get("id2label", {}).items()}
    labels = [named[output] for output in sorted(named)]
    args |= {"num_labels": len(labels)} if labels else {}
    unnamed = all(label.startswith("LABEL_") for label in labels) or _is_imagenet(labels)
    # The library's way to train one logit through a sigmoid is to call it multi-label.
    if (problem := config.get("problem_type")) == "regression" or ("multi" in str(problem) and len(labels) != 1):
        raise InputError(f"{repository} is for {problem}, and slimgate's classifiers choose one class.")
    if task == "image-classification":
        preprocessing = read_image_processor(library(), fetch(repository, "preprocessor_config.json"))
    else:
        preprocessing = read_tokenizer(library(), repository, _config(name, args))
    headless = task == "text-classification" and saved_as.endswith(_BACKBONES)
    return Listing(name, args, preprocessing, None if unnamed else labels, task=task, headless=headless)


def read_weights(weights: Path, task: Task) -> dict[str, torch.Tensor]:
    """Through the library, which renames the tensors of older checkpoints."""
    model, info = getattr(library(), _CLASSES[task][0]).from_pretrained(
        weights.parent, dtype=torch.float32, local_files_only=True, trust_remote_code=False, output_loading_info=True
    )
    state = _with_linear_layers(model).state_dict()
    return {f"model.{key}": tensor for key, tensor in state.items() if key not in info["missing_keys"]}


def in_backbone(wrapper: Any, name: str) -> bool:
    return name.startswith(f"model.{wrapper.model.base_model_prefix}.")


def head_state(wrapper: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that a classifier has and its backbone's checkpoint may lack."""
    return {key: x for key, x in wrapper.state_dict().items() if not in_backbone(wrapper, key) or ".pooler." in key}


@functools.cache
def library() -> Any:
    with needs_extra("transformers"):
        import transformers
    transformers.utils.logging.disable_progress_bar()
    return transformers


def _task(model_type: str, saved_as: str) -> Task:
    known = library().models.auto.modeling_auto
    if model_type in known.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return "image-classification"
    is_encoder = model_type in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if saved_as.endswith(("ForSequenceClassification", *(_BACKBONES if is_encoder else ()))):
        if not saved_as.endswith("LMHeadModel") and model_type in known.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
            return "text-classification"
    elif saved_as.endswith(("ForCausalLM", "Model")) and model_type in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return "text-generation"
    raise InputError(
        f"This is a {saved_as} of the type {model_type}. "
        "slimgate prunes image classifiers, text classifiers and causal language models."
    )


def _config(name: str, args: dict[str, Any]) -> Any:
    return library().AutoConfig.for_model(name, **_architecture(args))


def _architecture(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _NOT_ARCHITECTURE and not key.startswith("_")}


def _with_linear_layers(model: nn.Module) -> nn.Module:
    """GPT-2 stores its matrices transposed, in a layer of its own."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, library().pytorch_utils.Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
            model.set_submodule(name, linear)
    return model


def _is_imagenet(labels: list[str]) -> bool:
    """ImageNet's own vocabulary is better: it knows WordNet ids, and tells the two cranes apart."""
    usual = ImageNetInfo().label_descriptions()
    return len(labels) == len(usual) and statistics.fmean(map(str.__eq__, labels, usual)) > 0.9
