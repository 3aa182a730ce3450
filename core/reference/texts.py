"""Whole texts and pairs, through transformers' pipeline and through sentence-transformers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import needs_extra
from slimgate.core.data.batch import IDS, MASK, PROMPT
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.models.libraries import hugging_face, lora
from slimgate.core.models.source import TeacherSource
from slimgate.core.reference import heads
from slimgate.core.reference.comparison import LibraryCheck, by_size
from slimgate.core.reference.differences import compare_outputs, compare_tokens, compare_values, compare_vectors
from slimgate.core.reference.served_path import FileCall, Trace
from slimgate.core.reference.transformers_models import (
    compare_encodings,
    load_model,
    longest_input,
    reference_tokenizer,
    watching,
)
from slimgate.core.serving.requests import Request

_AS_THE_TEACHER: dict[str, Any] = {"device": "cpu", "trust_remote_code": False, "local_files_only": True}


def characters(sample: Sample) -> int:
    return sum(map(len, sample.texts))


class TextLabelCheck(LibraryCheck):
    """Classes, several labels, or numbers."""

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        for sample in by_size(split.samples, characters):
            yield sample.name, dict(zip(("text", "text_pair"), sample.texts, strict=False))

    def load_library(self) -> str:
        self._model, tokenizer = load_model(self.subject), reference_tokenizer(self.source)
        heads.fit_transformers_heads(self.subject, self._model)
        self._cut = {"truncation": True, "max_length": longest_input(self.source, tokenizer, self._model)}
        self._pipeline = hugging_face.library().pipeline(
            "text-classification", self._model, tokenizer=tokenizer, device="cpu"
        )
        return "transformers' pipeline"

    def compare(self, trace: Trace) -> None:
        (call,) = trace.calls
        with watching(self._model) as calls:
            scores = heads.pipeline_scores(self.subject, self._pipeline, trace.request, **self._cut)
        compare_encodings(call.inputs, calls[0].inputs)
        logits, scale = calls[0].output.logits.numpy(), heads.least_scale(self.subject)
        allowed = compare_outputs(call.outputs[0], logits, self.subject.tolerance, scale)
        heads.compare_scores(self.subject, trace.answer, scores, allowed)


class RerankingCheck(LibraryCheck):
    """The served score is the logit. A sigmoid after it, which some models have by default, changes no order."""

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        pairs = [(sample, passage) for sample in split.samples for passage in sample.texts[1:]]
        for number, (sample, passage) in enumerate(by_size(pairs, lambda pair: len(pair[0].texts[0]) + len(pair[1]))):
            yield f"{sample.name} (pair {number + 1})", {"query": sample.texts[0], "passage": passage}

    def load_library(self) -> str:
        with needs_extra("transformers"):
            from sentence_transformers import CrossEncoder

        config = self.source.origin.args | {"num_labels": 1}
        options = {"config_kwargs": config, "model_kwargs": {"dtype": torch.float32}, **_AS_THE_TEACHER}
        if self.source.adapter:  # It brings its own head.
            options["model_kwargs"] |= {"ignore_mismatched_sizes": True}
        with _saved_folder(self.source) as folder, hugging_face.quietly():
            self._encoder = CrossEncoder(str(folder), **options)
        _follow_the_run(self.source, self._encoder)
        return "CrossEncoder.predict"

    def compare(self, trace: Trace) -> None:
        (call,) = trace.calls
        pair = trace.request["query"], trace.request["passage"]
        with watching(self._encoder.transformers_model) as calls:
            (score,) = self._encoder.predict([pair], activation_fn=torch.nn.Identity(), show_progress_bar=False)
        compare_encodings(call.inputs, calls[0].inputs)
        allowed = compare_outputs(call.outputs[0], np.array(score), self.subject.tolerance)
        compare_values(trace.answer["score"], float(score), allowed, "the score")


class TextEmbeddingCheck(LibraryCheck):
    """Compares embeddings with no role, and in each role that may have a prompt."""

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        texts = [(sample.name, text) for sample in split.samples for text in sample.texts if text.strip()]
        *shorter, longest = by_size(texts, lambda entry: len(entry[1]))
        for name, text in [*shorter, longest]:
            yield f"{name} ({len(text)} characters)", {"text": text}
        embedding: Any = self.source.architecture.args["embedding"]
        for role in dict.fromkeys(["query", "document", *filter(None, embedding["prompts"])]):
            name, text = longest if role == "document" or not shorter else shorter[-1]
            yield f"{name} in the role {role}", {"text": text, "role": role}

    def load_library(self) -> str:
        self._is_tower = hugging_face.tower_task(self.source.architecture.name) is not None
        if self._is_tower:
            self._model, self._tokenizer = load_model(self.subject), reference_tokenizer(self.source)
            return "transformers' tokenizer and model"
        with needs_extra("transformers"):
            from sentence_transformers import SentenceTransformer

        options: dict[str, Any] = {
            "config_kwargs": dict(self.source.origin.args),
            "model_kwargs": {"dtype": torch.float32},
        }
        with _saved_folder(self.source) as folder, hugging_face.quietly():
            self._encoder = SentenceTransformer(str(folder), **options, **_AS_THE_TEACHER)
        _follow_the_run(self.source, self._encoder)
        if pooling := self.source.origin.pooling:
            # Around a bare encoder, the library has put a pooling of its own choice.
            self._encoder[1] = type(self._encoder[1])(self._encoder.get_embedding_dimension(), pooling_mode=pooling)
        return "SentenceTransformer.encode"

    def compare(self, trace: Trace) -> None:
        (call,) = trace.calls
        vector = self._ask_tower(trace, call) if self._is_tower else self._ask_encoder(trace, call)
        compare_vectors(call.outputs[0], vector, self.subject.tolerance, "outputs")
        compare_vectors(np.array(trace.answer["embedding"]), vector, self.subject.tolerance, "answers")

    def _ask_encoder(self, trace: Trace, call: FileCall) -> np.ndarray:
        encoder: Any = self._encoder
        role = trace.request.get("role")
        if role == "query":
            encode, prompt_name = encoder.encode_query, None
        elif role == "document":
            encode, prompt_name = encoder.encode_document, None
        else:
            encode, prompt_name = encoder.encode, role
        with watching(encoder.transformers_model) as calls:
            vector = encode(
                trace.request["text"],
                prompt_name=prompt_name,
                normalize_embeddings=self.source.origin.normalize,
                show_progress_bar=False,
            )
        compare_tokens(self._with_prompt(call), calls[0].inputs[IDS].numpy())
        return vector

    def _with_prompt(self, call: FileCall) -> np.ndarray:
        """The file puts the prompt's tokens in by itself. The model that it was exported from shows the result."""
        if PROMPT not in call.inputs:
            return call.inputs[IDS]
        with watching(self.teacher.model.get_submodule("model")) as calls:
            self.teacher.model(**{name: torch.tensor(array) for name, array in call.inputs.items()})
        return calls[0].inputs[IDS][calls[0].inputs[MASK].bool()].numpy()

    def _ask_tower(self, trace: Trace, call: FileCall) -> np.ndarray:
        # SigLIP was trained on texts that are padded to the full length, and its users must pad them so.
        padding = "max_length" if self.source.architecture.name == "siglip_text_model" else False
        longest = longest_input(self.source, self._tokenizer, self._model)
        options = {"padding": padding, "truncation": True, "max_length": longest, "return_tensors": "pt"}
        ids = self._tokenizer(trace.request["text"], **options).input_ids
        compare_tokens(call.inputs[IDS], ids.numpy())
        output = getattr(self._model, "get_text_features", self._model)(input_ids=ids)
        return output.get("text_embeds", output.get("pooler_output")).numpy()


def _saved_folder(source: TeacherSource) -> AbstractContextManager[Path]:
    """The weights of an adapter's base, with the modules and the tokenizer that lie beside the adapter."""
    base = Path(str(source.weights)).parent
    return lora.base_alone(base, Path(source.adapter).parent) if source.adapter else nullcontext(base)


def _follow_the_run(source: TeacherSource, encoder: Any) -> None:
    """Gives a model of sentence-transformers the run's adapter, and the recipe's limit on a text's length."""
    # The library would look for the adapter's base at the path that it had in training.
    if source.adapter:
        lora.attach(encoder.transformers_model, Path(source.adapter), source.architecture.args.get("vocab_size"))
    longest = longest_input(source, encoder.tokenizer, encoder.transformers_model)
    encoder.max_seq_length = min(longest, encoder.max_seq_length)
