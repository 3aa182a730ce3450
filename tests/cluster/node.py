"""Stands in for the kubelets: it runs each pod that the real scheduler has placed as a process."""

import base64
import shutil
import signal
import ssl
import threading
import traceback
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from slimgate.pipelines.cluster.deployment import GPU
from slimgate.pipelines.cluster.placement import POD_COMMAND
from tests.cluster import image
from tests.cluster.api import CORE
from tests.cluster.servers import EVERYWHERE, end
from tests.processes import Launcher

IMAGE = "slimgate:test"
GPU_NODES = {"serving-node": "NVIDIA-L4", "training-node": "NVIDIA-A100"}
_MERGE = "application/strategic-merge-patch+json"


class Nodes(ExitStack):
    images = (IMAGE,)

    def start(self, api, folder):
        self._api, self._folder, self._ending = api, folder, threading.Event()
        self.pods, self.processes, self._reported, self._launcher = [], {}, set(), Launcher()
        port = self._serve_logs()
        for name in ("cpu-node", *GPU_NODES):
            self._register(name, port)
        self.callback(self._end_processes)
        thread = threading.Thread(target=self._keep_up)
        thread.start()
        self.callback(thread.join)
        self.callback(self._ending.set)

    def log(self, name):
        return (self._folder / name / "log").read_text()

    def _end_processes(self):
        for process in self.processes.values():
            if process.poll() is None:
                end(process)

    def _register(self, name, port):
        gpu = GPU_NODES.get(name)
        labels = {"nvidia.com/gpu.product": gpu} if gpu else {}
        room = {"cpu": "16", "memory": "64Gi", "pods": "50"} | ({GPU: "2"} if gpu else {})
        status = {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        self._api("api/v1/nodes", "POST", {"metadata": {"name": name, "labels": labels}, "status": status})
        # This also drops the taint of a node that is not ready.
        taints = [{"key": GPU, "value": "present", "effect": "NoSchedule"}] if gpu else []
        self._api(f"api/v1/nodes/{name}", "PATCH", {"spec": {"taints": taints}}, "application/merge-patch+json")

    def _serve_logs(self):
        nodes = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(nodes.log(self.path.split("/")[3]).encode())

            def log_message(self, *_):
                pass

        server, tls = ThreadingHTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._api.certificate, Path(self._api.certificate).with_suffix(".key"))
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)
        return server.server_port

    def _keep_up(self):
        while not self._ending.wait(0.3):
            try:
                for pod in self._api.items(f"{CORE}/pods", fieldSelector="spec.nodeName!="):
                    self._tend(pod)
            except Exception:
                traceback.print_exc()

    def _tend(self, pod):
        name, leaving = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        process = self.processes.get(name)
        if process is None and not leaving:
            self._start(pod)
        elif process and process.poll() is None:
            if leaving and (name, "signal") not in self._reported:
                self._reported.add((name, "signal"))
                process.send_signal(signal.SIGTERM)
        else:
            code = process.returncode if process else -signal.SIGTERM
            ended = {"terminated": {"exitCode": code if code >= 0 else 128 - code}}
            self._report(pod, "Failed" if code else "Succeeded", ended)
            if leaving:
                self._api(f"{CORE}/pods/{name}", "DELETE", allow=(404,), gracePeriodSeconds=0)

    def _start(self, pod):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        if container["image"] not in self.images:
            self._report(pod, "Pending", {"waiting": {"reason": "ErrImagePull", "message": "no such image"}})
            return
        home = self._folder / name
        home.mkdir(parents=True, exist_ok=True)
        if any(volume.get("projected") for volume in pod["spec"].get("volumes", ())):
            token = self._api(f"{CORE}/serviceaccounts/{pod['spec']['serviceAccountName']}/token", "POST", {})
            (home / "token").write_text(token.json()["status"]["token"])
            shutil.copy(self._api.certificate, home / "ca.crt")
        with (home / "log").open("a") as log:
            self.processes[name] = self._launch(pod, container, home, log)
        self.pods.append(pod)
        self._report(pod, "Running", {"running": {}})

    def _launch(self, pod, container, home, log):
        command = container["command"] + container["args"]
        assert command[: len(POD_COMMAND)] == POD_COMMAND
        # With no mounts of its own, a pod is sent to its own folder in place of each empty volume.
        empty = {volume["name"] for volume in pod["spec"]["volumes"] if "emptyDir" in volume}
        private = {mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in empty}
        variables = {name: str(home) if x in private else x for name, x in self._variables(pod, container).items()}
        arguments, environment = command[len(POD_COMMAND) :], EVERYWHERE | variables | {"PATH": "/usr/bin:/bin"}
        return self._launcher.start(arguments[0], image.COMMAND + arguments, home, environment, log)

    def _variables(self, pod, container):
        def secret(reference):
            found = self._api(f"{CORE}/secrets/{reference['name']}", allow=(404,) if reference.get("optional") else ())
            return {key: base64.b64decode(value).decode() for key, value in found.json().get("data", {}).items()}

        values = {}
        for source in container.get("envFrom", ()):
            if "secretRef" in source:
                values |= secret(source["secretRef"])
            else:
                values |= self._api(f"{CORE}/configmaps/{source['configMapRef']['name']}").json()["data"]
        for variable in container["env"]:
            source = variable.get("valueFrom", {})
            if path := source.get("fieldRef", {}).get("fieldPath"):
                about = pod["metadata"]
                values[variable["name"]] = (
                    about["labels"][path.split("'")[1]] if "'" in path else about[path.split(".")[1]]
                )
            elif not source:
                values[variable["name"]] = variable.get("value", "")
            elif value := secret(source["secretKeyRef"]).get(source["secretKeyRef"]["key"]):
                values[variable["name"]] = value
        port = self._api.url.rpartition(":")[2]
        return values | {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": port}

    def _report(self, pod, phase, state):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        if (name, phase) not in self._reported:
            self._reported.add((name, phase))
            status = {"name": container["name"], "image": container["image"], "state": state}
            body = {"status": {"phase": phase, "containerStatuses": [status]}}
            self._api(f"{CORE}/pods/{name}/status", "PATCH", body, _MERGE, allow=(404,))
