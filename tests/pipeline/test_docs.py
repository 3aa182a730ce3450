"""The manual against the product."""

import re
import shlex
from pathlib import Path

import pytest

from slimgate import core, pipelines, steps
from slimgate.pipelines import load_recipe
from slimgate.pipelines.cli import options, run
from slimgate.pipelines.cli.main import build_parser

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
COMMANDS = [
    line
    for text in PAGES.values()
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    for line in re.findall(r"^ *slimgate (.*)", block, re.MULTILINE)
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_parses_and_its_recipe_is_valid(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipe.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGES[ROOT / "docs/models.md"], re.DOTALL)[1])
    arguments = build_parser().parse_args(shlex.split(command, comments=True))
    if arguments.execute is run.execute:
        assert options.read_recipe(arguments).target.limits_latency
    else:
        assert arguments.execute.__module__.endswith(f".{command.split()[0]}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")).strip("-") for x in headings]


@pytest.mark.parametrize("package", [core, steps, pipelines], ids=lambda package: package.__name__)
def test_each_public_name_exists_and_is_documented(package):
    for name in package.__all__:
        assert getattr(package, name)
        assert re.search(rf"`{name}\b", PAGES[ROOT / "docs/python.md"])


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("pipelines/recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_built_in_recipe_loads_and_is_documented(recipe):
    assert load_recipe(recipe.stem, {"data.path": "data"}).target.speedup > 1
    assert any(recipe.stem in text for text in PAGES.values())
