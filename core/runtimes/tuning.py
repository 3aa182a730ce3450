"""The forms that one model's file can take for a GPU. A file says which it has, so that any process runs it so."""

from typing import Literal

import onnx

from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Workload
from slimgate.core.models.onnx_file import OnnxFile

_KEY = "slimgate.tuning"


class Tuning(Record):
    # The usual ones have ONNX Runtime's attention in encoders. TensorRT imports only the standard ones.
    operators: Literal["usual", "standard", "fused"] = "usual"
    nhwc: bool = False  # Whether the CUDA provider keeps feature maps with their channels last.

    def __str__(self) -> str:
        return f"{self.operators} operators" + " in NHWC" * self.nhwc

    @classmethod
    def first(cls, workload: Workload) -> "Tuning":
        """Until a measurement has chosen another."""
        return cls(operators="standard" if workload.tensorrt else "usual")

    @classmethod
    def of(cls, file: OnnxFile) -> "Tuning":
        return cls.model_validate_json(next((x.value for x in file.graph().metadata_props if x.key == _KEY), "{}"))

    def write(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=_KEY, value=self.model_dump_json())


USUAL = Tuning()
