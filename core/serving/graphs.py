"""The names of a bundle's graphs, and the calls that an encoder-decoder makes to its two."""

from collections.abc import Mapping
from typing import Any

import numpy as np

MAIN, ENCODER = "model", "encoder"  # Every bundle has the first. In an encoder-decoder, that is the decoder.
GGUF = "model.gguf"  # A bundle for llama.cpp has this file, and none in ONNX.
PAST, PRESENT = "past_key_values", "present"  # How the names of a cache's inputs and outputs begin.
CROSS = "cross"  # The tensors that an encoder hands to its decoder start so.
WHOLE_HEAD = "whole_head"  # An input of a decoder that has a shortlist. If it is true, every logit is exact.
# In the metadata of a decoder that rounds all tokens of a call in one range, and so is meant to get them one by one.
ONE_RANGE = "slimgate.one_range"

# By the name of its graph, a session of ONNX Runtime or one like it.
Graphs = Mapping[str, Any]


def file_of(graph: str) -> str:
    return f"{MAIN}.onnx" if graph == MAIN else f"{MAIN}.{graph}.onnx"


def further_graphs(manifest: Mapping[str, Any]) -> list[str]:
    """Names the graphs beside the main one."""
    return [name for name in manifest.get("graphs", ()) if name != MAIN]


class Decoding:
    """The decoder at work on one source. All beams share what the encoder has given."""

    def __init__(self, decoder: Any, cross: dict[str, np.ndarray], whole_head: bool = False) -> None:
        self._decoder, self._cross, self._fixed = decoder, cross, dict(cross)
        inputs = {tensor.name: tensor.shape for tensor in decoder.get_inputs()}
        if WHOLE_HEAD in inputs:
            self._fixed[WHOLE_HEAD] = np.array([whole_head])
        past = {name: shape for name, shape in inputs.items() if name.startswith(PAST)}
        self._cache = {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in past.items()}

    @classmethod
    def of(cls, graphs: Graphs, source: np.ndarray) -> "Decoding":
        """Runs the encoder. `source` has no batch axis."""
        encoder = graphs[ENCODER]
        outputs = encoder.run(None, {encoder.get_inputs()[0].name: source[None]})
        return cls(graphs[MAIN], dict(zip((tensor.name for tensor in encoder.get_outputs()), outputs, strict=True)))

    def afresh(self, whole_head: bool = False) -> "Decoding":
        """Starts another text from the same source."""
        return Decoding(self._decoder, self._cross, whole_head)

    def read(self, tokens: np.ndarray) -> np.ndarray:
        logits, *cache = self._decoder.run(None, {"input_ids": tokens.astype(np.int64), **self._cache, **self._fixed})
        self._cache = dict(zip(self._cache, cache, strict=True))
        return logits

    def read_along(self, tokens: list[int], opening: int) -> np.ndarray:
        """The logits after the `opening` so many tokens, and after each later one."""
        if ONE_RANGE not in self._decoder.get_modelmeta().custom_metadata_map:
            return self.read(np.array([tokens]))[0, opening - 1 :]
        calls = [tokens[:opening], *([token] for token in tokens[opening:])]
        return np.stack([self.read(np.array([call]))[0, -1] for call in calls])

    def reorder(self, beams: list[int]) -> None:
        if beams != list(range(len(next(iter(self._cache.values()))))):
            self._cache = {name: cache.take(beams, 0) for name, cache in self._cache.items()}
