"""Find the texts of a file or a folder, by split."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.cells import Table
from slimgate.core.data.chats import chat_samples
from slimgate.core.data.column_names import USUAL_LABELS, find_columns
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.data.lines import kind_of, read_lines
from slimgate.core.data.sheets import find_header
from slimgate.core.data.split_names import SPLIT_NAMES, group_by_split, is_side_file, is_visible, splits_of
from slimgate.core.data.tables import RARER_SUFFIXES, TABLE_SUFFIXES
from slimgate.core.data.thinning import thinned

_SUFFIXES = (*TABLE_SUFFIXES, ".txt")
_UNREADABLE = (".xls", ".ods", ".zip", ".bz2", ".xz", ".zst", ".arrow", ".feather", ".pkl", ".dat", ".tab", ".conllu")
# A label stands first or last, and has no space after its separator as the clause of a sentence would.
_LABELLED_LINE = re.compile(
    r'\t|^__label__|^"?[\w.-]+"?[,;|](?!\d{3}\b)\S|[,;|@](?!\d{3}$)"?[\w-][\w .-]*"?$', re.ASCII
)
_NOT_DATA = ("readme", "license", "licence")
_RARER = (*RARER_SUFFIXES, ".txt.gz", ".conll.gz")
# The unit in which running text is held out: to the end of a line or, where there is none nearby, of a word.
_PASSAGE = re.compile(r".{1,1000}(?:[^\n]{0,1000}\n|\S{0,100})", re.DOTALL)
_PASSAGES_AT_ONCE = 2**16  # This counts characters.


def list_text_splits(root: Path, columns: Columns, classifying: bool) -> list[list[Sample]]:
    groups = files_by_split(root, columns)
    splits = [[x for path in files for x in _read_file(root, path, columns, classifying)] for files in groups]
    for files, samples in zip(groups, splits, strict=True):
        if not any(text.strip() for sample in samples for text in sample.texts):
            raise InputError(f"{files[0]} holds no text.")
    return splits


def files_by_split(root: Path, columns: Columns, suffixes: tuple[str, ...] = _SUFFIXES) -> list[list[Path]]:
    folder, groups = (root.parent, [[root.name]]) if root.is_file() else (root, _group_files(root, columns, suffixes))
    unreadable = [name for names in groups for name in names if not name.lower().endswith(suffixes + _RARER)]
    if unreadable or not all(groups):
        place = folder / unreadable[0] if unreadable else root
        raise InputError(f"This model takes text, and {place} is or holds no {', '.join(suffixes + _RARER[:3])} file.")
    columns.files, splits = groups, [[folder / name for name in names] for names in groups]
    for files in splits:
        columns.share_rows(files)
    return splits


def _group_files(root: Path, columns: Columns, suffixes: tuple[str, ...]) -> list[list[str]]:
    paths = [path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file()]
    paths = [x for x in paths if all(map(is_visible, x.parts)) and not x.name.startswith("~$")]
    names = [x.as_posix() for x in paths if not columns.ignores(x.as_posix()) and x.stem.lower() not in _NOT_DATA]
    splits = splits_of([name for name in names if name.lower().endswith(suffixes + _RARER + _UNREADABLE)])
    usual = {x for x in splits if x.lower().endswith(suffixes)} or {x for x in splits if x.lower().endswith(_RARER)}
    # Beside those, a file of another kind is metadata or a copy, unless it brings a new split.
    taken = {None, *(splits[name] for name in usual)}
    others = {
        name for name in splits if splits[name] not in taken and not (name.endswith(".json") and is_side_file(name))
    }
    return group_by_split(root, [name for name in splits if name in usual or name in others])


def check_truths(root: Path, splits: list[list[Sample]], kind: str, first_judged: int = 0) -> list[list[Sample]]:
    if not all(splits):
        raise InputError(f"A split of {root} holds no text.")
    for split in splits[first_judged:] or splits:
        if 0 < len(loose := [sample.name for sample in split if not sample.is_judged]) < len(split):
            raise InputError(f"{root} mixes samples that have {kind} with some that have none, such as {loose[0]}.")
    return splits


def is_plain_text(path: Path, columns: Columns, running: bool = False) -> bool:
    """Excel saves its "Unicode Text" as .txt. Unless the text is `running`, labels in each line also mark a table."""
    if (
        kind_of(path) != ".txt"
        or columns.config.text_column
        or columns.config.pair_column
        or columns.config.label_column
    ):
        return False
    if len(opening := list(islice(filter(str.strip, read_lines(path)), 10))) < 2 or len(opening[0]) > 10_000:
        return True
    header = find_header(path, columns.known)
    if len(header.names) > 1 and (known := find_columns(header.names, columns.known)):
        # A sentence may well have `review` between two commas.
        is_sentence = header.names[1].startswith(" ") and any(" " in name.strip() for name in header.names)
        if len(known) == len(header.names) or (header.is_steady and not is_sentence):
            return False
    return running or not all(_LABELLED_LINE.search(line.strip()) for line in opening)


def _read_file(root: Path, path: Path, columns: Columns, classifying: bool) -> list[Sample]:
    if not is_plain_text(path, columns, running=not classifying):
        return table_samples(path, columns, classifying)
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


def line_samples(path: Path, most: int) -> list[Sample]:
    lines = (entry for entry in enumerate(read_lines(path), start=1) if entry[1].strip())
    kept = thinned(path, lines, most, lambda entry: len(entry[1]))
    return [Sample(f"{path.name}, line {number}", None, (line.removesuffix("\n"),)) for number, line in kept]


def table_samples(path: Path, columns: Columns, classifying: bool) -> list[Sample]:
    table = columns.read(path, columns.labels if classifying else None)
    if classifying:
        chosen = columns.texts(table, label := columns.label(table), pairs=True)
        table, samples = row_samples(table, chosen, any)
        return columns.judged(samples, table, label, chosen)
    if conversations := chat_samples(table, columns):
        return conversations
    chosen = columns.texts(table, next(iter(find_columns(table.columns, USUAL_LABELS)), None), pairs=False)
    columns.settle(table, chosen, [], None)
    return [x._replace(texts=(x.texts[0].rstrip("\n") + "\n",)) for x in row_samples(table, chosen, any)[1]]


def row_samples(table: Table, chosen: list[str], enough: Callable[[Iterable[str]], bool]) -> tuple[Table, list[Sample]]:
    """The rows that have `any` of their texts or `all` of them, and a sample for each."""
    texts = {place: tuple(table.text(place, column) for column in chosen) for place in table}
    kept = Table(table.path, (row for row in table.items() if enough(map(str.strip, texts[row[0]]))))
    if empty := [place for place in table if place not in kept]:
        log.warning("Skipped %d rows of %s that have no text, such as %s.", len(empty), table.path.name, empty[0])
    return kept, [Sample(f"{table.path.name}, {place}", None, texts[place]) for place in kept]
