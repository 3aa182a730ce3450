"""Register and consider known models, as the last two steps of a run do."""

from slimgate.pipelines import load_recipe
from slimgate.steps.tracking import runs
from slimgate.steps.tracking.promotion import consider
from slimgate.steps.tracking.versions import register
from tests.shipped import make_report

_RECIPE = {"model.id": "colours", "data.path": "data", "target.speedup": 2, "benchmark.pairs": 3}


def submit(name, model, **of_report):
    recipe = load_recipe(None, _RECIPE)
    with runs.joined(None, recipe) as run_id:
        return register(run_id, name, model, make_report(**of_report), recipe, {})


def decide(name, number, teacher, split, **policy):
    recipe = load_recipe(None, _RECIPE | {f"promotion.{key}": value for key, value in policy.items()})
    return consider(name, number, recipe, teacher, split)
