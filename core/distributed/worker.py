"""One rank of a stage. The first has the job in a folder, and hands it to the others, on whatever machine."""

import inspect
import logging
import os
import pkgutil
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path
from typing import get_args, get_type_hints

import torch
from torch import distributed

from slimgate.core.base.hardware import pick_device
from slimgate.core.base.progress import log
from slimgate.core.data.dataset import TrainingData
from slimgate.core.distributed import handover, ranks

_PATIENCE = timedelta(hours=2)  # The others wait while the first rank probes or validates.


def main(folder: Path | None) -> None:
    """There is a folder only on the machine that runs slimgate."""
    warnings.simplefilter("ignore")
    _join()
    first = ranks.rank() == 0
    if first and not folder:
        raise SystemExit("The machine that runs slimgate must have the node rank 0.")
    with tempfile.TemporaryDirectory() as scratch:
        given = folder / "given" if first and folder else Path(scratch, "given")
        _copy_from_first(given)
        job = handover.load(handover.Job, given / "job")
        checkpoint = job.checkpoint if first else Path(scratch, "checkpoint")
        _copy_from_first(checkpoint)
        logging.basicConfig(format="  %(message)s")
        log.setLevel(logging.ERROR if not first else logging.INFO if job.verbose else logging.WARNING)
        try:
            results = _run(job.stage, given, checkpoint)
        except tuple(handover.EXPLAINED.values()) as error:
            kind = next(name for name, known in handover.EXPLAINED.items() if isinstance(error, known))
            if folder:
                handover.save(handover.Failure(kind=kind, message=str(error)), folder / "failure")
            raise SystemExit(str(error)) from None
    if first and folder:
        for number, result in enumerate(results):
            handover.save(result, folder / f"result-{number}")
    ranks.share(b"")  # No rank leaves while another may still need it.
    distributed.destroy_process_group()


def _join() -> None:
    distributed.init_process_group(
        # NCCL starts only when a tensor on a GPU needs it.
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
        os.environ.get("SLIMGATE_RANKS_MEET", "env://"),
        _PATIENCE,
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )


def _copy_from_first(root: Path | None) -> None:
    """A file, or a folder."""
    found = [root, *root.rglob("*")] if root else []
    for name in ranks.from_first(lambda: [str(path.relative_to(root or "")) for path in found if path.is_file()]):
        assert root is not None
        content = ranks.share((root / name).read_bytes() if ranks.rank() == 0 else b"")
        if ranks.rank():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)


def _run(name: str, given: Path, checkpoint: Path | None) -> tuple[object, ...]:
    if pick_device(handover.load(TrainingData, given / "data").device).type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    stage = inspect.unwrap(pkgutil.resolve_name(name))
    # Of an optional argument, the kind that it has when it is given.
    kinds = {key: (*get_args(kind), kind)[0] for key, kind in get_type_hints(stage).items() if (given / key).exists()}
    return stage(**{key: handover.load(kind, given / key) for key, kind in kinds.items()}, checkpoint=checkpoint)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else None)
