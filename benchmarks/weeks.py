"""What a scheduled run saves by starting from its champion, and a teacher that is only a stock ONNX file."""

import base64
import subprocess
from pathlib import Path
from typing import Any

import requests
import timm
import torch
from safetensors.torch import save_file

from benchmarks.common import RESNET18, Setting, quality
from benchmarks.page import Cells, Lines
from benchmarks.whole_runs import SLIMGATE, new_folder, run_slimgate
from slimgate.core.structure.form import Form

_ARCHITECTURE = RESNET18.removeprefix("timm/")
_SECTION = "From week to week"
_NEW_EVERY = 40  # One photo in so many arrives in the second week.
_TUNING_STEPS, _TUNING_BATCH, _TUNING_RATE = 40, 16, 1e-4


def play_weeks(data: Path) -> Lines:
    folder, photos = new_folder("weeks"), sorted((data / "imagenet1k").glob("*/*/*"))
    # Each class keeps its first photo, so that the head stays as it is.
    late = {photo for photo in photos[::_NEW_EVERY] if photo != min(photo.parent.iterdir())}
    model = timm.create_model(_ARCHITECTURE, pretrained=True).eval()

    _link_photos(set(photos) - late, data, folder)
    yield _SECTION, _run("the first", model, folder)
    _link_photos(late, data, folder)
    yield _SECTION, _run(f"{len(late)} new photos", model, folder)
    yield _SECTION, _run("a retrained teacher", _trained_further(model, data), folder)


def last_week_from_scratch(data: Path) -> Lines:
    folder, model = new_folder("weeks-from-scratch"), timm.create_model(_ARCHITECTURE, pretrained=True).eval()
    _link_photos(set((data / "imagenet1k").glob("*/*/*")), data, folder)
    yield _SECTION, _run("the same in a new workspace", _trained_further(model, data), folder)


def _link_photos(photos: set[Path], data: Path, folder: Path) -> None:
    for photo in photos:
        link = folder / "data" / photo.relative_to(data / "imagenet1k")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photo)


def _run(title: str, model: torch.nn.Module, folder: Path) -> Cells:
    teacher = folder / "teacher.safetensors"
    save_file(model.state_dict(), teacher)
    keys = {"model.id": str(teacher), "model.architecture": _ARCHITECTURE, "data.path": str(folder / "data")}
    _, seconds, _, report = run_slimgate(folder, keys | {"target.speedup": 4, "tracking.model_name": "weekly"})
    return {"run": title, "began with": report["start"]["route"]} | _figures(report, seconds)


def _trained_further(model: torch.nn.Module, data: Path) -> torch.nn.Module:
    optimizer = torch.optim.AdamW(model.parameters(), _TUNING_RATE)
    for batch in Setting(data, "1k-resnet18-4x").feed.batches("retraining", range(_TUNING_STEPS), _TUNING_BATCH):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(*batch.inputs), batch.targets).backward()
        optimizer.step()
    return model


def _figures(report: dict[str, Any], seconds: float) -> Cells:
    return {
        "teacher": quality(report["teacher"]),
        "top-1": quality(report["student"]),
        "KL": f"{report['kl']:.3f}",
        "speed-up": f"{report['speedup']:.2f}×",
        "ships": f"{report['precision']}, {Form.model_validate(report['form'])}",
        "decision": report["promotion"]["decision"],
        "time": f"{seconds / 60:.1f} min",
    }


def compress_stock_export(data: Path) -> Lines:
    folder, model = new_folder("stock-onnx"), timm.create_model(_ARCHITECTURE, pretrained=True).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), folder / "model.onnx")
    flags = ["--model", "model.onnx", "--data", str(data / "imagenet1k"), "--speedup", "2"]
    _, seconds, _, report = run_slimgate(folder, {"model.architecture": _ARCHITECTURE}, *flags)
    champion = report["registered_model"].rpartition("/")[0] + "@champion"
    served = _served_accuracy(folder, champion, sorted((data / "imagenet1k/val").glob("*/*")))
    yield "A teacher in ONNX", {"run": "ResNet-18, 2×, auto"} | _figures(report, seconds) | {"served": served}


def _served_accuracy(folder: Path, model: str, photos: list[Path]) -> str:
    """Of every reporting photo, sent as a file to `slimgate serve`."""
    with subprocess.Popen(
        [SLIMGATE, "serve", model, "--port=0"], cwd=folder, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout is not None
            port = server.stdout.readline().partition("port ")[2].split()[0]
            right = 0
            for photo in photos:
                body = {"inputs": [base64.b64encode(photo.read_bytes()).decode()]}
                answer = requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60)
                right += answer.json()["predictions"][0]["label"] == photo.parent.name
        finally:
            server.terminate()
    return f"{100 * right / len(photos):.1f}"
