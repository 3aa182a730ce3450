"""A GGUF file in llama.cpp, with the calls of a session of ONNX Runtime."""

import functools
import logging
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from slimgate.core.serving.graphs import PAST, PRESENT
from slimgate.core.serving.requests import BadRequest

_IDS, _MASK = "input_ids", "attention_mask"


@functools.cache
def library() -> Any:
    import llama_cpp

    # It would describe each tensor that it loads. This level is the only one at which that is left out.
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp


def _load(path: str | Path, only_vocabulary: bool = False) -> Any:
    settings = library().llama_model_default_params()
    settings.n_gpu_layers, settings.vocab_only = 0, only_vocabulary
    if not (model := library().llama_model_load_from_file(bytes(Path(path)), settings)):
        raise RuntimeError(f"llama.cpp {library().__version__} cannot load {path}.")
    return model


def tokenize(path: Path, texts: Sequence[str]) -> list[list[int]]:
    """Splits the texts with the file's own tokenizer, and adds no special token."""
    model, found = _load(path, only_vocabulary=True), []
    vocabulary = library().llama_model_get_vocab(model)
    for text in map(str.encode, texts):
        ids = (library().llama_token * (3 * len(text) + 3))()  # A space may become three bytes.
        count = library().llama_tokenize(vocabulary, text, len(text), ids, len(ids), False, True)
        found.append(ids[:count])
    library().llama_model_free(model)
    return found


class Session:
    """Takes `input_ids` and `attention_mask`, and gives the logits of all tokens.

    With a `Cache` as its past, it reads on from there, and gives the last token's logits and that cache.
    """

    def __init__(self, path: str | Path, threads: int) -> None:
        self.model, self.threads = _load(path), threads
        # At the exit of the process, a cache might otherwise be freed after its model.
        weakref.finalize(self, library().llama_model_free, self.model).atexit = False
        self.longest_text = library().llama_model_n_ctx_train(self.model)
        self.vocabulary_size = library().llama_vocab_n_tokens(library().llama_model_get_vocab(self.model))

    def get_inputs(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(name=name) for name in (_IDS, _MASK, PAST)]

    def get_outputs(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(name=name) for name in ("logits", PRESENT)]

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def open_cache(self, length: int, texts: int = 1) -> "Cache":
        return Cache(self, length, texts)

    def run(self, _: None, arrays: Mapping[str, Any]) -> list[Any]:
        ids = arrays[_IDS]
        if cache := arrays.get(PAST):
            return [cache.read(ids, all_logits=False), cache]

        is_real = np.asarray(arrays[_MASK], bool)
        if ids.ndim != 2 or ids.shape != is_real.shape or not 0 < ids.shape[1] <= self.longest_text:
            raise BadRequest(f"{_IDS} and {_MASK} must both be as (text, token), with 1 to {self.longest_text} tokens.")
        if not ((ids >= 0) & (ids < self.vocabulary_size)).all():
            raise BadRequest(f"{_IDS} must be from 0 to {self.vocabulary_size - 1}.")
        logits, cache = np.zeros((*ids.shape, self.vocabulary_size), np.float32), self.open_cache(ids.shape[1])
        for row in np.flatnonzero(is_real.any(1)):
            cache.keep(0)
            logits[row, is_real[row]] = cache.read(ids[row, is_real[row]][None], all_logits=True)[0]
        return [logits]


class Cache:
    """A context of llama.cpp with its usual settings. It has room for so many `texts` of `length` tokens."""

    def __init__(self, session: Session, length: int, texts: int) -> None:
        settings = library().llama_context_default_params()
        settings.n_ctx = settings.n_batch = texts * (length + -length % 256)  # It rounds each text's room so.
        settings.n_seq_max, settings.n_threads, settings.n_threads_batch = texts, session.threads, session.threads
        self._session, self.length = session, 0
        self._context = library().llama_init_from_model(session.model, settings)
        if not self._context:
            raise MemoryError(f"llama.cpp has no room for {texts} texts of {length} tokens.")
        self._batch = library().llama_batch_init(settings.n_batch, 0, 1)
        weakref.finalize(self, _free, self._context, self._batch, session).atexit = False

    def keep(self, length: int) -> None:
        """Forgets the tokens of each text beyond so many."""
        library().llama_memory_seq_rm(library().llama_get_memory(self._context), -1, length, -1)
        self.length = length

    def read(self, ids: np.ndarray, all_logits: bool) -> np.ndarray:
        self.decode(ids, all_logits)
        shape = (len(ids), ids.shape[1] if all_logits else 1, self._session.vocabulary_size)
        return np.ctypeslib.as_array(library().llama_get_logits(self._context), shape).copy()

    def decode(self, ids: np.ndarray, all_logits: bool) -> None:
        """`ids` are as (text, token). The logits stay in llama.cpp's own memory."""
        batch, new = self._batch, ids.shape[1]
        batch.n_tokens = ids.size
        for place, token in enumerate(ids.ravel().tolist()):
            text, position = divmod(place, new)
            batch.token[place], batch.pos[place] = token, self.length + position
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, text
            batch.logits[place] = all_logits or position == new - 1
        if status := library().llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed to read {ids.size} tokens, with the status {status}.")
        self.length += new


def _free(context: Any, batch: Any, _: Session) -> None:
    """It holds the session, whose model must outlive the context."""
    library().llama_batch_free(batch)
    library().llama_free(context)
