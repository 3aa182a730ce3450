"""Models of Hugging Face's transformers library. A repository's own code is never run."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.base.plugins import TASKS
from slimgate.core.models.libraries import lora
from slimgate.core.models.libraries.hub import IMAGE_EMBEDDING, Listing
from slimgate.core.models.libraries.sentence_transformers import is_embedder
from slimgate.core.structure.compact import make_compact
from slimgate.core.structure.families.bert import number_mpnet_heads
from slimgate.core.structure.families.decoders import OwnHeads

_NOT_ARCHITECTURE = frozenset(
    {"attn_implementation", "auto_map", "dtype", "id2label", "label2id", "model_type", "torch_dtype"}
)
AS_A_MODULE = "As a module of your own, on a dataset of tensors, it may work: see docs/python.md."
_NEAREST = {
    "Segmentation": "Of segmenters it knows the semantic ones, which give a logit for each class and pixel.",
    "MultipleChoice": "The nearest task is reranking, which scores a question with each of its choices.",
    "ConditionalGeneration": "Of encoder-decoders it knows T5, mT5, BART, Marian and Whisper.",
}
_TOWERS = {  # Their classes, which the library's `AutoModel` does not all know.
    "clip_text_model": "CLIPTextModel",
    "clip_vision_model": "CLIPVisionModel",
    "siglip_text_model": "SiglipTextModel",
    "siglip_vision_model": "SiglipVisionModel",
}
# Some are read, but not from the checkpoint.
_NEVER_READ = ("masked_spec_embed", "final_logits_bias", "embed_positions.weight")
_SIDES = {"text-embedding": "text", IMAGE_EMBEDDING: "vision"}


def build(name: str, args: dict[str, Any], task: str, compact: bool = False) -> nn.Module:
    kind, config = class_of(name, args, task), configuration(name, args)
    if compact:
        make_compact(model := kind.from_config(config, trust_remote_code=False, dtype=torch.bfloat16))
        return TASKS[task].wrapper(_sliceable(model))
    model = kind._from_config(config) if name in _TOWERS else kind.from_config(config, trust_remote_code=False)
    return TASKS[task].wrapper(_sliceable(model))


def class_of(name: str, args: dict[str, Any], task: str) -> Any:
    if name not in _TOWERS:
        return getattr(library(), TASKS[task].class_name(name))
    suffix = "WithProjection" if saved_as(args).endswith("WithProjection") else ""
    return getattr(library(), _TOWERS[name] + suffix)


def tower_task(model_type: str) -> str | None:
    return next((task for task, side in _SIDES.items() if model_type in _TOWERS and f"_{side}_" in model_type), None)


def _tower_of(repository: str | Path, config: dict[str, Any], task: str | None) -> dict[str, Any]:
    """Chooses the tower of a model that has one for images and one for texts."""
    if task not in _SIDES:
        raise InputError(f"{repository} has two towers. Choose one with model.task: {' or '.join(_SIDES)}.")
    name = f"{config['model_type']}_{_SIDES[task]}_model"
    whole = configuration(config["model_type"], config)
    tower = getattr(whole, f"{_SIDES[task]}_config").to_diff_dict() | {"model_type": name}
    if config["model_type"] == "clip":
        tower |= {"projection_dim": whole.projection_dim, "architectures": [f"{_TOWERS[name]}WithProjection"]}
    return tower


def list_saved(
    repository: str | Path,
    config: dict[str, Any],
    task: str | None,
    pretrained: bool,
    embedding: dict[str, Any] | None = None,
) -> Listing:
    """`embedding` has the pooling that the recipe names."""
    if embedding:
        listing = Listing(config["model_type"], _architecture(config) | {"embedding": embedding}, task="text-embedding")
        return TASKS[listing.task].describe_saved(listing, repository, config)
    if config["model_type"] in ("clip", "siglip") and saved_as(config).endswith("Model"):
        config = _tower_of(repository, config, task)
    name = config["model_type"]
    task = task or tower_task(name) or _choose_task(repository, config, pretrained)
    return TASKS[task].describe_saved(Listing(name, _architecture(config), task=task), repository, config)


def _choose_task(repository: str | Path, config: dict[str, Any], pretrained: bool) -> str:
    """The task that the saved files point to. The data may still point to a better one."""
    name, kind = config["model_type"], saved_as(config)
    found = next((task for task in TASKS.names() if TASKS[task].recognises(name, kind)), None)
    # An embedder that is built on a decoder often keeps the class name of the language model that it came from.
    if found in (None, "text-generation") and is_embedder(repository):
        return "text-embedding"
    if found is None:
        nearest = next((advice for part, advice in _NEAREST.items() if part in kind), AS_A_MODULE)
        raise InputError(f"slimgate has no task for a {kind} of the type {name}. {nearest}")
    is_backbone = pretrained and kind.endswith("Model") and "architectures" in config
    return TASKS[found].variants.get("backbone" if is_backbone else problem(config), found)


def refuse_quantized(repository: str | Path, config: dict[str, Any]) -> None:
    """Rounded weights are packed in their quantizer's own layout, and can be neither sliced nor trained."""
    # MLX calls its settings "quantization". A model with several parts may keep them with its text part.
    parts = [config, config.get("text_config") or {}]
    for settings in (part.get(key) for part in parts for key in ("quantization_config", "quantization")):
        if not settings or not isinstance(settings, dict):
            continue
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        method = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method", "its library")
        raise InputError(
            f"{repository} is a checkpoint that {method} has quantized, and such weights cannot be pruned or trained. "
            "Give the model in fp32, bf16 or fp16 that it was made of: slimgate quantizes by itself."
        )


