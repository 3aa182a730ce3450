"""A model's ONNX file, which travels by its path. It needs no PyTorch."""

import math
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

ONNX, ONNX_DATA = "model.onnx", "model.onnx.data"
PAST, PRESENT = "past_key_values", "present"  # How the names of a cache's inputs and outputs begin.
OPSET = 20
LARGEST_FILE = 2.1e9  # Protocol buffers end at 2 GiB, so larger weights lie beside the graph.
_SMALL_TENSOR = 1024  # Shape inference must read those, so they stay in the graph.


class OnnxFile:
    """Lies in a temporary folder that lasts as long as this object. Nothing changes it once it is written."""

    def __init__(self, copy_from: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="slimgate-"), ONNX)
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)
        if copy_from:
            _copy(copy_from, self.path.parent)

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
    def written(cls, model: ir.Model, largest: float = math.inf) -> "OnnxFile":
        """Weights of over `largest` bytes go to the disk one by one. From there a session takes them with no copy."""
        file, size = cls(), sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value)
        if size > min(LARGEST_FILE, largest):
            ir.save(model, file.path, external_data=ONNX_DATA, size_threshold_bytes=_SMALL_TENSOR)
        else:
            ir.save(ir.external_data.load_to_model(model), file.path)
        return file

    def tidied(self) -> "OnnxFile":
        """After a library has written to `path`, with large weights in files of its own naming."""
        return self.of(onnx.load(self.path)) if self.is_split or self.must_split else self

    def joined(self) -> "OnnxFile":
        """As users get it: in one piece, if that is possible."""
        return self if self.must_split else self.tidied()

    @property
    def must_split(self) -> bool:
        return self.size > LARGEST_FILE

    @property
    def is_split(self) -> bool:
        return len(list(self.path.parent.iterdir())) > 1

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.path.parent.iterdir())

    def graph(self) -> onnx.ModelProto:
        """Without the weights that lie beside it."""
        return onnx.load(self.path, load_external_data=False)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def contents(self) -> list[memoryview]:
        return [np.memmap(path, mode="r").data for path in sorted(self.path.parent.iterdir())]

    def save(self, folder: Path) -> list[str]:
        return _copy(self.path.parent, folder)


def _copy(source: Path, target: Path) -> list[str]:
    return [shutil.copyfile(source / x, target / x).name for x in (ONNX, ONNX_DATA) if (source / x).exists()]


def join_outputs(outputs: list[np.ndarray]) -> np.ndarray:
    """Several outputs of a file, as the one tensor that its model gives inside slimgate."""
    return np.concatenate([x.reshape(len(x), -1) for x in outputs], 1) if len(outputs) > 1 else outputs[0]
