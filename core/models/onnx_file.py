"""A model's ONNX file, with those of its further graphs. It needs no PyTorch."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from slimgate.core.models.model_file import ModelFile
from slimgate.core.serving.graphs import ENCODER, MAIN, file_of, further_graphs

ONNX, ONNX_DATA = "model.onnx", "model.onnx.data"
GRAPH_FILES = (ONNX, ONNX_DATA, file_of(ENCODER), f"{file_of(ENCODER)}.data")
OPSET, IR_VERSION = 20, 10
LARGEST_FILE = 2.1e9  # Protocol buffers end at 2 GiB, so larger weights lie beside the graph.
_SMALL_TENSOR = 1024  # Shape inference must read those, so they stay in the graph.


class OnnxFile(ModelFile):
    """The file of a bundle's main graph also holds those of the others, which are saved and counted with it."""

    def __init__(self, copy_from: Path | None = None, name: str = MAIN) -> None:
        super().__init__(file_of(name), copy_from)
        self.beside: dict[str, OnnxFile] = {}

    @classmethod
    def of_bundle(cls, folder: Path, manifest: Mapping[str, Any]) -> "OnnxFile":
        file = cls(folder)
        file.beside = {name: cls(folder, name) for name in further_graphs(manifest)}
        return file

    @property
    def by_graph(self) -> dict[str, "OnnxFile"]:
        return {MAIN: self, **self.beside}

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "OnnxFile":
        width = onnx.helper.tensor_dtype_to_np_dtype
        file, size = cls(), sum(math.prod(x.dims) * width(x.data_type).itemsize for x in model.graph.initializer)
        for tensor in model.graph.initializer if size > LARGEST_FILE else ():
            if len(tensor.raw_data) > _SMALL_TENSOR:
                onnx.external_data_helper.set_external_data(tensor, ONNX_DATA)
        onnx.save(model, file.path)
        return file

    @classmethod
    def written(cls, model: ir.Model, largest: float = math.inf, name: str = MAIN) -> "OnnxFile":
        """Weights of over `largest` bytes go to the disk one by one. From there a session takes them with no copy."""
        file = cls(name=name)
        size = sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value)
        if size > min(LARGEST_FILE, largest):
            ir.save(model, file.path, external_data=f"{file.path.name}.data", size_threshold_bytes=_SMALL_TENSOR)
        else:
            ir.save(ir.external_data.load_to_model(model), file.path)
        return file

    def tidied(self) -> "OnnxFile":
        """After a library has written to `path`, with large weights in files of its own naming."""
        return self.of(onnx.load(self.path)) if self.is_split or self.must_split else self

    def joined(self) -> "OnnxFile":
        """Gives the file as users get it: in one piece, if that is possible."""
        return self if self.must_split else self.tidied()

    @property
    def must_split(self) -> bool:
        return self.size > LARGEST_FILE

    @property
    def is_split(self) -> bool:
        return len(list(self.path.parent.iterdir())) > 1

    def graph(self) -> onnx.ModelProto:
        """Loads the graph without the weights that lie beside it."""
        return onnx.load(self.path, load_external_data=False)

    def save(self, folder: Path) -> list[str]:
        return [name for file in self.by_graph.values() for name in file._copy(file.path.parent, folder)]

    def _paths(self) -> list[Path]:
        return [path for file in self.by_graph.values() for path in sorted(file.path.parent.iterdir())]


def join_outputs(outputs: list[np.ndarray]) -> np.ndarray:
    """Several outputs of a file, as the one tensor that its model gives inside slimgate."""
    return np.concatenate([x.reshape(len(x), -1) for x in outputs], 1) if len(outputs) > 1 else outputs[0]


def drop_value_info(graph: onnx.GraphProto, names: set[str]) -> None:
    """Forgets the types and shapes that are noted for these tensors, as a change to them would contradict those."""
    for value in [value for value in graph.value_info if value.name in names]:
        graph.value_info.remove(value)
