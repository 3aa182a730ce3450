"""The tokenizers and feature extractors of speech models and encoder-decoders, as the fields of `SequenceRules`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError, first_line, needs_extra
from slimgate.core.data.recordings import LONGEST_SECONDS
from slimgate.core.data.tokens import TOKENIZER
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import fetch
from slimgate.core.models.libraries.tokenizers import load_tokenizer, save_tokenizer

_USUAL_SOURCE_TOKENS = 512
_LONGEST_CTC_SECONDS = 120  # It reads a recording in one piece, which then takes about 2 GB.
_UNSPLIT_SCORE = -1e4  # Of a piece that only the target language has. It is chosen where no other spells the text.


def text_fields(repository: str | Path, config: Mapping[str, Any]) -> dict[str, Any]:
    kind = config["model_type"]
    tokenizer = _marian_tokenizer(repository) if kind == "marian" else _tokenizer(repository, kind)
    positions = config.get("max_position_embeddings") or config.get("n_positions") or _USUAL_SOURCE_TOKENS
    fields = _tokenizer_fields(repository, tokenizer, config)
    return fields | {"kind": "text", "max_length": min(tokenizer.model_max_length, positions)}


def whisper_fields(repository: str | Path, config: Mapping[str, Any]) -> dict[str, Any]:
    extractor = _feature_extractor(repository)
    if extractor.dither or extractor.padding_value:
        raise InputError(f"The feature extractor of {repository} dithers, or pads with another value than 0.")
    return _tokenizer_fields(repository, _tokenizer(repository, "whisper"), config) | {
        "kind": "whisper",
        "max_length": config["max_target_positions"],
        "sampling_rate": extractor.sampling_rate,
        "hop_length": extractor.hop_length,
        "most_seconds": LONGEST_SECONDS,
        "n_fft": extractor.n_fft,
        "mel_bins": extractor.feature_size,
        "window_frames": extractor.nb_max_frames,
    }


def ctc_fields(repository: str | Path, config: Mapping[str, Any]) -> dict[str, Any]:
    extractor, tokenizer = _feature_extractor(repository), _tokenizer(repository, config["model_type"])
    if not hasattr(tokenizer, "replace_word_delimiter_char"):
        raise InputError(f"{repository} has a {type(tokenizer).__name__}, and slimgate reads only CTC's characters.")
    spelled = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char}
    symbols = [spelled.get(token, token) for token in tokenizer.convert_ids_to_tokens(range(config["vocab_size"]))]

    fewest_samples = 1
    for size, stride in reversed(list(zip(config["conv_kernel"], config["conv_stride"], strict=True))):
        fewest_samples = (fewest_samples - 1) * stride + size
    return {
        "kind": "ctc",
        "vocabulary_size": config["vocab_size"],
        "sampling_rate": extractor.sampling_rate,
        "hop_length": math.prod(config["conv_stride"]),
        "most_seconds": _LONGEST_CTC_SECONDS,
        "standardises": extractor.do_normalize,
        "fewest_samples": fewest_samples,
        "symbols": [symbol.lower() for symbol in symbols] if tokenizer.do_lower_case else symbols,
    }


def _tokenizer(repository: str | Path, model_type: str) -> Any:
    return load_tokenizer(hugging_face.library(), repository, model_type)


def _feature_extractor(repository: str | Path) -> Any:
    fetch(repository, "preprocessor_config.json", "processor_config.json")
    try:
        return hugging_face.library().AutoFeatureExtractor.from_pretrained(repository, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the feature extractor of {repository}: {first_line(error)}") from error


def _tokenizer_fields(repository: str | Path, tokenizer: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    files = save_tokenizer(tokenizer)
    # Given no files, the library makes up a tokenizer that knows only its special tokens.
    if TOKENIZER not in files or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{repository} holds no tokenizer that can be saved as {TOKENIZER}.")
    spaced = tokenizer.encode("a , a", add_special_tokens=False)
    with hugging_face.quietly():  # The library remarks on tokenizers for which it ignores that setting.
        cleans_spaces = tokenizer.decode(spaced) != tokenizer.decode(spaced, clean_up_tokenization_spaces=False)
    size = min(len(tokenizer), config["vocab_size"])
    return {"files": files, "vocabulary_size": size, "cleans_spaces": cleans_spaces}


def _marian_tokenizer(repository: str | Path) -> Any:
    """Marian's own needs the sentencepiece library and three files. This one splits alike, and is one file."""
    with needs_extra("transformers"):
        import sentencepiece  # noqa: F401  The library's tokenizer needs it.
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

        # sentencepiece's own copy of this needs a later protobuf than MLflow allows.
        from transformers.utils import sentencepiece_model_pb2_new as model_format

    source = model_format.ModelProto.FromString(fetch(repository, "source.spm").read_bytes())  # type: ignore[attr-defined]
    fetch(repository, "target.spm")
    original, scores = _tokenizer(repository, "marian"), {x.piece: x.score for x in source.pieces}
    ids = json.loads(fetch(repository, "vocab.json").read_bytes())
    by_id = {number: piece for piece, number in ids.items()}
    pieces = [by_id.get(number, f"<unused {number}>") for number in range(max(by_id) + 1)]

    tokenizer = Tokenizer(models.Unigram([(x, scores.get(x, _UNSPLIT_SCORE)) for x in pieces], original.unk_token_id))
    rules = source.normalizer_spec.precompiled_charsmap
    tidying = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Precompiled(rules), *tidying] if rules else tidying)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = (original.eos_token, original.eos_token_id)
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    # A text for a model of several target languages begins with a code such as >>de<<.
    codes = [piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<")]
    tokenizer.add_special_tokens(original.all_special_tokens)
    tokenizer.add_tokens(codes)
    return hugging_face.library().PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=original.model_max_length,
        clean_up_tokenization_spaces=original.clean_up_tokenization_spaces,
    )
