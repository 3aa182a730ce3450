"""Find the recordings of a data set with their transcripts, open them, and name those that are damaged."""

import math
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.base.mirror import local_path
from slimgate.core.base.progress import log
from slimgate.core.data.column_names import find_columns
from slimgate.core.data.columns import Columns, are_sentences
from slimgate.core.data.dataset import Sample
from slimgate.core.data.file_checks import FileKind, hash_sound_files
from slimgate.core.data.sequences import SequenceRules
from slimgate.core.data.split_names import group_by_split, is_visible
from slimgate.core.data.tables import RARER_SUFFIXES, TABLE_SUFFIXES, table_rows
from slimgate.core.data.text_files import check_truths
from slimgate.core.serving import audio

LONGEST_SECONDS = 3600
_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aiff", ".aif", ".webm")
_PATHS = ("file_name", "path", "audio", "file", "filename", "audio_filepath", "audio_path", "file_path", "filepath")
_TRANSCRIPTS = ("transcription", "transcript", "text", "sentence", "normalized_text")
_CHECKED_RATE = 16_000


class RecordingColumns(Columns):
    truth_names = clear_names = _TRANSCRIPTS

    @property
    def known(self) -> list[str]:
        return [*super().known, *_PATHS, *_TRANSCRIPTS]


def list_recording_splits(root: Path, columns: Columns) -> list[list[Sample]]:
    """Tables list the recordings if there are any. Otherwise all of a folder's count, with no transcripts."""
    folder = root.parent if root.is_file() else root
    paths = [root] if root.is_file() else [path for path in sorted(root.rglob("*")) if path.is_file()]
    names = [x.relative_to(folder).as_posix() for x in paths if all(map(is_visible, x.relative_to(folder).parts))]
    names = [name for name in names if not columns.ignores(name)]
    tables = [x for x in names if x.lower().endswith(TABLE_SUFFIXES + RARER_SUFFIXES)]
    tables = tables if root.is_file() else [name for name in tables if _lists_recordings(folder / name, columns)]

    if len(tables) > 1:
        columns.files = group_by_split(root, tables)
        splits = [[x for name in group for x in _read_table(folder, name, columns)] for group in columns.files]
        return check_truths(root, splits, "a transcript")
    if tables:
        columns.files = [tables]
        samples = _read_table(folder, tables[0], columns)
    else:
        samples = [Sample(name, None) for name in names if name.lower().endswith(_SUFFIXES)]
        samples = samples[:: math.ceil(len(samples) / columns.config.max_rows) or 1]
    if not samples or (root.is_file() and not tables):
        raise InputError(f"This model takes speech, and {root} is no folder of recordings and no table of their paths.")
    return [samples] if columns.marked else _by_folder(root, samples, columns)


def _lists_recordings(table: Path, columns: Columns) -> bool:
    """Recordings often have other tables beside them, such as one of speakers."""
    _, first = next(table_rows(table, columns.known), ("", {}))
    has_path = any(str(value).strip().lower().endswith(_SUFFIXES) for value in first.values())
    return has_path or table.stem.lower() == "metadata" or bool(find_columns(first, ["audio"]))


def _by_folder(root: Path, samples: list[Sample], columns: Columns) -> list[list[Sample]]:
    """The first folders in which the paths differ may name the splits."""
    folders = {sample: Path(sample.name).parent.parts for sample in samples}
    levels = zip(*folders.values(), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    tops = {sample: parts[shared] if len(parts) > shared else "." for sample, parts in folders.items()}
    groups = group_by_split(root, sorted(set(tops.values())))
    columns.files = columns.files * len(groups) or groups
    return [[sample for sample in samples if tops[sample] in group] for group in groups]


def _read_table(folder: Path, name: str, columns: Columns) -> list[Sample]:
    table = columns.read(folder / name, plain_texts=False)
    with_paths = [x for x in table.columns if str(next(iter(table.values())).get(x)).lower().endswith(_SUFFIXES)]
    if not (path_column := next(iter(find_columns(table.columns, _PATHS) or with_paths), None)):
        raise InputError(
            f"{table.path} has no column of paths. Call it file_name. Its first row names {table.columns}."
        )
    transcript = columns.label(table)
    columns.settle(table, [path_column], [transcript], None if transcript else are_sentences)

    samples = []
    for place in table:
        listed = Path(name).parent / table.text(place, path_column).strip().replace("\\", "/")
        # Common Voice names the files of its folder `clips` without that.
        found = next((x for x in (listed, listed.parent / "clips" / listed.name) if (folder / x).is_file()), None)
        if found is None:
            raise table.error(place, f"there is no file {folder / listed}.")
        samples.append(
            Sample(found.as_posix(), None, truth=(table.text(place, transcript).strip(),) if transcript else ())
        )
        if mark := columns.marked.get(f"{table.path.name}, {place}"):
            columns.marked[found.as_posix()] = mark
    if not (transcribed := [sample for sample in samples if any(sample.truth)]):
        return [sample._replace(truth=()) for sample in samples]
    # A blank may be silence or a gap. Scoring a gap as silence would reward a model that writes less.
    if blanks := len(samples) - len(transcribed):
        log.warning("%d rows of %s have no transcript, and are left out. For silence, write [silence].", blanks, name)
    return transcribed


def _locate(root: str, name: str) -> Path:
    """Names are relative to the root or, if that is a table, to its folder."""
    path = local_path(root)
    return (path.parent if path.is_file() else path) / name


def read_recording_file(root: str, name: str) -> bytes:
    return _locate(root, name).read_bytes()


def open_recording(root: str, name: str, rules: SequenceRules) -> np.ndarray:
    try:
        return audio.decode(read_recording_file(root, name), rules.sampling_rate, rules.most_seconds)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} of {root}: {getattr(error, 'strerror', None) or error}.") from error


def recording_seconds(root: str, name: str) -> float:
    """Gives the length that the file's header states. That of a stream may not, and gives 0."""
    with _locate(root, name).open("rb") as file, audio.open_container(file) as container:
        return (container.duration or 0) / 1e6


def hash_recordings(root: str, samples: list[Sample], max_damaged: float) -> dict[Sample, str]:
    """Hashes the recordings that can be read."""
    with needs_extra("transformers"):
        import av
    decode = partial(audio.decode, rate=_CHECKED_RATE, most_seconds=LONGEST_SECONDS)
    paths = {sample: str(_locate(root, sample.name)) for sample in samples}
    return hash_sound_files(root, paths, FileKind("recordings", decode, f"av {av.__version__}"), max_damaged)