def problem(config: dict[str, Any]) -> str:
    """The library's way to train one logit through a sigmoid is to call it multi-label, but that chooses a class."""
    if config.get("problem_type") == "multi_label_classification":
        return "" if len(config.get("id2label", "")) == 1 else "multi-label"
    return "regression" if config.get("problem_type") == "regression" else ""


def saved_as(config: dict[str, Any]) -> str:
    return (config.get("architectures") or ["Model"])[0]


def has_head(model_type: str, kind: str) -> bool:
    return model_type in getattr(library().models.auto.modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")


def read_weights(
    weights: Path, adapter: Path | None, name: str, args: dict[str, Any], task: str, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Reads the weights through the library, which renames the tensors of older checkpoints."""
    options: dict[str, Any] = {"dtype": dtype, "local_files_only": True, "trust_remote_code": False}
    if adapter or name in _TOWERS:  # The folder's own configuration is that of another model.
        config = lora.with_base_vocabulary(configuration(name, args), weights.parent) if adapter else None
        options |= {"config": config or configuration(name, args), "ignore_mismatched_sizes": bool(adapter)}
    with lora.base_alone(weights.parent) if adapter else nullcontext(weights.parent) as folder:
        model, info = class_of(name, args, task).from_pretrained(folder, output_loading_info=True, **options)
    model, brought = lora.merge(model, adapter, args.get("vocab_size")) if adapter else (model, set())
    lacking = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])} - brought
    if lacking and TASKS[task].writes_text:  # Rebuilding renames the tensors, so a later check could not name these.
        needed = {key for key in lacking if not key.endswith(_NEVER_READ)}
        if needed:
            raise InputError(f"{weights} lacks {min(needed)}, so it is no trained {type(model).__name__}.")
    state = TASKS[task].wrapper(_sliceable(model)).state_dict()
    return {key: tensor for key, tensor in state.items() if key.removeprefix("model.") not in lacking}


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


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers while a model is loaded a second time.

    The library has made its remarks on that checkpoint already.
    """
    logging = library().utils.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def configuration(name: str, args: dict[str, Any]) -> Any:
    return library().AutoConfig.for_model(name, **_architecture(args))


def _architecture(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _NOT_ARCHITECTURE and not key.startswith("_")}


def _sliceable(model: nn.Module) -> nn.Module:
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "MPNetSelfAttention":
            number_mpnet_heads(layer)
        elif type(layer).__name__ == "Phi3Attention":
            vars(layer)["config"] = OwnHeads(layer)
        elif isinstance(layer, library().pytorch_utils.Conv1D):  # GPT-2 stores its matrices transposed.
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
            model.set_submodule(name, linear)
    return model
