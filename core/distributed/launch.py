"""Run a training stage under torchrun, if its settings ask for several GPUs."""

import ctypes
import functools
import inspect
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

from slimgate.core.base.errors import Fault
from slimgate.core.base.hardware import check_gpus, yield_gpu_memory
from slimgate.core.base.progress import log
from slimgate.core.base.threads import most_threads
from slimgate.core.distributed import handover

Arguments = ParamSpec("Arguments")
Results = TypeVar("Results")

_SIGNAL_ON_PARENT_DEATH = 1  # Linux's PR_SET_PDEATHSIG.


def on_ranks(stage: Callable[Arguments, Results]) -> Callable[Arguments, Results]:
    """Runs a stage on several GPUs. It must take `data`, `config` and `checkpoint`, and return a tuple."""

    @functools.wraps(stage)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Results:
        bound = inspect.signature(stage).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        return stage(*args, **kwargs) if arguments["config"].gpus == 1 else _launch(stage, arguments)

    return run


def _launch(stage: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    gpus, checkpoint = arguments["config"].gpus, arguments.pop("checkpoint")
    check_gpus(arguments["data"].device, gpus)
    job = handover.Job(
        stage=f"{stage.__module__}:{stage.__name__}", checkpoint=checkpoint, verbose=log.isEnabledFor(logging.INFO)
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "given").mkdir()
        for key, value in (arguments | {"job": job}).items():
            if value is not None:
                handover.save(value, folder / "given" / key)
        yield_gpu_memory()
        status = _torchrun(folder, gpus)
        if (folder / "failure").exists():
            failure = handover.load(handover.Failure, folder / "failure")
            raise handover.EXPLAINED[failure.kind](failure.message)
        if status:
            raise Fault(f"A rank of {stage.__name__} failed; torchrun's messages above give the cause.")
        kinds = get_args(get_type_hints(stage)["return"])
        return tuple(handover.load(kind, folder / f"result-{number}") for number, kind in enumerate(kinds))


def _torchrun(folder: Path, gpus: int) -> int:
    environment = os.environ | {"OMP_NUM_THREADS": str(max(1, most_threads() // gpus))}
    options = [f"--nproc-per-node={gpus}", f"--log-dir={folder / 'logs'}"]
    # torchrun reads its options for several machines from PET_ variables.
    if "PET_NNODES" not in os.environ:
        # Its usual meeting point is a port that is open to the network, with no password.
        options += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'agents'}"]
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "SLIMGATE_RANKS_MEET": (folder / "ranks").as_uri()}
    command = [sys.executable, "-P", "-m", "torch.distributed.run", *options, "--no-python"]
    command += [sys.executable, "-P", "-m", "slimgate.core.distributed.worker", str(folder)]
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    # Or the ranks of a killed run would keep their GPUs.
    tie = functools.partial(prctl, _SIGNAL_ON_PARENT_DEATH, int(signal.SIGTERM)) if prctl else None
    with subprocess.Popen(command, env=environment, preexec_fn=tie) as process:
        try:
            return process.wait()
        finally:
            process.terminate()
