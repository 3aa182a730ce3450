"""What a container would give a pod: its host name, its token and, here only in name, its GPUs."""

import os
import socket
import sys

from kubernetes.config import incluster_config

from slimgate.pipelines.cluster import pod

if __name__ == "__main__":
    socket.gethostname = lambda: os.environ["HOSTNAME"]
    incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME = "token", "ca.crt"
    pod.require_gpus = lambda count: None
    sys.exit(pod.main())
