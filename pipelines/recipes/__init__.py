"""Read recipes: the built-in ones in this folder, and the user's YAML files."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from slimgate.core.base.errors import InputError
from slimgate.core.base.secrets import expand
from slimgate.core.config.recipe import FILE_KEYS, Recipe
from slimgate.core.config.settings import make_recipe

_BUILT_IN = Path(__file__).parent
_MOST_BYTES, _MOST_VALUES, _DEEPEST = 2**20, 200_000, 32


def load_recipe(source: str | Path | None = None, settings: Mapping[str, Any] | None = None) -> Recipe:
    """`source` is a YAML file or a built-in name. `settings` has dotted keys, and wins over it."""
    return make_recipe({} if source is None else _read(_find(str(source))), settings or {})


def recipe_schema() -> dict[str, Any]:
    """No key is required, as flags can give any."""
    schema = Recipe.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
    for key in ("speedup", "latency_ms"):
        schema["$defs"]["Target"]["properties"][key]["anyOf"].append(
            {"type": "string", "pattern": "^[0-9.]+ ?(x|×|ms)$"}
        )
    return schema


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > _MOST_BYTES:
        raise InputError(f"{origin} is larger than {_MOST_BYTES // 2**20} MiB.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}{_odd_space(text)}") from None
    except RecursionError:
        raise InputError(f"{origin} nests over {_DEEPEST} deep.") from None
    except (yaml.YAMLError, AttributeError, LookupError, ValueError) as error:
        raise InputError(f"{origin} is not readable YAML: {str(error).splitlines()[0]}") from None


def _odd_space(text: str | bytes) -> str:
    """They come with text that is pasted, and look like the spaces that YAML wants."""
    lines = (text if isinstance(text, str) else text.decode(errors="replace")).split("\n")
    odd = (number for number, line in enumerate(lines, start=1) if {"\t", "\xa0"} & set(line))
    return next((f". Line {number} has a tab or a no-break space; use plain spaces." for number in odd), "")


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """An alias counts each time that it is used, so a few lines can stand for billions of values, or for no end."""
        waiting, count = [(node, 1)], 0
        while waiting:
            (current, depth), count = waiting.pop(), count + 1
            if count > _MOST_VALUES or depth > _DEEPEST:
                problem = f"with its aliases, it has over {_MOST_VALUES:,} values or nests over {_DEEPEST} deep"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=current.start_mark)
            if not isinstance(current, yaml.ScalarNode):
                waiting += [
                    (x, depth + 1) for item in current.value for x in (item if isinstance(item, tuple) else [item])
                ]
        return super().construct_document(node)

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
        with path.open("rb") as file:
            values = parse_yaml(file.read(_MOST_BYTES + 1), str(path)) or {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, one to a line, as in `key: value`.")
    return values


def _read(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    for section, key in (name.split(".") for name in ("data.path", "model.id", *FILE_KEYS)):
        _make_absolute(values.get(section), key, path.parent, may_be_an_id=section == "model")
    if isinstance(sets := values.get("reporting_sets"), dict):
        for reporting_set in sets.values():
            _make_absolute(reporting_set, "path", path.parent)
    return values


def _make_absolute(section: Any, key: str, folder: Path, may_be_an_id: bool = False) -> None:
    """Paths in a file are relative to that file. Anything with a colon names a source, not a path."""
    value = expand(section.get(key)) if isinstance(section, dict) else None
    if isinstance(value, str) and value and ":" not in value:
        beside = folder / Path(value).expanduser()
        if not may_be_an_id or value.startswith(".") or beside.exists():
            section[key] = str(beside.absolute())
