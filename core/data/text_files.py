"""Find the texts of a file or a folder, by split."""

import re
from pathlib import Path

from slimgate.core.data.columns import table_samples
from slimgate.core.data.dataset import Sample
from slimgate.core.data.split_names import SPLIT_NAMES, group_by_split, is_visible
from slimgate.core.data.tables import TABLE_SUFFIXES, read_text
from slimgate.core.errors import InputError
from slimgate.core.recipe import DataConfig, Task

_SUFFIXES = (*TABLE_SUFFIXES, ".txt")
_NOT_DATA = ("readme", "license", "licence")
# The unit in which running text is held out: to the end of a line or, where there is none nearby, of a word.
_PASSAGE = re.compile(r".{1,1000}(?:[^\n]{0,1000}\n|\S{0,100})", re.DOTALL)


def list_text_splits(root: Path, config: DataConfig, task: Task) -> list[list[Sample]]:
    if root.is_file():
        return [_read_split(root, [root] if root.suffix.lower() in _SUFFIXES else [], config, task)]
    files = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and path.stem.lower() not in _NOT_DATA
        and all(map(is_visible, path.relative_to(root).parts))
    ]
    return [_read_split(root, group, config, task) for group in group_by_split(root, files)]


def _read_split(root: Path, files: list[Path], config: DataConfig, task: Task) -> list[Sample]:
    if not files:
        raise InputError(f"This model takes text, and {root} holds no {', '.join(_SUFFIXES)} file.")
    samples = [sample for path in files for sample in _read_file(root, path, config, task == "text-classification")]
    if not any(text.strip() for sample in samples for text in sample.texts):
        raise InputError(f"{files[0]} holds no text.")
    return samples


def _read_file(root: Path, path: Path, config: DataConfig, classifying: bool) -> list[Sample]:
    if path.suffix.lower() != ".txt":
        rows = table_samples(path, config, classifying)
        return rows if classifying else [row._replace(texts=(row.texts[0].rstrip("\n") + "\n",)) for row in rows]
    if config.text_column or config.pair_column or config.label_column:
        raise InputError(f"{path} is plain text, and has no columns to name. Call a table .csv or .tsv.")
    if not classifying:
        return [Sample(path.name, None, (passage,)) for passage in _PASSAGE.findall(read_text(path))]
    if root.is_dir() and path.parent != root and path.parent.name.lower() not in SPLIT_NAMES:
        raise InputError(f"{path} seems to lie in a class folder. For labelled texts, give a table.")
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [Sample(f"{path.name}, line {number}", None, (line,)) for number, line in lines if line.strip()]
