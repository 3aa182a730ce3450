"""How a model of transformers takes its input: its image processor, or its tokenizer."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HTTPError
from PIL import Image

from slimgate.core.base.downloads import download_failure
from slimgate.core.base.errors import InputError, causes, first_line
from slimgate.core.data.tokens import TOKENIZER
from slimgate.core.models.libraries.hub import fetch
from slimgate.core.serving.served import TOKENIZER_FILES

_UNCROPPED_FROM = 384  # ConvNeXt's image processor, which ResNets use too, squashes from this size on.
_WHOLE_VOCABULARY = TOKENIZER, "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"
# A tokenizer is made from the first file of each row that its repository holds.
_TOKENIZER_SOURCES = (
    ("tokenizer_config.json",),
    ("special_tokens_map.json",),
    ("added_tokens.json",),
    (*_WHOLE_VOCABULARY, "vocab.json"),
    (*_WHOLE_VOCABULARY, "merges.txt"),
)


def read_image_processor(library: Any, path: Path) -> dict[str, Any]:
    try:
        processor = library.AutoImageProcessor.from_pretrained(path.parent, trust_remote_code=False)
        side, square = processor.size.get("shortest_edge"), processor.size.get("height")
        size, crop_pct = side or square, getattr(processor, "crop_pct", None)
        squash = side is None or (crop_pct is not None and size >= _UNCROPPED_FROM)
        if squash:
            crop_pct = None
        if getattr(processor, "do_center_crop", None):
            size, crop_pct = processor.crop_size["height"], processor.crop_size["height"] / size
        scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        unusual = [
            key for key in ("do_flip_channel_order", "rescale_offset", "include_top") if getattr(processor, key, 0)
        ]
        if unusual or (square and square != processor.size["width"]) or not (squash or crop_pct):
            raise ValueError(unusual[0] if unusual else "its images are not square")
        return {
            "input_size": [len(mean), size, size],
            "crop_pct": crop_pct or 1.0,
            "crop_mode": "squash" if squash else "center",
            "interpolation": Image.Resampling(processor.resample).name.lower(),
            "mean": [value / scale for value in mean],
            "std": [value / scale for value in std],
        }
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise InputError(f"slimgate cannot follow the preprocessing in {path}: {error}") from error


def read_tokenizer(library: Any, repository: str | Path, config: Any) -> dict[str, Any]:
    """The fields of a `Tokenization`, whose `sequence_length` is the longest that the model takes."""
    # The library takes a file that an outage withholds for one that does not exist, and builds another tokenizer.
    for alternatives in _TOKENIZER_SOURCES:
        with suppress(InputError):
            fetch(repository, *alternatives)
    try:
        # SigLIP names a tokenizer that cannot be saved as one file, though its repositories hold that file.
        kind = library.PreTrainedTokenizerFast if config.model_type == "siglip_text_model" else library.AutoTokenizer
        tokenizer = kind.from_pretrained(repository, trust_remote_code=False)
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            paths = [path for name in TOKENIZER_FILES if (path := Path(folder, name)).is_file()]
            files = {path.name: path.read_text(encoding="utf-8") for path in paths}
    except Exception as error:  # The tokenizers library raises the base class itself.
        what = f"Cannot load the tokenizer of {repository}"
        if request := next((cause for cause in causes(error) if isinstance(cause, HTTPError)), None):
            raise download_failure(what, request) from error
        raise InputError(f"{what}: {first_line(error)}") from error
    # Given no files, the library makes up a tokenizer that knows only its special tokens.
    if TOKENIZER not in files or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{repository} holds no tokenizer that can be saved as {TOKENIZER}.")
    if len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer of {repository} has {len(tokenizer)} tokens, the model {config.vocab_size}.")
    return {
        "sequence_length": min(tokenizer.model_max_length, config.max_position_embeddings),
        "vocabulary_size": len(tokenizer),
        "pad_id": tokenizer.pad_token_id or 0,
        "token_types": getattr(config, "type_vocab_size", 1) > 1,
        "files": files,
    }
