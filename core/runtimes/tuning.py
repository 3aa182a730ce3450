"""The forms that one model's file can take. A file says which it has, so that any process runs it so."""

from collections.abc import Mapping
from typing import Literal
from weakref import WeakKeyDictionary

import onnx_ir as ir

from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Workload
from slimgate.core.models.onnx_file import OnnxFile

_KEY = "slimgate.tuning"


class Tuning(Record):
    # The usual ones have ONNX Runtime's attention in encoders, and the fused ones are for CUDA. The cached ones let a
    # decoder on a CPU write to its cache in place. TensorRT and OpenVINO import only the standard ones.
    operators: Literal["usual", "standard", "fused", "cached"] = "usual"
    nhwc: bool = False  # Whether the CUDA provider keeps feature maps with their channels last.
    last_logits: bool = False

    def __str__(self) -> str:
        return f"{self.operators} operators in NHWC" if self.nhwc else f"{self.operators} operators"

    @classmethod
    def first(cls, workload: Workload, can_cache: bool = False) -> "Tuning":
        """Until a measurement has chosen another."""
        last_logits = workload.logits == "last"
        if workload.tensorrt or workload.runtime == "openvino" or workload.operators == "standard":
            return cls(operators="standard", last_logits=last_logits)
        caches = can_cache and (workload.runtime, workload.device) == ("onnxruntime", "cpu")
        return cls(operators="cached" if caches else "usual", last_logits=last_logits)

    @classmethod
    def of(cls, file: OnnxFile) -> "Tuning":
        if file not in _READ:  # Reading it means parsing the weights too.
            _READ[file] = cls.among({x.key: x.value for x in file.graph().metadata_props})
        return _READ[file]

    @classmethod
    def among(cls, metadata: Mapping[str, str]) -> "Tuning":
        return cls.model_validate_json(metadata.get(_KEY, "{}"))

    def write(self, model: ir.Model) -> None:
        model.metadata_props[_KEY] = self.model_dump_json()


USUAL = Tuning()
_READ: WeakKeyDictionary[OnnxFile, Tuning] = WeakKeyDictionary()
