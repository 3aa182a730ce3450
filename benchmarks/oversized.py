"""What very large tables, texts and images cost."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow.parquet
import torch
from PIL import Image
from torch import nn

from benchmarks.common import DISTILBERT, RESNET18
from benchmarks.page import Lines
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.batch import IMAGES, Inputs
from slimgate.core.data.sources import index_for_scoring
from slimgate.core.feeding.feed import open_reader
from slimgate.core.models.source import locate_teacher
from slimgate.core.tasks.plugin import TeacherOptions
from slimgate.core.training.whitening import whiten

_TITLE = "Oversized inputs"
_SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SHORT = {"effort": 0.05, "precision": "fp32", "target.speedup": 1.2, "workload.sequence_length": 32}


def _sentences(data: Path) -> list[str]:
    return [line.rpartition("\t")[0] for line in (data / "sst2/train.tsv").read_text().splitlines()[1:]]


def measure_rows(data: Path) -> Lines:
    """The same short run on both. Most of a run's peak is its model, which is why that is a small one."""
    folder, sentences = new_folder("rows"), _sentences(data)
    for count in (10_000, 10_000_000):
        (home := folder / str(count)).mkdir()
        with (table := home / "texts.csv").open("w") as file:
            file.write("text,source\n")
            file.writelines(f'"{text} {n}",{n % 7}\n' for n, text in enumerate(islice(cycle(sentences), count)))
        outcome = run_slimgate(home, {"model.id": _SMALL_ENCODER, "data.path": table.name} | _SHORT)
        line = {"input": f"a whole run on {count:,} rows, {table.stat().st_size / 1e6:.0f} MB"}
        yield _TITLE, line | {"memory": f"{outcome.peak_bytes / 1e6:.0f} MB", "time": f"{outcome.seconds:.0f} s"}
        table.unlink()


def measure_inputs(data: Path) -> Lines:
    folder, words = new_folder("oversized"), " ".join(_sentences(data)).replace(",", "").split()
    long, endless = " ".join(words[:8000]), (" ".join(words) * 2)[:4_000_000]
    (folder / "pair.csv").write_text(f"text,text_pair\n{long},{long}\n")
    (folder / "cell.csv").write_text(f"text,id\n{endless},1\n")
    rng = np.random.default_rng(0)
    columns = {"text": words[:10_000], "page": [rng.bytes(50_000) for _ in range(10_000)]}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "unused.parquet")
    for width in (3000, 30_000):
        (folder / str(width)).mkdir()
        Image.fromarray(rng.integers(256, size=(1, width, 3), dtype=np.uint8)).save(folder / f"{width}/strip.png")
    cases = {
        "a pair of 8,000 words each": (DISTILBERT, "pair.csv"),
        "a cell of 4 million characters": (DISTILBERT, "cell.csv"),
        "10,000 rows with an unused Parquet column of 500 MB": (DISTILBERT, "unused.parquet"),
        "an image of 3000×1": (RESNET18, "3000"),
        "an image of 30000×1": (RESNET18, "30000"),
    }
    for title, (model, name) in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            added, seconds = pool.submit(_read, model, folder / name).result()
        yield _TITLE, {"input": title, "memory": f"{added / 1e6:.0f} MB more", "time": f"{seconds:.1f} s"}
    (folder / "unused.parquet").unlink()


def _read(model: str, path: Path) -> tuple[int, float]:
    """Reads the file up to its first batch. The peak is counted from the moment that the teacher is loaded."""
    recipe = make_recipe({}, {"model.id": model, "data.path": str(path), "target.speedup": 2})
    source = locate_teacher(recipe.model)
    task = source.architecture.plugin()
    teacher, _ = task.load_teacher(source, TeacherOptions())
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _peak(), time.perf_counter()
    (reader := open_reader(index_for_scoring(recipe.data, task), teacher.spec, torch.device("cpu"))).check()
    next(iter(reader.batches()))
    return _peak() - before, time.perf_counter() - start


def _peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure_whitening(_data: Path) -> Lines:
    """CPU time, for the same convolution before a head that reads a pooled map, or a whole one."""
    images = [Inputs({IMAGES: torch.randn(32, 3, 32, 32)}) for _ in range(8)]
    for side in (1, 8, 32):
        layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(side), nn.Flatten()]
        model, start = nn.Sequential(*layers, nn.Linear(32 * side**2, 128), nn.Linear(128, 10)), time.process_time()
        whiten(model, images, "off")
        for batch in images:
            model(*batch).square().mean().backward()
        title = f"whitening and 8 steps, with {32 * side**2:,} inputs to a Linear"
        yield _TITLE, {"input": title, "time": f"{time.process_time() - start:.2f} s"}
