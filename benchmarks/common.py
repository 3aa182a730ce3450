"""The setting that all benchmarks share."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from slimgate.core import stages
from slimgate.core.data.feed import Feed
from slimgate.core.export.quantize import PrecisionPlan
from slimgate.core.latency.profile import Profile, profile_latency
from slimgate.core.settings import make_recipe

RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
IMAGE_SIZE = 160
WORK = Path(__file__).parent / "work"


class Setting:
    """A teacher with its data, for benchmarks that call the stages themselves."""

    def __init__(self, model: str, data: Path, settings: dict[str, Any] | None = None) -> None:
        usual = {"model.id": model, "data.path": str(data), "target.speedup": 2, "workload.image_size": IMAGE_SIZE}
        self.recipe = make_recipe({}, usual | (settings or {}))
        source, self.data, self.reporting = stages.fingerprint(self.recipe)
        self.teacher, _ = stages.load_teacher(source, self.data, self.reporting, IMAGE_SIZE, False, False)
        self.feed = Feed(self.data, self.teacher.spec.preprocessing, self.teacher.spec.labels)

    @cached_property
    def profile(self) -> Profile:
        return self.measure_profile(PrecisionPlan(name="fp32"))

    def measure_profile(self, precision: PrecisionPlan) -> Profile:
        recipe = self.recipe
        return profile_latency(self.teacher, recipe.workload, precision, recipe.profile, recipe.pruning)


def save(name: str, result: Any) -> None:
    WORK.mkdir(exist_ok=True)
    (WORK / f"{name}.json").write_text(json.dumps(result, indent=1))


def read(name: str) -> Any:
    return json.loads((WORK / f"{name}.json").read_text())
