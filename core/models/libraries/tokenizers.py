"""The tokenizer of a model of transformers, as the files that serving reads."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HTTPError

from slimgate.core.base.downloads import download_failure
from slimgate.core.base.errors import InputError, causes, first_line
from slimgate.core.data.tokens import TOKENIZER
from slimgate.core.models.libraries.hub import fetch
from slimgate.core.serving.served import TOKENIZER_FILES

_WHOLE_VOCABULARY = TOKENIZER, "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"
# A tokenizer is made from the first file of each row that its repository holds.
_TOKENIZER_SOURCES = (
    ("tokenizer_config.json",),
    ("special_tokens_map.json",),
    ("added_tokens.json",),
    (*_WHOLE_VOCABULARY, "vocab.json"),
    (*_WHOLE_VOCABULARY, "merges.txt"),
)


def load_tokenizer(library: Any, repository: str | Path, model_type: str) -> Any:
    # The library takes a file that an outage withholds for one that does not exist, and builds another tokenizer.
    for alternatives in _TOKENIZER_SOURCES:
        with suppress(InputError):
            fetch(repository, *alternatives)
    # SigLIP names a tokenizer that cannot be saved as one file, though its repositories hold that file.
    kind = library.PreTrainedTokenizerFast if model_type == "siglip_text_model" else library.AutoTokenizer
    with _naming_failures(repository):
        return kind.from_pretrained(repository, trust_remote_code=False)


@contextmanager
def _naming_failures(repository: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The tokenizers library raises the base class itself.
        what = f"Cannot load the tokenizer of {repository}"
        if request := next((cause for cause in causes(error) if isinstance(cause, HTTPError)), None):
            raise download_failure(what, request) from error
        raise InputError(f"{what}: {first_line(error)}") from error


def read_tokenizer(library: Any, repository: str | Path, config: Any) -> dict[str, Any]:
    """Gives the fields of a `Tokenization`, whose `sequence_length` is the longest that the model takes.

    `ignores_token_types` is for the architecture: a model whose tokenizer gives it no types was trained on zeros.
    """
    tokenizer = load_tokenizer(library, repository, config.model_type)
    with _naming_failures(repository):
        files = save_tokenizer(tokenizer)
    # Given no files, the library makes up a tokenizer that knows only its special tokens.
    if TOKENIZER not in files or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{repository} holds no tokenizer that can be saved as {TOKENIZER}.")
    # Gemma 3's tokenizer has a token for images, which its text model lacks. Ordinary text never gives such a token.
    beyond = set(range(config.vocab_size, len(tokenizer)))
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    if beyond - special:
        raise InputError(f"The tokenizer of {repository} has {len(tokenizer)} tokens, the model {config.vocab_size}.")
    fields = {
        "sequence_length": min(tokenizer.model_max_length, config.max_position_embeddings),
        "vocabulary_size": min(len(tokenizer), config.vocab_size),
        # Padding is masked, so any token that the model knows will do.
        "pad_id": 0 if tokenizer.pad_token_id in beyond else tokenizer.pad_token_id or 0,
        "token_types": getattr(config, "type_vocab_size", 1) > 1,
        "files": files,
    }
    if tokenizer.truncation_side == "left":
        fields["truncation_side"] = "left"
    if fields["token_types"] and "token_type_ids" not in tokenizer.model_input_names:
        fields["ignores_token_types"] = True
    return fields


def save_tokenizer(tokenizer: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = [path for name in TOKENIZER_FILES if (path := Path(folder, name)).is_file()]
        return {path.name: path.read_text(encoding="utf-8") for path in paths}
