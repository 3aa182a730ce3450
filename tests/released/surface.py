"""The public surface as flat facts, found through public names alone. Run it on a release to write surface.json."""

import argparse
import dataclasses
import importlib
import inspect
import json
from pathlib import Path
from typing import get_type_hints

from slimgate.pipelines import load_recipe
from slimgate.pipelines.cli.main import build_parser
from slimgate.pipelines.cluster.deployment import Deployment

SNAPSHOT = Path(__file__).with_name("surface.json")
REQUIRED = "<required>"
# What a cluster's ZenML records and Jobs name. A workspace holds none of these.
CLUSTER_SOURCES = [
    "slimgate.pipelines.cluster.on_kubeflow.KubeflowFlavor",
    "slimgate.pipelines.cluster.on_kubernetes.KubernetesFlavor",
    "slimgate.pipelines.cluster.pod.main",
]


def describe():
    """Each name that a program may use, and what must stay true of it."""
    core, steps = (importlib.import_module(f"slimgate.{name}") for name in ("core", "steps"))
    result = get_type_hints(core.compress)["return"]
    recipe = load_recipe("quickstart")
    bundle = get_type_hints(steps.evaluate.entrypoint)["shipped"]
    facts = {
        **dict(_commands(build_parser(), "command slimgate")),
        **dict(_keys(type(recipe), "recipe ", settable=True)),
        **dict(_keys(Deployment, "profile ", settable=True)),
        **dict(_keys(get_type_hints(result)["report"], "report ", settable=False)),
        **dict(_exports()),
        **{f"attribute Result.{name}": {} for name in _attributes(result)},
        **{f"attribute Bundle.{name}": {} for name in _attributes(bundle)},
    }
    return json.loads(json.dumps(facts))


def _commands(parser, path):
    yield path, {}
    positions = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _commands(inner, f"{path} {name}")
        else:
            fact = {"default": REQUIRED if action.required else action.default, "values": action.nargs}
            for name in action.option_strings or [f"argument {positions.index(action)}"]:
                yield f"{path} {name}", fact


def _keys(model, prefix, settable):
    schema = model.model_json_schema()

    def walk(node, path):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for inner in node.get("anyOf", []):
            yield from walk(inner, path)
        if "items" in node:
            yield from walk(node["items"], path)
        for choice in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"{path.rstrip('.')} = {choice}", {}
        for name, inner in node.get("properties", {}).items():
            default = REQUIRED if name in node.get("required", []) else inner.get("default")
            # A section's default would repeat those of its keys, and change with each new one.
            default = {} if "$ref" in inner and default != REQUIRED else default
            yield path + name, {"default": default} if settable else {}
            yield from walk(inner, f"{path}{name}.")

    return walk(schema, prefix)


def _exports():
    for package in map(importlib.import_module, ("slimgate.core", "slimgate.pipelines", "slimgate.steps")):
        for name in package.__all__:
            value, path = getattr(package, name), f"python {package.__name__}.{name}"
            if isinstance(value, type) and issubclass(value, Exception):
                yield path, {"is a ValueError": issubclass(value, ValueError)}
                continue
            yield path, {"outputs": list(value.entrypoint_definition.outputs)} if "steps" in package.__name__ else {}
            for position, x in enumerate(inspect.signature(getattr(value, "entrypoint", value)).parameters.values()):
                fact = {"default": REQUIRED if x.default is x.empty else repr(x.default)}
                yield f"{path} {x.name}", fact | ({} if x.kind == x.KEYWORD_ONLY else {"position": position})


def _attributes(kind):
    return {name for name in (*dir(kind), *(x.name for x in dataclasses.fields(kind))) if not name.startswith("_")}


def step_sources():
    """What ZenML records of any step: its own source, and its outputs' types and materializers."""
    from zenml.materializers.materializer_registry import materializer_registry

    steps, pipelines = (importlib.import_module(f"slimgate.{name}") for name in ("steps", "pipelines"))
    found = [pipelines.compression_pipeline.entrypoint]
    for step in (getattr(steps, name) for name in steps.__all__):
        kinds = [output.resolved_annotation for output in step.entrypoint_definition.outputs.values()]
        found += [step.entrypoint, *kinds, *(materializer_registry[kind] for kind in kinds)]
    named = {f"{x.__module__}.{x.__name__}" for x in found} | {"slimgate.steps.materializers.FlagMaterializer"}
    return sorted(name for name in named if name.startswith("slimgate."))


if __name__ == "__main__":
    facts = describe() | {f"source {name}": {} for name in (*step_sources(), *CLUSTER_SOURCES)}
    lines = (f"{json.dumps(name)}: {json.dumps(fact)}" for name, fact in sorted(facts.items()))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
