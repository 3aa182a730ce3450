"""A language model's continuations, through transformers' `generate`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from slimgate.core.data.batch import IDS, MASK
from slimgate.core.data.chats import CHAT
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.libraries import hugging_face
from slimgate.core.reference.comparison import LibraryCheck, by_size
from slimgate.core.reference.differences import compare_answers, compare_outputs, compare_tokens
from slimgate.core.reference.served_path import FileCall, Trace
from slimgate.core.reference.texts import characters
from slimgate.core.reference.transformers_models import load_model, reference_tokenizer
from slimgate.core.serving.requests import Request

_NEW_TOKENS = 4
# A server reads so long a prompt in two calls. A large model takes minutes on a CPU for many more.
_LONGEST_PROMPT, _SHORT_PROMPT = 300, 24


class GenerationCheck(LibraryCheck):
    """A server takes the likeliest token each time, so the model's settings for sampling are left out."""

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        *shorter, longest = by_size(split.samples, characters)
        prompts = [(sample, _SHORT_PROMPT) for sample in shorter[-1:]] + [(longest, _LONGEST_PROMPT)]
        for number, (sample, most_tokens) in enumerate(prompts, start=1):
            request = self._prompt(sample, most_tokens) | {"max_new_tokens": _NEW_TOKENS}
            yield f"{sample.name} (prompt {number})", request

    def _prompt(self, sample: Sample, most_tokens: int) -> Request:
        if sample.role != CHAT:
            return {"prompt": self._start_of(sample.texts[0], most_tokens)}
        messages = json.loads(sample.texts[0])
        asked = next((place for place, message in enumerate(messages) if message["role"] == "assistant"), 0)
        opening = messages[: asked or len(messages)]
        for message in opening:
            if isinstance(message.get("content"), str):
                message["content"] = self._start_of(message["content"], most_tokens // len(opening))
        return {"messages": opening}

    def _start_of(self, text: str, most_tokens: int) -> str:
        tokenization = Tokenization.model_validate(self.source.preprocessing)
        # Half of the context leaves room for the special tokens and for the new ones.
        most_tokens = max(1, min(most_tokens, tokenization.sequence_length // 2))
        offsets = tokenization.open_tokenizer(truncate=False).encode(text, add_special_tokens=False).offsets
        return text if len(offsets) <= most_tokens else text[: offsets[most_tokens - 1][1]]

    def trace(self, split: Split) -> dict[str, Trace]:
        """Only the last token's logits are compared, and those of a whole prompt would take much memory."""
        traces = super().trace(split)
        for trace in traces.values():
            trace.calls[:] = [replace(call, outputs=[call.outputs[0][0, -1].copy()]) for call in trace.calls]
        return traces

    def load_library(self) -> str:
        self._model, self._tokenizer = load_model(self.subject), reference_tokenizer(self.source)
        ends = [self._model.generation_config.eos_token_id, self._model.config.eos_token_id]
        ends.append(self._tokenizer.eos_token_id)
        self._ends = sorted({int(end) for some in ends if some is not None for end in np.ravel(some)})
        self._model.generation_config = hugging_face.library().GenerationConfig(eos_token_id=self._ends or None)
        return "transformers' generate"

    def compare(self, trace: Trace) -> None:
        prompt = self._encode(trace.request)
        our_tokens, our_logits = _replay(trace.calls)
        compare_tokens(our_tokens[: len(prompt)], prompt)
        if len(prompt) not in our_logits:  # The server has read a longer prompt.
            compare_tokens(our_tokens, prompt)

        ids = torch.tensor([prompt])
        generated = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=_NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = generated.sequences[0].tolist()
        for length, logits in enumerate(generated.logits, start=len(prompt)):
            if length not in our_logits:  # The server has stopped sooner, which the answers show.
                break
            compare_outputs(our_logits[length], logits[0].numpy(), self.subject.tolerance)
            if our_logits[length].argmax() != tokens[length]:
                return  # The logits agree, so two tokens tie, and from here on the texts may rightly differ.

        has_ended = tokens[-1] in self._ends
        compare_answers(trace.answer["finish_reason"], "stop" if has_ended else "length", "the reason to finish")
        text = self._continuation(prompt, tokens[:-1] if has_ended else tokens)
        compare_answers(trace.answer["text"], text, "the text")

    def _encode(self, request: Request) -> list[int]:
        if "messages" in request:
            options: dict[str, Any] = {"add_generation_prompt": True, "return_dict": True}
            return self._tokenizer.apply_chat_template(request["messages"], **options)[IDS]
        return self._tokenizer(request["prompt"])[IDS]

    def _continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """Decodes the continuation as transformers' pipeline does: what the whole text has beyond the prompt."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, whole = self._tokenizer.decode(prompt, **options), self._tokenizer.decode(tokens, **options)
        if whole.startswith(before):
            return whole.removeprefix(before)
        return self._tokenizer.decode(tokens[len(prompt) :], **options)


def _replay(calls: list[FileCall]) -> tuple[list[int], dict[int, np.ndarray]]:
    """All tokens that the file has read, and its logits for the next one by the length of the text so far."""
    tokens: list[int] = []
    logits = {}
    for call in calls:
        new, length = call.inputs[IDS][0].tolist(), call.inputs[MASK].shape[1]
        tokens = tokens[: length - len(new)] + new
        logits[length] = call.outputs[0]
    return tokens, logits
