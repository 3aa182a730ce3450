"""A language model's continuation of a prompt, whole or piece by piece."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slimgate.core.serving.chat import ChatTemplate
from slimgate.core.serving.requests import BadRequest, Request, text_of
from slimgate.core.serving.sampling import GREEDY, Sampling
from slimgate.core.serving.served import Answer, Served
from slimgate.core.serving.texts import MOST_CHARACTERS

_USUAL_TOKENS, MOST_TOKENS = 64, 4096
_USUAL_SHORT_CONTEXT = 4096  # What transformers takes for a Phi-3 that names none.
_TOKENS_AT_ONCE = 256  # Each may get a logit for the whole vocabulary.
_HALF_A_CHARACTER = "\ufffd"  # What the first bytes of a character decode to, until the next token brings the rest.


class Prompt(NamedTuple):
    ids: list[int]
    most_new_tokens: int


@dataclass(frozen=True)
class Piece:
    """The text that one more token has settled, which may be empty. Only the last piece has a `finish_reason`."""

    text: str
    new_tokens: int  # This counts those written so far.
    finish_reason: str | None = None


class Generator(Served):
    fields = ("prompt", "messages", "max_new_tokens")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._template, config = ChatTemplate(self.files), self.manifest["architecture"]["args"]
        self.longest = config.get("max_position_embeddings") or config.get("n_positions") or self.encoder.length
        self.longest = min(self.longest, getattr(self.session, "longest_text", self.longest))
        self._ends = np.ravel(config.get("eos_token_id")).tolist()
        self._short_context = _short_context(config)

    def prepare(self, request: Request) -> Prompt:
        count, messages = request.get("max_new_tokens", _USUAL_TOKENS), request.get("messages")
        if type(count) is not int or not 0 < count <= MOST_TOKENS:
            raise BadRequest(f"max_new_tokens must be a whole number from 1 to {MOST_TOKENS}")
        if messages is not None and request.get("prompt") is not None:
            raise BadRequest("give either prompt or messages")
        given = request if messages is None else {"prompt": self._template.render(messages, prompting=True)}
        text = text_of(given, "prompt")
        if len(text) > MOST_CHARACTERS * self.longest:
            raise BadRequest(f"the prompt has {len(text):,} characters, and the model takes {self.longest - 1} tokens")
        # A template brings the special tokens itself.
        ids = self.encoder.uncut.encode(text, add_special_tokens=messages is None).ids
        if not 0 < len(ids) < self.longest:
            raise BadRequest(f"the prompt has {len(ids)} tokens, and the model takes from 1 to {self.longest - 1}")
        return Prompt(ids, min(count, self.longest - len(ids)))

    def answer(self, prepared: list[Prompt]) -> list[Answer]:
        answers = []
        for prompt in prepared:
            pieces = list(self.stream(prompt))
            answers.append({"text": "".join(piece.text for piece in pieces), "finish_reason": pieces[-1].finish_reason})
        return answers

    def stream(self, prompt: Prompt, sampling: Sampling = GREEDY) -> Iterator[Piece]:
        """Text is held back while it may still turn out to be half a character, or the start of a stop sequence."""
        new: list[int] = []
        text, sent = "", 0
        for token in self._tokens(prompt, sampling):
            new.append(token)
            text = self._text_after(prompt.ids, new)
            if (stop := sampling.find_stop(text)) is not None:
                yield Piece(text[sent:stop], len(new), "stop")
                return
            settled = max(sent, len(text.rstrip(_HALF_A_CHARACTER)) - sampling.longest_unfinished_stop)
            yield Piece(text[sent:settled], len(new))
            sent = settled
        yield Piece(text[sent:], len(new), "length" if len(new) == prompt.most_new_tokens else "stop")

    def _text_after(self, prompt: list[int], new: list[int]) -> str:
        """Decoded alone, the first new token might lose its space."""
        tokenizer = self.encoder.uncut
        before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + new)
        return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)

    def _tokens(self, prompt: Prompt, sampling: Sampling) -> Iterator[int]:
        """Yields the new tokens, without the one that ends the text."""
        ends = {*self._ends, self.encoder.uncut.token_to_id(self._template.tokens.get("eos_token", ""))}
        tokens, length = list(prompt.ids), len(prompt.ids) + prompt.most_new_tokens
        cache: list[Any] = []
        cached = room = 0
        rng = np.random.default_rng(sampling.seed)
        while len(tokens) < length:
            if len(tokens) > room:
                room = self._room_for(len(tokens), length)
                cache, cached = self._empty_cache(room), 0
            stop = min(len(tokens), cached + _TOKENS_AT_ONCE)
            if not cached and len(tokens) > self._short_context > 0:
                # The file chooses LongRoPE's frequencies by the last position of a call, so the first call must reach
                # beyond the original context.
                stop = self._short_context + 1
            logits, *cache = self._read(tokens[cached:stop], stop, cache)
            cached = stop
            if cached < len(tokens):
                continue
            if (token := sampling.choose(logits[0, -1], rng)) in ends:
                return
            tokens.append(token)
            yield token

    def _room_for(self, tokens: int, length: int) -> int:
        """How far a text of so many `tokens` may grow towards its full `length`, until it is read anew."""
        if hasattr(self.session, "open_cache"):  # llama.cpp takes all of a cache's memory at once.
            length = min(length, 2 * tokens + _TOKENS_AT_ONCE)
        # Once a text outgrows LongRoPE's original context, all of its positions turn by other angles.
        return min(length, self._short_context) if tokens <= self._short_context else length

    def _empty_cache(self, length: int) -> list[Any]:
        """llama.cpp's needs the room for `length` tokens from the start. That of an ONNX file grows."""
        if open_cache := getattr(self.session, "open_cache", None):
            return [open_cache(length)]
        return [np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32) for past in self.session.get_inputs()[2:]]

    def _read(self, new: list[int], total: int, cache: list[Any]) -> list[Any]:
        """The logits after these tokens, and the longer cache. `total` counts the cached tokens too."""
        arrays = [np.array([new], np.int64), np.ones((1, total), np.int64), *cache]
        names = [tensor.name for tensor in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))


def _short_context(config: dict[str, Any]) -> int:
    """The most tokens for which a model with LongRoPE, such as Phi-3, uses its short frequencies. Else -1."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "long_factor" not in rope:
        return -1
    key = "original_max_position_embeddings"
    return config.get(key) or rope.get(key) or _USUAL_SHORT_CONTEXT
