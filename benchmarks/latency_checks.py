"""Does the target hold under another timer, and does the cost model predict plans that it has not seen?"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import IMAGE_SIZE, RESNET18, Setting
from benchmarks.independent import independent_speedup
from slimgate.core import compress
from slimgate.core.measure.latency_profile import Prober
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.limits import Limits

# Training does not change the latency, so it is cut short. All that measures keeps its default.
_SHORT = {
    "workload.image_size": IMAGE_SIZE,
    "importance.samples": 64,
    "search.steps": 20,
    "search.batch_size": 8,
    "refit.rounds": 1,
    "refit.samples": 64,
    "finetune.steps": 0,
}
_UNSEEN_PLANS = 16


def hit_targets(data: Path) -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for source in (data / "imagewoof" / "train").iterdir():
            Path(folder, source.name).mkdir()
            for image in sorted(source.iterdir())[:20]:
                Path(folder, source.name, image.name).symlink_to(image)
        for target in (1.5, 2, 3):
            for seed in range(3):
                result = compress(RESNET18, folder, speedup=target, precision="fp32", settings=_SHORT | {"seed": seed})
                timed = independent_speedup(RESNET18, result.onnx)
                rows.append({"target": target, "seed": seed, "reported": result.report.speedup, "independent": timed})
                print(rows[-1], flush=True)
    return rows


def check_cost_model(data: Path) -> dict[str, list[float]]:
    setting, errors = Setting(data), {}
    structure = setting.teacher.structure
    limits, rng = Limits(structure, setting.recipe.pruning), np.random.default_rng(1)
    for precision in (PrecisionPlan(name="fp32"), PrecisionPlan(name="int8")):
        cost, prober = (
            setting.measure_profile(precision).cost,
            Prober(setting.teacher, setting.recipe.workload, precision),
        )
        plans = [limits.random_plan(rng, rng.uniform(0.3, 0.95)) for _ in range(_UNSEEN_PLANS)]
        errors[precision.name] = [abs(cost(structure.fractions(plan)) * prober(plan, 30).speedup - 1) for plan in plans]
    return errors
