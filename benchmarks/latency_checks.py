"""Does the target hold under another timer, and does the cost model predict plans that it has not seen?"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import IMAGE_SIZE, RESNET18, Setting
from benchmarks.independent import independent_speedup
from benchmarks.page import Lines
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


def hit_target(target: float, data: Path) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        for source in (data / "imagewoof" / "train").iterdir():
            Path(folder, source.name).mkdir()
            for image in sorted(source.iterdir())[:20]:
                Path(folder, source.name, image.name).symlink_to(image)
        for seed in range(3):
            result = compress(RESNET18, folder, speedup=target, precision="fp32", settings=_SHORT | {"seed": seed})
            timed = independent_speedup(RESNET18, result.onnx)
            line = {"target": f"{target:g}×", "seed": seed, "reported": f"{result.report.speedup:.2f}×"}
            line |= {"independent timing": f"{timed:.2f}×", "past the target": f"{timed / target - 1:+.1%}"}
            yield "Hitting the target", line


def check_cost_model(name: str, data: Path) -> Lines:
    setting, precision, rng = Setting(data), PrecisionPlan(name=name), np.random.default_rng(1)
    structure, prober = setting.teacher.structure, Prober(setting.teacher, setting.recipe.workload, precision)
    limits, cost = Limits(structure, setting.recipe.pruning), setting.measure_profile(precision).cost
    plans = [limits.random_plan(rng, rng.uniform(0.3, 0.95)) for _ in range(_UNSEEN_PLANS)]
    errors = [abs(cost(structure.fractions(plan)) * prober(plan, 30).speedup - 1) for plan in plans]
    figures = {"median error": f"{np.median(errors):.1%}", "largest error": f"{max(errors):.1%}"}
    yield "Cost model on unseen plans", {"precision": name, "plans": len(plans)} | figures
