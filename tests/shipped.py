"""Bundles whose accuracy is known, and reports for them."""

import torch
from torch import nn

from slimgate.core.base.hardware import identify_hardware
from slimgate.core.config.recipe import Target, Workload
from slimgate.core.models.bundle import Bundle
from slimgate.core.reports.report import ModelReport, Report
from slimgate.core.runtimes.export import export_onnx
from tests.support import make_teacher


def colour_reader(classes_right, variant=0, **spec):
    """Gets one, two or all three colours right. Variants differ in their weights, and not in their answers."""
    linear = nn.Linear(3, 3)
    with torch.no_grad():
        linear.weight.copy_(torch.eye(3).flip(0) * (1 + variant))
        linear.bias.copy_(torch.tensor([0.0] * classes_right + [-1e3] * (3 - classes_right)))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear).eval()
    return export_onnx(Bundle(model, make_teacher().spec.model_copy(update=spec)))


def make_report(**changes):
    sizes = dict.fromkeys(("peak_memory_bytes", "size_bytes", "parameters", "macs"), 10**6)

    def model(milliseconds, per_class):
        return ModelReport(
            **sizes,
            median_ms=milliseconds,
            p95_ms=1.1 * milliseconds,
            spread_ms=0.1,
            samples_per_second=1000 / milliseconds,
            latencies_ms=[share * milliseconds for share in (0.9, 1, 1, 1.1)],
            accuracy=sum(per_class.values()) / len(per_class),
            per_class=per_class,
        )

    classes = changes.pop("classes", {"blue": 1.0, "green": 0.9, "red": 0.8})
    values = {
        "target": Target(speedup=2),
        "target_met": not changes.get("missed"),
        "missed": [],
        "speedup": 2.1,
        "speedup_interval": (2.05, 2.15),
        "precision": "fp32",
        "precision_speedup": None,
        "float_layers": [],
        "teacher": model(4.2, dict.fromkeys(classes, 1.0)),
        "student": model(2.0, classes),
        "agreement": 0.9,
        "kl": 0.1,
        "drop": 1.0,
        "samples": 30,
        "kept": {"layer1": (8, 16)},
        "workload": Workload(image_size=32),
        "hardware": identify_hardware(),
    }
    return Report(**values | changes)
