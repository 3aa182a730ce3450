"""Log the ONNX file as an MLflow model, and register it."""

import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import mlflow
import onnx
import onnxruntime
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.types import Schema, TensorSpec

from slimgate.core.export.bundle import Bundle
from slimgate.core.latency.onnx_runtime import PROVIDERS
from slimgate.core.recipe import Recipe, Workload

_RESULT_TAG = "slimgate.result"


def model_name(recipe: Recipe) -> str:
    if recipe.tracking.model_name:
        return recipe.tracking.model_name
    return re.sub(r"[^\w.-]+", "-", f"{Path(recipe.model.id).name}-{Path(recipe.data.path).name}")


def log_model(shipped: Bundle, workload: Workload) -> ModelInfo:
    """Logs into the active run."""
    assert shipped.onnx is not None
    model, spec = onnx.load_from_string(shipped.onnx), shipped.spec
    runtime = "onnxruntime-gpu" if workload.device == "cuda" else "onnxruntime"
    return mlflow.onnx.log_model(
        model,
        name="model",
        signature=ModelSignature(_schema(model.graph.input), _schema(model.graph.output)),
        # Listed here because MLflow would start a process to guess them.
        pip_requirements=[f"onnx=={metadata.version('onnx')}", f"{runtime}=={onnxruntime.__version__}"],
        onnx_execution_providers=[PROVIDERS[workload.device]],
        onnx_session_options={"intra_op_num_threads": workload.threads},
        save_as_external_data=False,
        metadata={"labels": spec.labels, "preprocessing": spec.portable_preprocessing()},
    )


def _schema(tensors: Iterable[onnx.ValueInfoProto]) -> Schema:
    def describe(name: str, kind: onnx.TypeProto.Tensor) -> TensorSpec:
        shape = tuple(dimension.dim_value or -1 for dimension in kind.shape.dim)
        return TensorSpec(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), shape, name)

    return Schema([describe(tensor.name, tensor.type.tensor_type) for tensor in tensors])


def register(model: ModelInfo, name: str, result_digest: str, tags: dict[str, str]) -> str:
    """The URI of the version. A result that is registered already gets no second one."""
    client = mlflow.MlflowClient()
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    same = client.search_model_versions(f"name = '{name}' AND tags.`{_RESULT_TAG}` = '{result_digest}'")
    tags = tags | {_RESULT_TAG: result_digest}
    version = (
        same[0]
        if same
        else client.create_model_version(name, model.model_uri, model.run_id, tags, model_id=model.model_id)
    )
    return f"models:/{name}/{version.version}"
