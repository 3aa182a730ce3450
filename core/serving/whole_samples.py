"""The tasks that give one vector of numbers for an image, a text or a pair."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slimgate.core.serving import pixels
from slimgate.core.serving.prompts import Prompts
from slimgate.core.serving.requests import BadRequest, Request, file_content, text_of
from slimgate.core.serving.served import Answer, Arrays, Served, noting_cut

_MOST_CLASSES = 20
_FAR_OUTSIDE = 10  # Times the range of normalised pixels.
Reading = Callable[[np.ndarray, list[str]], Answer]


def class_names(labels: list[str]) -> list[str]:
    """A lone label is that of a lone logit: the name of its positive class, or just the output's number."""
    if len(labels) != 1:
        return labels
    return ["0", "1"] if labels[0] in ("0", "1") else [f"not {labels[0]}", *labels]


def one_class(logits: np.ndarray, labels: list[str]) -> Answer:
    logits, names = np.append(0, logits) if len(logits) == 1 else logits, class_names(labels)
    chances = np.exp(logits - np.logaddexp.reduce(logits))
    likeliest = np.argsort(-logits, kind="stable")[:_MOST_CLASSES]
    return {"label": names[likeliest[0]], "probabilities": {names[x]: float(chances[x]) for x in likeliest}}


def several_labels(logits: np.ndarray, labels: list[str]) -> Answer:
    chances = dict(zip(labels, np.exp(-np.logaddexp(0, -logits)).tolist(), strict=True))
    return {"labels": [name for name, logit in zip(labels, logits, strict=True) if logit > 0], "probabilities": chances}


def numbers(outputs: np.ndarray, labels: list[str]) -> Answer:
    return {"values": dict(zip(labels, outputs.tolist(), strict=True))}


def vector(outputs: np.ndarray, _: list[str]) -> Answer:
    return {"embedding": outputs.tolist()}


def score(outputs: np.ndarray, _: list[str]) -> Answer:
    return {"score": outputs.item()}


class Prepared(NamedTuple):
    arrays: Arrays
    is_cut: bool = False


class OneOutput(Served):
    def __init__(self, reading: Reading, *args: Any) -> None:
        super().__init__(*args)
        self._reading = reading

    def answer(self, prepared: list[Prepared]) -> list[Answer]:
        results = zip(prepared, self.run([sample.arrays for sample in prepared]), strict=True)
        return [noting_cut(self._reading(outputs, self.labels), sample.is_cut) for sample, (outputs,) in results]

    def encoded(self, *texts: str) -> Prepared:
        if not len(found := self.encoder.encode(texts)):
            raise BadRequest("it has no tokens")
        return Prepared(self.tokens(found.ids, found.type_ids), self.encoder.is_cut(texts, found))


class Images(OneOutput):
    fields = ("image",)

    def prepare(self, request: Request) -> Prepared:
        content = file_content(request, "image")
        try:
            return Prepared({"images": pixels.prepare(content, self.rules)})
        except ValueError as error:
            raise BadRequest(f"image cannot be read, as {error}") from error

    def check_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:
        check_normalised(tensors["images"], self.rules)


def check_normalised(images: np.ndarray, rules: Mapping[str, Any]) -> None:
    largest = max(max(abs(mean), abs(1 - mean)) / std for mean, std in zip(rules["mean"], rules["std"], strict=True))
    if (found := np.abs(images).max(initial=0)) > _FAR_OUTSIDE * largest:
        raise BadRequest(
            f"images reaches {found:.0f}, and normalised pixels stay within {largest:.1f}. Send files as image."
        )


class Texts(OneOutput):
    fields = ("text", "text_pair")

    def prepare(self, request: Request) -> Prepared:
        return self.encoded(*(text_of(request, x) for x in self.fields if x == "text" or request.get(x) is not None))


class Passages(OneOutput):
    fields = ("query", "passage")

    def prepare(self, request: Request) -> Prepared:
        query = text_of(request, "query")
        if self.manifest["format_version"] < 3:  # Such a model has always been served so.
            query = query.strip()
        return self.encoded(query, text_of(request, "passage"))


class EmbeddedTexts(OneOutput):
    fields = ("text", "role")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._prompts = Prompts(self.encoder, self.manifest["architecture"]["args"]["embedding"])

    def prepare(self, request: Request) -> Prepared:
        role = request.get("role") or ""
        if role not in self._prompts.roles:
            raise BadRequest(f"role must be {' or '.join(self._prompts.roles[1:])}, and is {role!r:.40}")
        ids, prompt, is_cut = self._prompts.encode(role, text_of(request, "text"))
        if not ids:
            raise BadRequest("it has no tokens")
        arrays = self.tokens(ids, [0] * len(ids))
        if self.rules.get("prompt_lengths"):
            arrays["prompt"] = np.array(prompt, np.int64)
        return Prepared(arrays, is_cut)


# A task is a kind of input, and a way to read the model's output.
image_classes = partial(Images, one_class)
image_labels = partial(Images, several_labels)
image_numbers = partial(Images, numbers)
image_vectors = partial(Images, vector)
text_classes = partial(Texts, one_class)
text_labels = partial(Texts, several_labels)
text_numbers = partial(Texts, numbers)
text_vectors = partial(EmbeddedTexts, vector)
passage_scores = partial(Passages, score)
