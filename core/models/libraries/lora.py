"""An adapter that PEFT has saved, which is merged into its base."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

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
_TOKEN_LAYERS = "embed_tokens|word_embeddings|tok_embeddings|wte|lm_head"
# The tensors that have a row for each token, as PEFT names them when it saves them whole.
_TOKEN_TABLE = re.compile(rf"({_TOKEN_LAYERS})(\.token_adapter)?(\.base_layer)?\.weight$")
_SAVED_TWICE = re.compile(rf"({_TOKEN_LAYERS})\.(modules_to_save\.|token_adapter\.trainable_tokens_delta)")


def open_adapter(repository: str | Path) -> tuple[Path, str | Path, dict[str, Any]]:
    """Its weights, its base, and the configuration of the two together."""
    with needs_extra("lora"):
        import peft  # noqa: F401  Before the base is downloaded.
    path, weights = fetch(repository, CONFIG), fetch(repository, _WEIGHTS)
    base = _find_base(path, (settings := read_json(path)).get("base_model_name_or_path") or "")
    config = read_json(
        path.with_name("config.json") if path.with_name("config.json").exists() else fetch(base, "config.json")
    )
    config.pop("quantization_config", None)  # QLoRA rounds the base only while it trains.
    if head := _HEADS.get(settings.get("task_type") or ""):
        config["architectures"] = [head]
    elif trained_as := (settings.get("auto_mapping") or {}).get("base_model_class"):
        config["architectures"] = [trained_as]  # PEFT has no task type for images, and records the class instead.
    shapes = _shapes(weights)
    if tokens := _count_tokens(shapes, settings, config.get("vocab_size", 0)):
        config["vocab_size"] = tokens
    outputs = next((shape[0] for name, shape in shapes.items() if name in _LAST_LAYERS), None)
    if outputs and outputs != len(config.get("id2label", ())):
        config["id2label"] = {str(output): f"LABEL_{output}" for output in range(outputs)}
        config.pop("problem_type", None)  # That was the one of the base's own head.
    return weights, base, config


def _count_tokens(shapes: dict[str, list[int]], settings: dict[str, Any], of_base: int) -> int:
    """The size of the vocabulary that the adapter was trained with, which may have had tokens added."""
    for name, shape in shapes.items():
        if _TOKEN_TABLE.search(name):
            return shape[0]
    # An adapter may instead hold the rows of single tokens, for one layer or by layer.
    trained = settings.get("trainable_token_indices") or []
    indices = [index for some in trained.values() for index in some] if isinstance(trained, dict) else trained
    return max([of_base, *(index + 1 for index in indices)])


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
def base_alone(*folders: Path) -> Iterator[Path]:
    """A folder with the files of these, but for an adapter's. transformers would load that, and leave it unmerged.

    Of two files with one name, that of the later folder is taken.
    """
    files = {file.name: file for folder in folders for file in folder.iterdir()}
    with tempfile.TemporaryDirectory() as links:
        for name, file in files.items():
            if not name.startswith("adapter_"):
                Path(links, name).symlink_to(file.absolute())
        yield Path(links)


def with_base_vocabulary(config: Any, base: Path) -> Any:
    """The base is loaded with its own tokens, and only then gets those of the adapter."""
    if tokens := read_json(base / "config.json").get("vocab_size"):
        config.vocab_size = tokens
    return config


def attach(model: Any, weights: Path, tokens: Any) -> Any:
    """PEFT's model, whose layers are put into `model`. `tokens` is the size of the adapter's vocabulary, or None."""
    with needs_extra("lora"):
        from peft import PeftModel

    if tokens and tokens != model.config.vocab_size:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For new rows that the adapter does not bring.
            model.resize_token_embeddings(tokens, mean_resizing=False)
    options: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
    tuned = PeftModel.from_pretrained(model, weights.parent, **options)
    # PEFT's own strict check refuses the second copy that PEFT saves of a resized embedding or head.
    result = tuned.load_adapter(str(weights.parent), "default", **options)
    unexpected = [name for name in result.unexpected_keys if not _SAVED_TWICE.search(name)]
    if misfits := result.missing_keys + unexpected:
        raise InputError(f"The adapter {weights} does not fit its base. Only one of the two has {misfits[0]}.")
    return tuned


def merge(model: Any, weights: Path, tokens: Any) -> tuple[Any, set[str]]:
    """The merged model, and the names of the tensors that the adapter has brought along whole."""
    try:
        tuned = attach(model, weights, tokens)
        _untie_head(model)
        merged = tuned.merge_and_unload(safe_merge=True)
    except InputError:
        raise
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The adapter {weights} cannot be merged into its base: {first_line(error)}") from error
    return merged, set(_shapes(weights))


def _untie_head(model: Any) -> None:
    """Merged into a shared matrix, the change that was learnt for the head would reach the embedding too."""
    head = model.get_output_embeddings()
    for layer in head.modules() if head is not None else ():
        if isinstance(layer, nn.Linear) and layer.weight.data_ptr() in _addresses(model.get_input_embeddings()):
            layer.weight = nn.Parameter(layer.weight.detach().clone())


def _addresses(module: nn.Module) -> set[int]:
    return {parameter.data_ptr() for parameter in module.parameters()}
