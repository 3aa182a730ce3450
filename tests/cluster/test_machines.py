"""Two launchers, as on two machines."""

import os
import subprocess
import sys

import pytest

TWO_MACHINES = """
import os, subprocess, sys
from tests.core.test_ranks import search

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
os.environ.update(PET_NNODES="2", PET_MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
helper = [sys.executable, "-m", "torch.distributed.run", "--node-rank=1", "-m", "slimgate.core.distributed.worker"]
with subprocess.Popen(helper) as other:
    try:
        history = search(sys.argv[1], probes=True, gpus=2, batch_size=2)[2]
        print(len(history.curves["measured_latency"]), other.wait(60))
    finally:
        other.terminate()
"""


def test_another_machine_joins_with_no_files_of_its_own_and_one_rank_probes(images):
    """In a network of its own, because torchrun then listens on every interface."""
    isolated = ["unshare", "--net", "--map-root-user"]
    if sys.platform != "linux" or subprocess.run(["env", *isolated, "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    command = [*isolated, sys.executable, "-c", TWO_MACHINES, images]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | {"PYTHONPATH": "."})
    assert result.stdout.split()[-2:] == ["2", "0"], result.stderr
