"""Register and consider known models, as the last two steps of a run do."""

import uuid

from slimgate.pipelines import load_recipe
from slimgate.steps.tracking import runs, tags
from slimgate.steps.tracking.promotion import consider
from slimgate.steps.tracking.versions import register
from tests.shipped import make_report

_RECIPE = {"model.id": "colours", "data.path": "data", "target.speedup": 2, "benchmark.pairs": 3}


def submit(name, model, teacher_sha256="first", data_sha256=None, settings=None, **of_report):
    """Unless `data_sha256` says otherwise, each model comes from data of its own."""
    workload = {"workload": dict(of_report.get("workload", {}))}
    recipe = load_recipe(None, _RECIPE | workload | (settings or {}))
    lineage = {tags.TEACHER: teacher_sha256, tags.DATA: data_sha256 or model.digest}
    with runs.joined(None, recipe, uuid.uuid4().hex, "") as run_id:
        return register(run_id, name, model, make_report(**of_report), recipe, lineage)


def decide(name, number, teacher, split, **policy):
    recipe = load_recipe(None, _RECIPE | {f"promotion.{key}": value for key, value in policy.items()})
    return consider(name, number, recipe, teacher, split)
