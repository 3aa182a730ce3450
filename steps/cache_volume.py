"""A cluster's cache volume, which a pod may have no right to write to."""

import os
import tempfile

from slimgate.core.base.errors import InputError

CACHE_VARIABLE = "SLIMGATE_CACHE_VOLUME"  # Its path, in the pods that mount it.
IMAGE_GROUP = 10001  # k8s/Dockerfile has the same number.


def check_cache_volume() -> None:
    """Kubeflow cannot set fsGroup, and many storage drivers ignore it."""
    if path := os.environ.get(CACHE_VARIABLE):
        try:
            tempfile.TemporaryFile(dir=path).close()
        except PermissionError as error:
            raise InputError(
                f"This pod cannot write to the cache volume at {path}. Run `slimgate doctor --on`, which hands it to "
                f"the group {IMAGE_GROUP} if its driver allows. Else do so by hand, or take `cache` out of the profile."
            ) from error
