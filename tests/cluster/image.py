"""What a container would give a pod: its host name, its token and, here only in name, its GPUs."""

import os
import socket
import sys
import tempfile

from kubernetes.config import incluster_config

# Pods are forked from a process that has imported these, which halves the time of the tests.
PRELOADED = ["kubernetes", "s3fs", "boto3", "slimgate.core.stages"]


def run(arguments, environment, home):
    os.setsid()
    os.chdir(home)
    os.environ.clear()
    os.environ.update(environment)
    with (home / "log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.argv[1:], tempfile.tempdir = arguments, None
    socket.gethostname = lambda: home.name
    incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME = "token", "ca.crt"
    from slimgate.pipelines.cluster import pod

    pod.require_gpus = lambda count: None
    sys.exit(pod.main())
