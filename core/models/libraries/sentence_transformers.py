"""What sentence-transformers does around an encoder, read from the model that it loads."""

import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from slimgate.core.base.errors import InputError, first_line, needs_extra
from slimgate.core.base.hashing import hash_tensors
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.libraries.hub import fetch, fetch_weights
from slimgate.core.models.libraries.tokenizers import save_tokenizer

_MODULES = "modules.json"
_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")


@dataclass(frozen=True)
class SavedEmbedder:
    settings: dict[str, Any]  # They become the architecture's `embedding`.
    tokenization: dict[str, Any]  # What the library changes of the tokenizer that transformers loads.
    prompt_tokens: dict[str, int]  # For each role, the tokens at a text's start that the pooling leaves out.


def is_embedder(repository: str | Path) -> bool:
    with suppress(InputError):
        return bool(fetch(repository, _MODULES))
    return False


def named_pooling(config: ModelConfig) -> dict[str, Any] | None:
    """An embedder's settings, for an encoder whose files do not give them."""
    return {"pooling": config.pooling, "normalize": config.normalize, "prompts": {}} if config.pooling else None


@functools.cache
def library() -> Any:
    with needs_extra("transformers"):
        import sentence_transformers
    return sentence_transformers


def open_embedder(repository: str | Path) -> Any:
    """Loads the `SentenceTransformer` in fp32. A repository's own code is never run."""
    if not is_embedder(repository):
        raise InputError(
            f"{repository} has no {_MODULES}, which says how its tokens are pooled. "
            "Name that in model.pooling: mean, cls, max or lasttoken."
        )
    # The library takes a file that an outage withholds for one that does not exist, and goes on without it.
    for name in _SETTINGS:
        with suppress(InputError):
            fetch(repository, name)
    with suppress(InputError):  # An adapter has no weights under those names.
        fetch_weights(repository)
    options = {"device": "cpu", "trust_remote_code": False, "model_kwargs": {"dtype": torch.float32}}
    loader = library().SentenceTransformer
    try:
        return loader(str(repository), **options)
    except Exception as error:  # The library's modules may raise anything.
        raise InputError(f"sentence-transformers cannot load {repository}: {first_line(error)}") from error


def read_embedder(repository: str | Path) -> SavedEmbedder:
    model = open_embedder(repository)
    kinds = [type(module).__name__ for module in model]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
        raise InputError(
            f"{repository} has the modules {', '.join(kinds)}. "
            f"slimgate follows a Transformer and a Pooling, and after them {', '.join(_AFTER_POOLING)}."
        )
    encoder, pooling = model[0], model[1]
    if "message" in encoder.modality_config:
        raise InputError(f"{repository} sends each text through its chat template, which slimgate cannot follow.")

    prompts, layers = _prompts_by_role(model), _layers_after_pooling(model)
    normalize = bool(layers) and layers[-1] == {"kind": "Normalize"}
    modes = pooling.pooling_mode
    settings = {"pooling": modes if isinstance(modes, str) else list(modes), "normalize": normalize, "prompts": prompts}
    if layers := layers[:-1] if normalize else layers:
        settings |= {"layers": layers, "layers_sha256": hash_tensors(weights_after_pooling(model))}
    if model.truncate_dim:
        settings["dimensions"] = model.truncate_dim
    if model.similarity_fn_name != "cosine":
        settings["similarity"] = model.similarity_fn_name

    left_out = {} if pooling.include_prompt else prompts
    counts = {role: int(model.preprocess(["a"], prompt=prompt)["prompt_length"]) for role, prompt in left_out.items()}
    tokenization = {"sequence_length": model.max_seq_length}
    if encoder.do_lower_case:
        tokenization["files"] = save_tokenizer(model.tokenizer)
    return SavedEmbedder(settings, tokenization, counts)


def weights_after_pooling(model: Any) -> dict[str, torch.Tensor]:
    """Gives the weights of the layers after the pooling, under their numbers."""
    return torch.nn.Sequential(*_modules_after_pooling(model)).state_dict()


def _modules_after_pooling(model: Any) -> list[Any]:
    return [module for module in list(model)[2:] if type(module).__name__ != "Dropout"]


def _layers_after_pooling(model: Any) -> list[dict[str, Any]]:
    layers = []
    for module in _modules_after_pooling(model):
        layer: dict[str, Any] = {"kind": type(module).__name__}
        if layer["kind"] == "Dense":
            layer |= {"inputs": module.in_features, "outputs": module.out_features, "bias": module.bias}
            layer |= {"activation": type(module.activation_function).__name__, "residual": module.use_residual}
        elif layer["kind"] == "LayerNorm":
            layer["inputs"] = module.dimension
        layers.append(layer)
    return layers


def _prompts_by_role(model: Any) -> dict[str, str]:
    """A text with no role gets the default prompt, and each other prompt is a role of its own."""
    names = {name: name for name in model.prompts} | {"": model.default_prompt_name}
    # Which prompt these two calls take differs between the library's releases, so they are asked.
    with patch.object(model, "encode", lambda *_, prompt_name, **__: prompt_name or model.default_prompt_name):
        names |= {"query": model.encode_query(""), "document": model.encode_document("")}
    prompts = {role: model.prompts[name] for role, name in names.items() if model.prompts.get(name)}
    if "passage" in prompts and "document" not in prompts:
        log.warning("encode_document does not use this model's prompt `passage`. To serve with it, send role=passage.")
    return prompts
