"""Detection and segmentation: whole runs, each beside stock int8 on smaller photos, and the U-Net that is a teacher."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization
from torch.nn import functional
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.common import RUNS, UNET, Setting
from benchmarks.independent import Call, compare_calls
from benchmarks.page import Lines
from benchmarks.whole_runs import new_folder, run_slimgate
from slimgate.core.base.progress import quiet
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.feeding.inference import autocast
from slimgate.core.measure.evaluation import open_predictor
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.reports.output import read_report
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import weight_levels

_SECTION = "Detection and segmentation"
_STEPS, _BATCH, _CROP = 300, 8, 192
_CALIBRATED, _SIZE_STEP = 32, 16


def whole_run(name: str, data: Path) -> Lines:
    run, folder = RUNS[name], new_folder(name)
    if run.model == str(UNET) and not UNET.exists():
        train_unet(data / "camvid")
    _, seconds, peak_bytes, _ = run_slimgate(folder, run.keys(data))
    report = read_report(folder / "out")
    line = {"run": run.title, "file": f"{report.precision}, {report.form}", "speed-up": f"{report.speedup:.2f}×"}
    line |= {
        "metric": report.metric,
        "teacher": f"{report.teacher.score:.1f}",
        "student": f"{report.student.score:.1f}",
    }
    line |= {
        "drop": report.drop_in_words,
        "weights kept": f"{report.student.parameters / report.teacher.parameters:.0%}",
    }
    yield _SECTION, line | {"time": f"{seconds / 60:.1f} min", "memory": f"{peak_bytes / 1e9:.1f} GB"}
    yield _SECTION, {"run": run.title} | _stock_int8(Setting(data, name), run.speedup)


def _stock_int8(setting: Setting, speedup: float) -> dict[str, str]:
    """ONNX Runtime's own static int8 of the teacher, on the largest photos at which it meets the target."""
    teacher, exact = setting.teacher, export_baseline(setting.teacher)
    rounded, rules = _quantized(exact.onnx, setting.feed), teacher.spec.preprocessing
    for size in range(rules.image_size, 0, -_SIZE_STEP):
        small = rules.model_copy(
            update={"image_size": size, "longest_side": rules.longest_side * size // rules.image_size}
        )
        width, height = small.place(
            (rules.width, rules.height) if rules.padding is None else _photo_size(setting)
        ).canvas
        slow, fast = partial(_call, exact.onnx, rules.shape), partial(_call, rounded, (3, height, width))
        if (found := compare_calls(slow, fast, sessions=1, rounds=3)) >= speedup:
            break
    spec = teacher.spec.model_copy(update={"preprocessing": small})
    predict = open_predictor(replace(Bundle(teacher.model, spec), onnx=rounded), "onnxruntime", "cpu")
    batches = open_reader(setting.reporting, spec, torch.device("cpu")).batches()
    quality = spec.task.quality(((predict(x.inputs), x.targets) for x in batches), spec.labels)
    return {"file": f"stock int8, {size} px", "speed-up": f"{found:.2f}×", "student": f"{quality.score:.1f}"}


def _photo_size(setting: Setting) -> tuple[int, int]:
    reader = open_reader(setting.reporting, setting.teacher.spec, torch.device("cpu"))
    return reader.photo(setting.reporting.samples[0]).size


def _quantized(exact: OnnxFile, feed: Feed) -> OnnxFile:
    """By channel, and only the convolutions and products with weights, as a detector's other nodes do not bear it."""

    class Calibration(quantization.CalibrationDataReader):
        samples: Iterator[dict[str, np.ndarray]] = (x.arrays() for x in feed.inputs("stock", _CALIBRATED, 1))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.samples, None)

    graph, rounded = exact.graph().graph, OnnxFile()
    last_convolution = max(place for place, node in enumerate(graph.node) if node.op_type == "Conv")
    with tempfile.TemporaryDirectory() as folder, quiet():
        quantization.quant_pre_process(exact.path, prepared := Path(folder, "prepared.onnx"), skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            rounded.path,
            Calibration(),
            per_channel=True,
            reduce_range=weight_levels() < 127,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=[node.name for node in graph.node[last_convolution + 1 :]],
        )
    return rounded


def _call(file: OnnxFile, shape: tuple[int, ...]) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file.path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"images": np.random.default_rng(0).standard_normal((1, *shape), np.float32)})


def train_unet(camvid: Path) -> None:
    """segmentation_models_pytorch's, on a pretrained ResNet-18. It sees only the train split."""
    import segmentation_models_pytorch as smp

    torch.manual_seed(0)
    paths = sorted((camvid / "train/images").iterdir())
    masks = [tv_tensors.Mask(decode_image(camvid / "train/masks" / f"{path.stem}.png")[0]) for path in paths]
    shares = torch.stack(masks).flatten().bincount()[:11].float()
    colours = smp.encoders.get_preprocessing_params("tu-resnet18")
    moves = [v2.RandomResize(288, 432), v2.RandomCrop(_CROP), v2.RandomHorizontalFlip()]
    augment = v2.Compose([*moves, v2.ToDtype(torch.float32, scale=True), v2.Normalize(colours["mean"], colours["std"])])

    model = smp.Unet("tu-resnet18", encoder_weights="imagenet", classes=11).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, _STEPS, pct_start=0.1)
    for _ in range(_STEPS):
        chosen = torch.randint(len(paths), (_BATCH,)).tolist()
        pairs = [augment(tv_tensors.Image(decode_image(paths[x])), masks[x]) for x in chosen]
        photos, wanted = (torch.stack(side) for side in zip(*pairs, strict=True))
        with autocast("auto", torch.device("cpu")):
            logits = model(photos.contiguous(memory_format=torch.channels_last)).float()
        optimizer.zero_grad()
        functional.cross_entropy(logits, wanted.long(), shares.rsqrt(), ignore_index=255).backward()
        optimizer.step()
        schedule.step()
    shutil.rmtree(UNET, ignore_errors=True)
    model.to(memory_format=torch.contiguous_format).eval().save_pretrained(UNET)
