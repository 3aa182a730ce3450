"""What sentence-transformers does around an encoder, from the files that it saves."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.core.models.libraries.hub import fetch, read_json

_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def is_embedder(repository: str | Path) -> bool:
    with suppress(InputError):
        return bool(fetch(repository, "modules.json"))
    return False


def read_embedder(repository: str | Path) -> tuple[dict[str, Any], int | None]:
    """Its pooling, normalisation and prompts by role, and the most tokens that it reads."""
    if not is_embedder(repository):
        raise InputError(
            f"{repository} has no modules.json, which says how its tokens are pooled. "
            "Save it with sentence-transformers."
        )
    path = fetch(repository, "modules.json")
    try:
        modules = [(x["type"].rpartition(".")[2], x["path"]) for x in json.loads(path.read_bytes())]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a list of modules: {error}") from error
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(f"{repository} has the modules {', '.join(kinds)}. slimgate knows Pooling and Normalize.")

    pooling = read_json(fetch(repository, f"{modules[1][1]}/config.json"))
    modes = pooling.get("pooling_mode") or [_POOLINGS.get(x, x) for x in pooling if "mode_" in x and pooling[x]]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1 or modes[0] not in _POOLINGS.values():
        raise InputError(f"{repository} pools by {modes}. slimgate knows one of {', '.join(_POOLINGS.values())}.")
    encoder, general = (_optional(repository, x) for x in ("sentence_bert_config", "config_sentence_transformers"))
    prompts = _prompts(general)
    if encoder.get("do_lower_case") or (prompts and not pooling.get("include_prompt", True)):
        raise InputError(f"slimgate cannot follow do_lower_case or include_prompt=false, which {repository} has.")
    return {"pooling": modes[0], "normalize": "Normalize" in kinds, "prompts": prompts}, encoder.get("max_seq_length")


def _optional(repository: str | Path, name: str) -> dict[str, Any]:
    try:
        path = fetch(repository, f"{name}.json")
    except InputError:
        return {}
    return read_json(path)


def _prompts(config: dict[str, Any]) -> dict[str, str]:
    """A text with no role gets the default one."""
    named = config.get("prompts") or {}
    usual = named.get(config.get("default_prompt_name"), "")
    document = next((named[name] for name in _DOCUMENT_PROMPTS if name in named), usual)
    return {role: x for role, x in {"": usual, "query": named.get("query", usual), "document": document}.items() if x}
