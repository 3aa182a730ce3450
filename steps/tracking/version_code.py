"""The code that a registered version carries."""

from pathlib import Path

from slimgate.core import serving
from slimgate.core.base.hashing import hash_parts


def write_code(folder: Path) -> str:
    """Gives the loader's module. The package is named by its content, so that no version runs another one's code."""
    paths = [*sorted(Path(serving.__file__).parent.glob("*.py")), Path(__file__).with_name("loader.py")]
    sources = {path.name: path.read_text(encoding="utf-8") for path in paths}
    package = f"slimgate_serving_{hash_parts(sources.values())[:12]}"
    (folder / package).mkdir(parents=True)
    for name, source in sources.items():
        (folder / package / name).write_text(source.replace(serving.__name__, package), encoding="utf-8")
    return f"{package}.loader"
