"""A folder that is both an MLflow model and a bundle, so that a version needs nothing beside itself."""

from collections.abc import Container, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import onnx
import onnxruntime
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from slimgate.core.base.plugins import LLAMA_CPP
from slimgate.core.config.recipe import PromotionConfig, Recipe, Workload
from slimgate.core.config.settings import validate
from slimgate.core.data.batch import IDS, MASK
from slimgate.core.data.signature import Signature
from slimgate.core.models.bundle import Bundle, ModelSpec, Stored
from slimgate.core.reports.output import save_report
from slimgate.core.reports.report import Report
from slimgate.core.runtimes.onnx_runtime import GPU_SESSION, provider_names
from slimgate.core.serving.graphs import GGUF
from slimgate.steps.tracking.version_code import write_code

_RECIPE = "recipe.yaml"
# JSON cannot hold the shape of an empty cache, so a language model's example has one token in it.
_EXAMPLE_SIZES = {"length": 2, "past_length": 1, "total_length": 3, "samples": 1000}
# The options that hold on any machine and for any shape, each as its provider spells "on".
_SERVED_OPTIONS = {"prefer_nhwc": "1"} | dict.fromkeys(
    ("trt_fp16_enable", "trt_int8_enable", "trt_layer_norm_fp32_fallback"), "True"
)
_TENSORRT = "tensorrt-cu13-libs>=10,<11"  # The provider links libnvinfer.so.10.


def save_package(folder: Path, shipped: Bundle, report: Report, recipe: Recipe, identity: Model) -> None:
    describe = _describe_gguf if shipped.gguf else _describe_onnx
    describe(folder, shipped, report, identity)
    identity.flavors["python_function"] |= {"loader_module": write_code(folder / "code"), "code": "code"}
    identity.save(folder / "MLmodel")
    # This also replaces MLflow's copy of model.onnx with the very bytes that were measured.
    shipped.save(folder, report.history, report.origin)
    # A version goes to servers, so it holds none of the user's samples. The run's own report has them.
    save_report(folder, report.model_copy(update={"disagreements": []}))
    (folder / _RECIPE).write_text(yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False))


def _describe_gguf(folder: Path, shipped: Bundle, report: Report, identity: Model) -> None:
    """MLflow has no flavor for llama.cpp."""
    spec, workload = shipped.spec, report.workload
    tokens = [TensorSpec(np.dtype(np.int64), (-1, -1), name) for name in (IDS, MASK)]
    logits = TensorSpec(np.dtype(np.float32), (-1, -1, -1), "logits")
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module="loader",
        mlflow_model=identity,
        signature=ModelSignature(Schema(list(tokens)), Schema([logits])),
        input_example={IDS: np.zeros((1, 2), np.int64), MASK: np.ones((1, 2), np.int64)},
        pip_requirements=_requirements(workload, spec),
        metadata={"labels": spec.labels, "preprocessing": spec.portable_preprocessing()},
    )
    identity.flavors["python_function"]["data"] = GGUF
    identity.add_flavor(
        "gguf", data=GGUF, runtime=workload.runtime, threads=workload.threads, batch_size=workload.batch_size
    )


def _describe_onnx(folder: Path, shipped: Bundle, report: Report, identity: Model) -> None:
    assert shipped.onnx is not None
    model, spec, workload = shipped.onnx.graph(), shipped.spec, report.workload
    cuda = workload.device == "cuda"
    mlflow.onnx.save_model(
        model,
        str(folder),
        mlflow_model=identity,
        signature=ModelSignature(_schema(model.graph.input), _schema(model.graph.output)),
        input_example=shipped.example(1, ragged=True).arrays()
        if isinstance(spec.preprocessing, Signature) or getattr(spec.preprocessing, "size_varies", False)
        else {tensor.name: _example(tensor) for tensor in model.graph.input},
        # Listed here because MLflow would start a process to guess them.
        pip_requirements=_requirements(workload, spec),
        onnx_execution_providers=provider_names(workload),
        onnx_session_options={"intra_op_num_threads": workload.threads}
        | ({"extra_session_config": GPU_SESSION} if cuda else {}),
        save_as_external_data=False,
        metadata={"labels": spec.labels, "preprocessing": spec.portable_preprocessing()},
    )
    identity.flavors["onnx"] |= {"runtime": workload.runtime, "batch_size": workload.batch_size}
    if cuda:
        # The options stand beside the providers, as every release of slimgate reads plain names among those.
        identity.flavors["onnx"]["provider_options"] = _served_options(report)


def read_policy(folder: Path) -> PromotionConfig:
    return PromotionConfig(**_known_keys(folder, "promotion", PromotionConfig.model_fields))


def read_interface(folder: Path) -> tuple[ModelSpec, Workload]:
    """What a version's callers rely on."""
    spec = Stored.open(folder).spec
    return spec, spec.sized(validate(Workload, _known_keys(folder, "workload", Workload.model_fields)))


def _requirements(workload: Workload, spec: ModelSpec) -> list[str]:
    runtime = "onnxruntime-gpu[cuda,cudnn]" if workload.device == "cuda" else "onnxruntime"
    others = ["pillow"]
    if spec.preprocessing.files:
        others.append("tokenizers")
    if getattr(spec.preprocessing, "sampling_rate", None):
        others.append("av")
    if workload.runtime == "openvino":
        others.append("openvino")
    if workload.runtime == LLAMA_CPP:
        others.append("llama-cpp-python")
    pinned = [f"onnx=={metadata.version('onnx')}", f"{runtime}=={onnxruntime.__version__}"]
    pinned += [f"{name}=={metadata.version(name)}" for name in others]
    return [*pinned, _TENSORRT] if workload.tensorrt else pinned


def _served_options(report: Report) -> dict[str, dict[str, str]]:
    timed = report.execution.providers if report.execution else {}
    return {
        name: {key: on for key, on in _SERVED_OPTIONS.items() if timed.get(name, {}).get(key) in ("1", "True", "true")}
        for name in provider_names(report.workload)
    }


def _known_keys(folder: Path, section: str, known: Container[str]) -> dict[str, Any]:
    """A later slimgate may share the registry, and write more."""
    stored = yaml.safe_load((folder / _RECIPE).read_bytes())[section]
    return {key: value for key, value in stored.items() if key in known}


def _schema(tensors: Iterable[onnx.ValueInfoProto]) -> Schema:
    return Schema([TensorSpec(_dtype(x), tuple(size.dim_value or -1 for size in _sizes(x)), x.name) for x in tensors])


def _example(tensor: onnx.ValueInfoProto) -> np.ndarray:
    """Blank, so that none of the user's data goes to the registry."""
    shape = [size.dim_value or _EXAMPLE_SIZES.get(size.dim_param, 1) for size in _sizes(tensor)]
    return np.full(shape, tensor.name == MASK, _dtype(tensor))


def _sizes(tensor: onnx.ValueInfoProto) -> Iterable[onnx.TensorShapeProto.Dimension]:
    return tensor.type.tensor_type.shape.dim


def _dtype(tensor: onnx.ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
