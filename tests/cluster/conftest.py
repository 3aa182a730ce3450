import os

import psutil
import pytest

from tests.cluster.api import Api
from tests.cluster.kubeflow import Kubeflow
from tests.cluster.node import Nodes
from tests.cluster.servers import OFFLINE, TOOLS, Servers
from tests.cluster.team import Team
from tests.processes import stop_fork_server

os.environ.update(OFFLINE)


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    assert (TOOLS / "etcd").exists(), "Run these tests with `make test-cluster`, which installs the servers."
    with Servers() as servers:
        servers.start(tmp_path_factory.mktemp("servers"))
        yield servers
        stop_fork_server()
        listening = [
            socket.laddr.ip
            for process in psutil.Process().children(recursive=True)
            for socket in process.net_connections()
            if socket.status == psutil.CONN_LISTEN
        ]
    assert set(listening) == {"127.0.0.1"}
    assert not psutil.Process().children(recursive=True)


@pytest.fixture(scope="session")
def api(servers):
    return Api(servers)


@pytest.fixture(scope="session")
def team(servers, api, tmp_path_factory):
    with Nodes() as nodes, Kubeflow() as kubeflow:
        nodes.start(api, tmp_path_factory.mktemp("pods"))
        kubeflow.start(api)
        with Team() as team:
            team.set_up(tmp_path_factory.mktemp("team"), servers, api, nodes, kubeflow)
            yield team
