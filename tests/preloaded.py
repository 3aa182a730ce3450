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
    *("pytest", "boto3", "s3fs", "kfp", "mlflow.store.tracking.sqlalchemy_store", "slimgate.core.run.stages"),
    *("zenml.zen_stores.rest_zen_store", "zenml.zen_stores.sql_zen_store", "zenml.integrations.registry"),
    "zenml.integrations.kubernetes.orchestrators",
):
    importlib.import_module(name)
gc.freeze()
gc.enable()
