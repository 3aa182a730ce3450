"""An adapter that PEFT has saved, which is merged into its base."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from slimgate.core.base.errors import InputError, first_line, needs_extra
from slimgate.core.base.progress import log
from slimgate.core.models.libraries.hub import WEIGHT_FILES, fetch, read_json

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
}
_LAST_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def open_adapter(repository: str | Path) -> tuple[Path, str | Path, dict[str, Any]]:
    """Its weights, its base, and the configuration of the two together."""
    with needs_extra("lora"):
        import peft  # noqa: F401  Before the base is downloaded.
    path, weights = fetch(repository, CONFIG), fetch(repository, _WEIGHTS)
    base = _find_base(path, (settings := read_json(path)).get("base_model_name_or_path") or "")
    config = read_json(
        path.with_name("config.json") if path.with_name("config.json").exists() else fetch(base, "config.json")
    )
    if head := _HEADS.get(settings.get("task_type") or ""):
        config["architectures"] = [head]
    outputs = next((shape[0] for name, shape in _shapes(weights).items() if name in _LAST_LAYERS), None)
    if outputs and outputs != len(config.get("id2label", ())):
        config["id2label"] = {str(output): f"LABEL_{output}" for output in range(outputs)}
    return weights, base, config


def _find_base(config: Path, name: str) -> str | Path:
    """A path that was written at training time seldom holds, so a folder of that name beside the adapter counts too."""
    here = config.parent
    near = [here, here.parent / Path(name).name, here / name, Path(name)]
    near += [here.parent] if here.parent.name == Path(name).name else []
    if found := next((x for x in near if any((x / weights).is_file() for weights in WEIGHT_FILES)), None):
        log.info("The adapter is merged into the weights in %s.", found)
        return found
    if not name or name.startswith((".", "/", "~")):
        raise InputError(f"The base of the adapter in {here} is not at {name!r}. Put it beside that folder.")
    return name


def _shapes(weights: Path) -> dict[str, list[int]]:
    try:
        with safe_open(weights, "pt") as file:
            return {name.removeprefix(_PREFIX): file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{weights} is damaged: {error}") from error


@contextmanager
def base_alone(folder: Path) -> Iterator[Path]:
    """transformers would load an adapter that it finds there, and leave it unmerged."""
    with tempfile.TemporaryDirectory() as links:
        for file in (file for file in folder.iterdir() if not file.name.startswith("adapter_")):
            Path(links, file.name).symlink_to(file.absolute())
        yield Path(links)


def merge(model: Any, weights: Path) -> tuple[Any, set[str]]:
    """The merged model, and the names of the tensors that the adapter has brought along whole."""
    with needs_extra("lora"):
        from peft import PeftModel

    try:
        merged = PeftModel.from_pretrained(model, weights.parent, torch_device="cpu", strict_adapter_check="error")
        merged = merged.merge_and_unload(safe_merge=True)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The adapter {weights} cannot be merged into its base: {first_line(error)}") from error
    return merged, set(_shapes(weights))
