"""A module of the user's own, as its code has it, before slimgate has rewritten any of its layers."""

from collections.abc import Iterator

import torch

from slimgate.core.data.dataset import Split
from slimgate.core.feeding.feed import open_reader
from slimgate.core.models.weights import load_weights
from slimgate.core.reference.comparison import LibraryCheck
from slimgate.core.reference.differences import compare_outputs
from slimgate.core.reference.served_path import FileCall, Trace, open_baseline
from slimgate.core.serving.graphs import MAIN
from slimgate.core.serving.requests import Request
from slimgate.core.structure.adapter import leaves

_SAMPLES = 3


class ModuleCheck(LibraryCheck):
    """Its requests are tensors, and its outputs are its answers."""

    # A module may sort or select inside, and a tie there changes one sample's outputs entirely.
    fewest_differences = 2

    def requests(self, split: Split) -> Iterator[tuple[str, Request]]:
        reader = open_reader(split, self.teacher.spec, torch.device("cpu"))
        for index in reader.spread(_SAMPLES):
            yield split.samples[index].name, reader.collate([index]).inputs.arrays()

    def trace(self, split: Split) -> dict[str, Trace]:
        session, traces = open_baseline(self.teacher)[MAIN], {}
        for name, arrays in self.requests(split):
            outputs = session.run(None, arrays)
            traces[name] = Trace(arrays, [FileCall(arrays, outputs)], answer={})
        return traces

    def load_library(self) -> str:
        self._model = self.source.architecture.as_written(seed=0)
        if self.source.weights:
            load_weights(self._model, self.source.architecture, [], self.source)
        self._model.float()
        return "the module itself"

    def compare(self, trace: Trace) -> None:
        (call,) = trace.calls
        tensors = {name: torch.tensor(array) for name, array in call.inputs.items()}
        result = self._model(**tensors) if self.teacher.spec.architecture.keywords else self._model(*tensors.values())
        for ours, (_, theirs) in zip(call.outputs, leaves(result), strict=True):
            compare_outputs(ours.astype(float), theirs.double().numpy(), self.subject.tolerance)
