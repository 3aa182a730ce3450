"""A teacher as the users of transformers and PEFT load it, and a way to watch what it is called with."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from slimgate.core.data.batch import IDS, TYPES
from slimgate.core.models.libraries import hugging_face, lora
from slimgate.core.models.source import TeacherSource
from slimgate.core.reference.comparison import Subject
from slimgate.core.reference.differences import compare_tokens
from slimgate.core.serving.served import Arrays
from slimgate.core.structure.compact import make_compact


@dataclass(frozen=True)
class LibraryCall:
    inputs: dict[str, Any]
    output: Any


@contextmanager
def watching(model: Any) -> Iterator[list[LibraryCall]]:
    """A public call gives only the answer. This also shows the tokens and the outputs that led to it."""
    calls, forward = [], model.forward

    # A hook would miss the calls of PEFT and sentence-transformers, which go to `forward` directly.
    @functools.wraps(forward)
    def recorded(*args: Any, **inputs: Any) -> Any:
        output = forward(*args, **inputs)
        calls.append(LibraryCall(inputs, output))
        return output

    model.forward = recorded
    try:
        yield calls
    finally:
        del model.forward


def compare_encodings(ours: Arrays, theirs: dict[str, Any]) -> None:
    """Compares the tokens of one text or pair.

    Where only one side takes token types, the outputs show whether that matters.
    """
    compare_tokens(ours[IDS], theirs[IDS].numpy())
    if TYPES in ours and theirs.get(TYPES) is not None:
        compare_tokens(ours[TYPES], theirs[TYPES].numpy(), "type")


def folder_with(source: TeacherSource, *names: str) -> Path:
    """The adapter's folder if it holds one of these files, and else the folder of the weights."""
    if source.adapter and any(Path(source.adapter).with_name(name).is_file() for name in names):
        return Path(source.adapter).parent
    return Path(str(source.weights)).parent


def reference_tokenizer(source: TeacherSource) -> Any:
    library, folder = hugging_face.library(), folder_with(source, "tokenizer_config.json")
    # SigLIP's own tokenizer needs sentencepiece, and its repositories hold the same one as tokenizer.json.
    is_siglip = source.architecture.name == "siglip_text_model"
    kind = library.PreTrainedTokenizerFast if is_siglip else library.AutoTokenizer
    return kind.from_pretrained(folder, trust_remote_code=False)


def longest_input(source: TeacherSource, tokenizer: Any, model: Any) -> int:
    """The library's own limit, unless the recipe lowers it. Where a tokenizer names none, the positions set it."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", tokenizer.model_max_length)
    # RoBERTa and its kin count their positions from after the padding's id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return min(tokenizer.model_max_length, positions, source.origin.max_length or positions)


def load_model(subject: Subject) -> Any:
    """Loads the library's model on the CPU, computing in fp32.

    An adapter stays unmerged, with its layers inside the model that is returned.
    """
    source, architecture, library = subject.source, subject.source.architecture, hugging_face.library()
    folder = Path(str(source.weights)).parent
    config = library.AutoConfig.from_pretrained(
        folder_with(source, "config.json"), trust_remote_code=False, **source.origin.args
    )
    options = {"dtype": torch.bfloat16 if architecture.compact else torch.float32, "trust_remote_code": False}
    if source.adapter:
        # PEFT leaves it to its user to build the base with as many outputs and tokens as the adapter was trained with.
        config.num_labels = architecture.args.get("num_labels", config.num_labels)
        options["ignore_mismatched_sizes"] = True
        config = lora.with_base_vocabulary(config, folder)

    with lora.base_alone(folder) if source.adapter else nullcontext(folder) as files, hugging_face.quietly():
        model, info = _model_class(source, config).from_pretrained(
            files, config=config, output_loading_info=True, **options
        )
    if source.headless:
        _copy_new_layers(subject, model, set(info["missing_keys"]))
    if source.adapter:
        lora.attach(model, Path(source.adapter), architecture.args.get("vocab_size"))
    if architecture.compact:
        make_compact(model)
        if source.adapter:  # PEFT's layers for single tokens compute in the type of their table.
            model.get_input_embeddings().float()
            model.get_output_embeddings().float()
    return model.eval()


def _model_class(source: TeacherSource, config: Any) -> Any:
    library, architecture = hugging_face.library(), source.architecture
    if config.model_type != architecture.name:  # The checkpoint has two towers, and the teacher is one of them.
        return library.AutoModel
    return hugging_face.class_of(architecture.name, config.to_dict(), architecture.task)


def _copy_new_layers(subject: Subject, model: Any, missing: set[str]) -> None:
    """The layers that a backbone lacks are random on both sides, so the library takes slimgate's."""
    ours, theirs = subject.teacher.model.get_submodule("model").state_dict(), model.state_dict()
    fitting = {name: ours[name] for name in missing if name in ours and ours[name].shape == theirs[name].shape}
    model.load_state_dict(fitting, strict=False)
