"""The names that a release's user docs show. Run this on a release to add its names to surface.json.

A name is a kind and a path, as in "recipe finetune.steps" or "command slimgate run --out".
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import get_type_hints

from slimgate import core
from slimgate.pipelines import load_recipe
from slimgate.pipelines.cli.main import build_parser
from slimgate.pipelines.cluster.deployment import Deployment

SNAPSHOT = Path(__file__).with_name("surface.json")
PAGES_FOR_DEVELOPERS = {"compatibility.md", "developing.md", "results.md"}
# What a cluster's ZenML records and Jobs name. A workspace holds none of these.
CLUSTER_SOURCES = [
    "slimgate.pipelines.cluster.on_kubeflow.KubeflowFlavor",
    "slimgate.pipelines.cluster.on_kubernetes.KubernetesFlavor",
    "slimgate.pipelines.cluster.pod.main",
]


def describe():
    """Each name that this code offers, with what a caller relies on.

    `needs` counts the arguments or keys that must be given, `position` is an argument's, and `outputs` are a step's.
    """
    result = get_type_hints(core.compress)["return"]
    return {
        **dict(_commands(build_parser(), "command slimgate")),
        **dict(_keys(type(load_recipe("quickstart")), "recipe", is_input=True)),
        **dict(_keys(Deployment, "profile", is_input=True)),
        **dict(_keys(get_type_hints(result)["report"], "report", is_input=False)),
        **dict(_exports()),
        **{f"python result.{field.name}": {} for field in dataclasses.fields(result)},
    }


def _commands(parser, path):
    yield path, {"needs": sum(action.required for action in parser._actions)}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _commands(inner, f"{path} {name}")
        for flag in action.option_strings:
            yield f"{path} {flag}", {}


def _keys(model, kind, is_input):
    schema = model.model_json_schema()

    def resolved(node):
        return schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    def needs(node):
        return {"needs": len(resolved(node).get("required", []))} if is_input and "properties" in resolved(node) else {}

    def walk(node, path):
        node = resolved(node)
        for inner in node.get("anyOf", []):
            yield from walk(inner, path)
        if "items" in node:
            yield from walk(node["items"], path)
        for choice in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"{kind} {path}={choice}", {}
        for name, inner in node.get("properties", {}).items():
            key = f"{path}.{name}" if path else name
            yield f"{kind} {key}", needs(inner)
            yield from walk(inner, key)

    yield kind, needs(schema)
    yield from walk(schema, "")


def _exports():
    for package in map(importlib.import_module, ("slimgate.core", "slimgate.pipelines", "slimgate.steps")):
        for name in package.__all__:
            value, path = getattr(package, name), f"python {package.__name__}.{name}"
            if isinstance(value, type) and issubclass(value, Exception):
                yield path, {"is a ValueError": issubclass(value, ValueError)}
                continue
            parameters = inspect.signature(getattr(value, "entrypoint", value)).parameters.values()
            fact = {"needs": sum(parameter.default is parameter.empty for parameter in parameters)}
            if package.__name__ == "slimgate.steps":
                fact["outputs"] = len(value.entrypoint_definition.outputs)
            yield path, fact
            for position, parameter in enumerate(parameters):
                by_name_only = parameter.kind == parameter.KEYWORD_ONLY
                yield f"{path} {parameter.name}", {} if by_name_only else {"position": position}
            if isinstance(value, type) and not dataclasses.is_dataclass(value):
                yield from ((f"{path}.{member}", {}) for member in vars(value) if not member.startswith("_"))


def words_in_code(pages):
    """Those in the code spans and the code blocks of these Markdown files."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.DOTALL))
    return set(re.findall(r"[\w-]+", code))


def documented(facts, checkout):
    """The facts whose every word the checkout's user docs show as code. A step's arguments count only on its page."""
    pages = [page for page in (checkout / "docs").glob("*.md") if page.name not in PAGES_FOR_DEVELOPERS]
    anywhere = words_in_code([checkout / "README.md", *pages])
    about_steps = words_in_code([checkout / "docs" / "python.md"])
    return {
        name: fact
        for name, fact in facts.items()
        if set(re.findall(r"[\w-]+", name)[1:]) <= (about_steps if "slimgate.steps." in name else anywhere)
    }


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
    facts = json.loads(SNAPSHOT.read_text())
    facts |= documented(describe(), Path(core.__file__).resolve().parents[1])
    facts |= {f"source {name}": {} for name in (*step_sources(), *CLUSTER_SOURCES)}
    lines = (f"{json.dumps(name)}: {json.dumps(fact)}" for name, fact in sorted(facts.items()))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
