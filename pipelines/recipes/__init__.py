"""Read recipes: the built-in ones in this folder, and the user's YAML files."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from slimgate.core.errors import InputError
from slimgate.core.recipe import FILE_KEYS, Recipe
from slimgate.core.settings import make_recipe

_BUILT_IN = Path(__file__).parent


def load_recipe(source: str | Path | None = None, settings: Mapping[str, Any] | None = None) -> Recipe:
    """`source` is a YAML file or a built-in name. `settings` has dotted keys, and wins over it."""
    return make_recipe({} if source is None else _read(_find(str(source))), settings or {})


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not readable YAML: {str(error).splitlines()[0]}") from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _find(source: str) -> Path:
    built_in = {path.stem: path for path in _BUILT_IN.glob("*.yaml")}
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source in built_in:
        return built_in[source]
    raise InputError(f"{source} is neither a recipe file nor a built-in recipe ({', '.join(sorted(built_in))}).")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, one to a line, as in `key: value`.")
    return values


def _read(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    # Paths in a file are relative to that file. Anything with a colon names a source, not a path.
    for section, key in (name.split(".") for name in ("data.path", "model.id", *FILE_KEYS)):
        value = values[section].get(key) if isinstance(values.get(section), dict) else None
        if isinstance(value, str) and value and ":" not in value:
            beside = path.parent / Path(value).expanduser()
            if section != "model" or value.startswith(".") or beside.exists():
                values[section][key] = str(beside.absolute())
    return values
