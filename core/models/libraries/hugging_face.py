"""Models of Hugging Face's transformers library. A repository's own code is never run."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.base.plugins import TASKS
from slimgate.core.models.libraries.hub import Listing

_NOT_ARCHITECTURE = frozenset(
    {"attn_implementation", "auto_map", "dtype", "id2label", "label2id", "model_type", "torch_dtype"}
)
AS_A_MODULE = "As a module of your own, on a dataset of tensors, it may work: see docs/modules.md."
_NEAREST = {
    "Detection": f"{AS_A_MODULE} examples/detection.py does so for DETR.",
    "Segmentation": f"{AS_A_MODULE} examples/segmentation.py is one such.",
    "MultipleChoice": "The nearest task is reranking, which scores a question with each of its choices.",
    "ConditionalGeneration": "text-generation is for decoders. Its encoder may work as a module (docs/modules.md).",
    "CLIP": "Each of its towers may work as a module of your own: see docs/modules.md.",
}


def build(name: str, args: dict[str, Any], task: str) -> nn.Module:
    model = getattr(library(), TASKS[task].auto_class).from_config(configuration(name, args), trust_remote_code=False)
    return TASKS[task].wrapper(_with_linear_layers(model))


def list_saved(repository: str | Path, config: dict[str, Any], task: str | None, pretrained: bool) -> Listing:
    name, kind = config["model_type"], saved_as(config)
    if task is None:
        if (found := next((x for x in TASKS.names() if TASKS[x].recognises(name, kind)), None)) is None:
            nearest = next((advice for part, advice in _NEAREST.items() if part in kind), AS_A_MODULE)
            raise InputError(f"slimgate has no task for a {kind} of the type {name}. {nearest}")
        is_backbone = pretrained and kind.endswith("Model") and "architectures" in config
        task = TASKS[found].variants.get("backbone" if is_backbone else problem(config), found)
    return TASKS[task].describe_saved(Listing(name, _architecture(config), task=task), repository, config)


def problem(config: dict[str, Any]) -> str:
    """The library's way to train one logit through a sigmoid is to call it multi-label, but that chooses a class."""
    if config.get("problem_type") == "multi_label_classification":
        return "" if len(config.get("id2label", "")) == 1 else "multi-label"
    return "regression" if config.get("problem_type") == "regression" else ""


def saved_as(config: dict[str, Any]) -> str:
    return (config.get("architectures") or ["Model"])[0]


def has_head(model_type: str, kind: str) -> bool:
    return model_type in getattr(library().models.auto.modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")


def read_weights(weights: Path, task: str) -> dict[str, torch.Tensor]:
    """Through the library, which renames the tensors of older checkpoints."""
    model, info = getattr(library(), TASKS[task].auto_class).from_pretrained(
        weights.parent, dtype=torch.float32, local_files_only=True, trust_remote_code=False, output_loading_info=True
    )
    state = TASKS[task].wrapper(_with_linear_layers(model)).state_dict()
    return {key: tensor for key, tensor in state.items() if key.removeprefix("model.") not in info["missing_keys"]}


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


def configuration(name: str, args: dict[str, Any]) -> Any:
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
