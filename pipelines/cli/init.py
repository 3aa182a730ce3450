"""Write a commented recipe, and beside it a JSON Schema for editors."""

import argparse
import json
import os
import shlex
from pathlib import Path
from string import Template

from slimgate.core.base.errors import InputError

_SCHEMA = "recipe.schema.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="FILE", default="recipe.yaml", help="default: %(default)s")
    parser.add_argument("--model", metavar="ID", default="timm/resnet18.a1_in1k", help="default: %(default)s")
    parser.add_argument("--data", metavar="PATH", default="data", help="default: %(default)s")


def execute(arguments: argparse.Namespace) -> None:
    from slimgate.pipelines import recipes

    path = Path(arguments.recipe).expanduser()
    if path.exists():
        raise InputError(f"{path} exists. Name another file.")

    def from_recipe(location: str, is_path: bool) -> str:
        relative = is_path and ":" not in location and not location.startswith(("/", "~"))
        return json.dumps(f"./{os.path.relpath(location, path.parent)}" if relative else location, ensure_ascii=False)

    sources = {
        "model": from_recipe(arguments.model, Path(arguments.model).exists()),
        "data": from_recipe(arguments.data, True),
    }
    template = Template(Path(recipes.__file__).with_name("template.txt").read_text(encoding="utf-8"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(_SCHEMA).write_text(json.dumps(recipes.recipe_schema(), indent=2) + "\n", encoding="utf-8")
        path.write_text(template.substitute(sources, schema=_SCHEMA, name=shlex.quote(path.name)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"Wrote {path} and {_SCHEMA}. Run it with `slimgate run {shlex.quote(str(path))}`.")
