"""What the fork server of `processes.py` imports, under the variables that the libraries read on import."""

import gc
import importlib
import os

from slimgate.pipelines.libraries import configure_mlflow, own_the_terminal

own_the_terminal(verbose=False)
configure_mlflow()
os.environ["ZENML_CONFIG_PATH"] = os.devnull  # If an import made ZenML settle on a folder, every fork would share it.
gc.disable()
for name in (
    *("pytest", "boto3", "s3fs", "kfp", "mlflow.store.tracking.sqlalchemy_store", "slimgate.core.run.table"),
    *("sklearn.base", "scipy.stats", "mlflow.onnx", "mlflow.pyfunc", "mlflow.store.model_registry.sqlalchemy_store"),
    *("slimgate.core.tasks.image_classification", "zenml.config.compiler"),
    *("zenml.zen_stores.rest_zen_store", "zenml.zen_stores.sql_zen_store", "zenml.integrations.registry"),
    "zenml.integrations.kubernetes.orchestrators",
):
    importlib.import_module(name)
# MLflow lists every installed package when it first checks a model's requirements.
importlib.import_module("mlflow.utils.requirements_utils").warn_dependency_requirement_mismatches(["pyyaml"])
importlib.import_module("tests.simulated").skip_peak_memory()
gc.freeze()
gc.set_threshold(50_000)  # The reason is in conftest.py.
gc.enable()
