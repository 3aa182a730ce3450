"""How each task is served."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from slimgate.core.serving import whole_samples as whole
from slimgate.core.serving.generation import Generator
from slimgate.core.serving.graphs import Graphs
from slimgate.core.serving.photos import Detector, Segmenter
from slimgate.core.serving.sequences import Rewriter, Transcriber
from slimgate.core.serving.served import Served
from slimgate.core.serving.within_texts import Answerer, Tagger

_SERVED: dict[str, Callable[..., Served]] = {
    "image-classification": partial(whole.Images, whole.one_class),
    "image-multi-label": partial(whole.Images, whole.several_labels),
    "image-regression": partial(whole.Images, whole.numbers),
    "image-embedding": partial(whole.Images, whole.vector),
    "object-detection": Detector,
    "semantic-segmentation": Segmenter,
    "text-classification": partial(whole.Texts, whole.one_class),
    "text-multi-label": partial(whole.Texts, whole.several_labels),
    "text-regression": partial(whole.Texts, whole.numbers),
    "text-embedding": partial(whole.EmbeddedTexts, whole.vector),
    "reranking": partial(whole.Passages, whole.score),
    "token-classification": Tagger,
    "question-answering": Answerer,
    "text-generation": Generator,
    "text-to-text": Rewriter,
    "speech-recognition": Transcriber,
}


def open_served(folder: Path, graphs: Graphs, batch_size: int) -> Served | None:
    """None for a model that takes only tensors, such as a module of the user's own."""
    task = json.loads((folder / "manifest.json").read_bytes())["architecture"].get("task", "image-classification")
    return _SERVED[task](folder, graphs, batch_size) if task in _SERVED else None
