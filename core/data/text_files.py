"""Find the texts of a file or a folder, by split."""

import re
from collections.abc import Iterator
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.chats import chat_samples
from slimgate.core.data.column_names import USUAL_LABELS, find_columns
from slimgate.core.data.columns import Columns, cell, header
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_lines
from slimgate.core.data.split_names import SPLIT_NAMES, group_by_split, is_visible, split_of
from slimgate.core.data.tables import RARER_SUFFIXES, TABLE_SUFFIXES
from slimgate.core.data.thinning import thinned

_SUFFIXES = (*TABLE_SUFFIXES, ".txt")
_NOT_DATA = ("readme", "license", "licence")
_RARER = (*RARER_SUFFIXES, ".txt.gz", ".conll.gz")
# The unit in which running text is held out: to the end of a line or, where there is none nearby, of a word.
_PASSAGE = re.compile(r".{1,1000}(?:[^\n]{0,1000}\n|\S{0,100})", re.DOTALL)
_PASSAGES_AT_ONCE = 2**16  # In characters.


def list_text_splits(root: Path, columns: Columns, classifying: bool) -> list[list[Sample]]:
    return [_read_split(root, files, columns, classifying) for files in columns.shared_out(files_by_split(root))]


def files_by_split(root: Path, suffixes: tuple[str, ...] = _SUFFIXES) -> list[list[Path]]:
    if root.is_file():
        groups = [[root] if root.name.lower().endswith(suffixes + _RARER) else []]
    else:
        visible = (x for x in sorted(root.rglob("*")) if all(map(is_visible, x.relative_to(root).parts)))
        files = [x for x in visible if x.stem.lower() not in _NOT_DATA and not x.name.startswith("~$")]
        usual = [x for x in files if x.suffix.lower() in suffixes]
        # Beside those, JSON is mostly metadata, and another file the copy of one, unless it brings a new split.
        splits = {x: split_of(x.relative_to(root).as_posix()) for x in files}
        taken = {splits[x] for x in usual}
        rarer = [x for x in files if x.name.lower().endswith(_RARER)]
        if usual:
            rarer = [x for x in rarer if any(taken) and splits[x] not in {None, *taken} and x.suffix.lower() != ".json"]
        groups = group_by_split(root, sorted({*usual, *rarer}))
    if not all(groups):
        raise InputError(f"This model takes text, and {root} holds no {', '.join(suffixes + _RARER[:3])} file.")
    return groups


def check_truths(root: Path, splits: list[list[Sample]], kind: str) -> list[list[Sample]]:
    for split in splits:
        if not split:
            raise InputError(f"A split of {root} holds no text.")
        if 0 < len(loose := [sample.name for sample in split if not sample.is_judged]) < len(split):
            raise InputError(f"{root} mixes samples that have {kind} with some that have none, such as {loose[0]}.")
    return splits


def _read_split(root: Path, files: list[Path], columns: Columns, classifying: bool) -> list[Sample]:
    samples = [sample for path in files for sample in _read_file(root, path, columns, classifying)]
    if not any(text.strip() for sample in samples for text in sample.texts):
        raise InputError(f"{files[0]} holds no text.")
    return samples


def _read_file(root: Path, path: Path, columns: Columns, classifying: bool) -> list[Sample]:
    if kind_of(path) != ".txt":
        return table_samples(path, columns, classifying, chats=not classifying)
    refuse_named_columns(path, columns)
    if not classifying:
        return [Sample(path.name, None, (x,)) for x in thinned(path, _passages(path), columns.most_rows(path), len)]
    if root.is_dir() and path.parent != root and path.parent.name.lower() not in SPLIT_NAMES:
        raise InputError(f"{path} seems to lie in a class folder. For labelled texts, give a table.")
    return line_samples(path, columns.most_rows(path))


def _passages(path: Path) -> Iterator[str]:
    text = ""
    for line in read_lines(path):
        if len(text := text + line) > _PASSAGES_AT_ONCE:
            # The last few may still grow.
            *whole, first, second, third = _PASSAGE.findall(text)
            yield from whole
            text = first + second + third
    yield from _PASSAGE.findall(text)


def refuse_named_columns(path: Path, columns: Columns) -> None:
    if columns.config.text_column or columns.config.pair_column or columns.config.label_column:
        raise InputError(f"{path} is plain text, and has no columns to name. Call a table .csv or .tsv.")


def line_samples(path: Path, most: int) -> list[Sample]:
    lines = (entry for entry in enumerate(read_lines(path), start=1) if entry[1].strip())
    kept = thinned(path, lines, most, lambda entry: len(entry[1]))
    return [Sample(f"{path.name}, line {number}", None, (line.removesuffix("\n"),)) for number, line in kept]


def table_samples(path: Path, columns: Columns, classifying: bool, chats: bool = False) -> list[Sample]:
    names = header(table := columns.read(path, columns.labels if classifying else None))
    if chats and (conversations := chat_samples(path, table, columns.config.text_column)):
        return conversations
    usual = find_columns(names, [columns.config.label_column] if columns.config.label_column else USUAL_LABELS)
    label = columns.label(path, table) if classifying else next(iter(usual), None)
    chosen = columns.texts(path, names, label, pairs=classifying)
    texts = {place: tuple(cell(row, x, f"{path}, {place}") for x in chosen) for place, row in table.items()}
    if empty := [place for place in table if not "".join(texts[place]).strip()]:
        log.warning("Skipped %d rows of %s that have no text, such as %s.", len(empty), path.name, empty[0])
    table = {place: row for place, row in table.items() if "".join(texts[place]).strip()}
    if not classifying:
        return [Sample(f"{path.name}, {x}", None, (texts[x][0].rstrip("\n") + "\n",)) for x in table]
    samples = [Sample(f"{path.name}, {place}", None, texts[place]) for place in table]
    return columns.judged(samples, path, table, label, [name for name in names if name not in chosen])
