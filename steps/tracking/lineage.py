"""The tags that say what went into a run, and into its version."""

import json

from slimgate.core.base.hardware import Hardware
from slimgate.core.base.hashing import hash_parts
from slimgate.core.config.recipe import Recipe
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.models.source import TeacherSource
from slimgate.core.reports.origin import hash_data
from slimgate.steps.code import Code
from slimgate.steps.tracking import tags


def lineage_of(
    recipe: Recipe, source: TeacherSource, data: TrainingData, reporting: Split, code: Code, hardware: Hardware
) -> dict[str, str]:
    return {
        "slimgate.teacher": source.origin.id,
        tags.TEACHER: source.weights_sha256 or "random weights",
        tags.SOURCE: source.digest,
        tags.DATA_PATH: recipe.data.path,
        tags.DATA: hash_data(data, reporting),
        "slimgate.recipe_sha256": hash_parts([recipe.model_dump_json()]),
        tags.CODE: code.sha256,
        tags.LIBRARIES: hash_parts([json.dumps(code.libraries, sort_keys=True)]),
        tags.HARDWARE: str(hardware),
        tags.MACHINE: hash_parts([hardware.model_dump_json()]),
    }
