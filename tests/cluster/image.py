"""What a container would give a pod: its host name, its token and, here only in name, its GPUs."""

import importlib
import socket
import sys
from pathlib import Path

from kubernetes.config import incluster_config

COMMAND = [sys.executable, "-c", "from tests.cluster import image; image.run()"]


def run():
    name = Path.cwd().name
    socket.gethostname = lambda: name
    incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME = "token", "ca.crt"
    if hub := sys.modules.get("huggingface_hub.constants"):  # A forked pod has read the fork server's environment.
        importlib.reload(hub)
    from slimgate.pipelines.cluster import pod

    pod.require_gpus = lambda count: None
    sys.exit(pod.main())
