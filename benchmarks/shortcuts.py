"""What a user gets for free: the teacher, fed smaller images by its own preprocessing, in the run's precision."""

from pathlib import Path

from benchmarks.common import RUNS, WORK, Setting
from benchmarks.independent import compare
from benchmarks.page import Lines
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.bundle import Bundle
from slimgate.core.precision.shipping import ship
from slimgate.core.runtimes.export import export_baseline
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.structure.form import Form

_STEP = 8


def feed_smaller(run: str, data: Path, metric: str = "top-1") -> Lines:
    """The two sizes around the speed of slimgate's file, by the same timer. Nothing is resized in the timed graph."""
    setting = Setting(data, run)
    teacher, precision = setting.teacher, PrecisionPlan(name="fp32" if RUNS[run].precision == "fp32" else "int8")
    patches, side, tried = teacher.structure.patches, teacher.spec.preprocessing.shape[-1], []
    baseline, step = export_baseline(teacher).onnx.read_bytes(), patches.size if patches else _STEP
    ours = Bundle.open(WORK / run / "out")
    wanted = compare(baseline, ours.onnx.read_bytes())
    name = RUNS[run].title
    if RUNS[run].data not in name:
        name += f", {RUNS[run].data}"
    yield "Shortcuts", {"run": name, "file": "slimgate's", "speed-up": f"{wanted:.2f}×", metric: setting.score(ours)}
    # In fp32, no larger size can come near that speed.
    first = side if precision.name == "int8" else (int(side / wanted**0.5) // step + 1) * step
    for size in range(first, 0, -step):
        spec = teacher.spec.model_copy(
            update={"preprocessing": teacher.spec.preprocessing.model_copy(update={"image_size": size})}
        )
        small = Bundle(teacher.formed(Form(image_size=size)).model if patches else teacher.model, spec)
        shipped = ship(small, precision, Feed(setting.data, small), setting.recipe.quantize)
        tried.append((size, shipped, compare(baseline, shipped.onnx.read_bytes(), sessions=2)))
        if tried[-1][2] >= wanted:
            break
    for size, shipped, speedup in tried[-2:]:
        line = {"run": name, "file": f"the teacher at {size} px in {precision.name}"}
        yield "Shortcuts", line | {"speed-up": f"{speedup:.2f}×", metric: setting.score(shipped)}
