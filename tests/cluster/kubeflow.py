"""A stub of Kubeflow Pipelines' API. It walks the IR that it is sent, and starts each task as a pod."""

import json
import threading
import time
import uuid
from contextlib import ExitStack
from graphlib import TopologicalSorter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.cluster.api import CORE
from tests.cluster.servers import wait_for


class Kubeflow(ExitStack):
    def start(self, api):
        self._api, self.runs, self.recurring, self.refusing = api, {}, {}, False
        self.specs, stub = {}, self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "{}")
                status, reply = stub._answer(self.command, urlsplit(self.path).path.split("/")[3:], body)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST = do_DELETE = answer

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)
        self.url = f"http://127.0.0.1:{server.server_port}"

    def _answer(self, method, path, body):
        match method, path:
            case "GET", ["healthz"]:
                return 200, {"multi_user": True}
            case "GET", ["experiments"]:
                return 200, {"experiments": [{"experiment_id": "1"}]}
            case "POST", _ if self.refusing:
                return 403, {"message": "not a member of this namespace"}
            case "POST", ["runs"]:
                run = self._new_run()
                threading.Thread(target=self._walk, args=(run, body["pipeline_spec"]), daemon=True).start()
                return 200, run
            case "GET", ["runs", name]:
                return 200, self.runs[name]
            case "POST", ["runs", action] if action.endswith(":terminate"):
                name = action.removesuffix(":terminate")
                self.runs[name]["state"] = "CANCELING" if name in self.specs else "CANCELED"
                return 200, {}
            case "POST", ["recurringruns"]:
                self.recurring[name := str(uuid.uuid4())] = body
                return 200, {"recurring_run_id": name}
            case "DELETE", ["recurringruns", name] if self.recurring.pop(name, None):
                return 200, {}
        return 404, {}

    def begin(self, spec):
        """A run that has got as far as its first task."""
        run = self._new_run()
        assert self.run_task(run, spec, "fingerprint")
        return run

    def _new_run(self):
        name = str(uuid.uuid4())
        return self.runs.setdefault(name, {"run_id": name, "state": "RUNNING"})

    def _walk(self, run, spec):
        tasks, state = spec["pipeline_spec"]["root"]["dag"]["tasks"], "FAILED"
        order = TopologicalSorter({name: task.get("dependentTasks", ()) for name, task in tasks.items()})
        self.specs[run["run_id"]] = spec
        try:
            state = "SUCCEEDED" if all(self._try_task(run, spec, name) for name in order.static_order()) else state
        finally:
            run["state"] = "CANCELED" if run["state"] == "CANCELING" else state

    def _try_task(self, run, spec, task):
        """Whatever a pod's exit status, it is tried again."""
        policy = spec["pipeline_spec"]["root"]["dag"]["tasks"][task]["retryPolicy"]
        wait = float(policy["backoffDuration"].removesuffix("s"))
        for _ in range(1 + policy["maxRetryCount"]):
            if run["state"] == "CANCELING":
                break
            if self.run_task(run, spec, task):
                return True
            until = time.monotonic() + wait
            while time.monotonic() < until and run["state"] != "CANCELING":
                time.sleep(0.2)
            wait *= policy["backoffFactor"]
        return False

    def run_task(self, run, spec, task):
        name = f"{task}-{uuid.uuid4().hex[:6]}"
        about = {"name": name, "labels": {"pipeline/runid": run["run_id"], "step_name": task.replace("-", "_")}}
        self._api(f"{CORE}/pods", "POST", {"metadata": about, "spec": pod_of(spec, task)}, fieldValidation="Strict")

        def phase():
            return self._api(f"{CORE}/pods/{name}").json()["status"]["phase"]

        wait_for(name, lambda: phase() in ("Succeeded", "Failed"))
        return phase() == "Succeeded"


def pod_of(spec, task):
    container = spec["pipeline_spec"]["deploymentSpec"]["executors"][f"exec-{task}"]["container"]
    extras = spec["platform_spec"]["platforms"]["kubernetes"]["deploymentSpec"]["executors"][f"exec-{task}"]
    resources = container["resources"]
    limits = {"cpu": resources["resourceCpuLimit"], "memory": resources["resourceMemoryLimit"]}
    if gpus := resources.get("accelerator"):
        limits[gpus["resourceType"]] = gpus["resourceCount"]
    environment = list(container["env"])
    for secret in extras["secretAsEnv"]:
        for key in secret["keyToEnv"]:
            source = {"name": secret["secretName"], "key": key["secretKey"], "optional": secret.get("optional", False)}
            environment.append({"name": key["envVar"], "valueFrom": {"secretKeyRef": source}})
    for field in extras["fieldPathAsEnv"]:
        environment.append({"name": field["name"], "valueFrom": {"fieldRef": {"fieldPath": field["fieldPath"]}}})
    volumes = {x["volumeName"]: (x["mountPath"], {"emptyDir": {}}) for x in extras["emptyDirMounts"]}
    for x in extras.get("pvcMount", ()):
        volumes[x["constant"]] = x["mountPath"], {"persistentVolumeClaim": {"claimName": x["constant"]}}
    main = {key: container[key] for key in ("image", "command", "args")} | {
        "name": "main",
        "env": environment,
        "resources": {"limits": limits},
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "containers": [main],
        "restartPolicy": "Never",
        "serviceAccountName": "slimgate-step",
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "nodeSelector": extras.get("nodeSelector", {}).get("labels"),
        "tolerations": extras.get("tolerations"),
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
