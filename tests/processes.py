"""Start Python programs without waiting for PyTorch, ZenML and MLflow each time: by forking a server that has them."""

import atexit
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing import connection, forkserver, resource_tracker

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])
_POLLING = threading.Lock()  # An exit status can be read only once, and starting a process polls all others.


class Launcher:
    """The first program of each kind is a new process, which tests the order of its imports. The rest are forked."""

    def __init__(self):
        self._kinds = set()

    def start(self, kind, command, folder, environment, log=None):
        """`command` is a Python script or `python -c`. Both streams go to the open file `log`, or to `stdout`."""
        if kind in self._kinds:
            return _Fork(command, folder, environment, log)
        self._kinds.add(kind)
        streams = {"stdout": log or subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)


def stop_fork_server():
    forkserver._forkserver._stop()
    resource_tracker._resource_tracker._stop()


class _Fork:
    """As much of `Popen` as the tests use."""

    def __init__(self, command, folder, environment, log):
        reading, writing = (None, os.dup(log.fileno())) if log else os.pipe()
        self.stdout = None if log else os.fdopen(reading)
        with connection.Connection(writing) as output, _POLLING:
            self._process = _FORKS.Process(target=_run, args=(list(map(str, command)), folder, environment, output))
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _POLLING:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        assert connection.wait([self._process.sentinel], timeout), "It is still running."
        return self.poll()

    def communicate(self, timeout=None):
        read = []
        reader = threading.Thread(target=lambda: read.append(self.stdout.read()), daemon=True)
        reader.start()
        self.wait(timeout)
        reader.join()
        self.stdout.close()
        return read[0], None

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.wait()


def _run(command, folder, environment, output):
    os.setsid()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    # The server's own objects remember whether its streams could seek.
    sys.stdout, sys.stderr = (os.fdopen(stream, "w", buffering=1) for stream in (1, 2))
    importlib.import_module("tests.preloaded")  # The server would hide an ImportError.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # These two have read the server's environment.
    tempfile.tempdir = None
    sys.modules["kubernetes.config.kube_config"].KUBE_CONFIG_DEFAULT_LOCATION = os.getenv("KUBECONFIG", "absent")
    try:
        if command[:2] == [sys.executable, "-c"]:
            sys.argv = ["-c", *command[3:]]
            exec(command[2], {"__name__": "__main__"})
        else:
            sys.argv = command
            runpy.run_path(command[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
