"""Find the samples of a data source, split them and fingerprint them."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import ClassVar

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.mirror import S3, fresh_path
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import DataConfig
from slimgate.core.data.classes import ModelLabels, merge_spellings
from slimgate.core.data.columns import Columns
from slimgate.core.data.copies import fingerprint
from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.split_names import group_by_split

_REPORTING_SHARE = 0.2
MOST_HELD_OUT = 1000
_FEW_SET_ASIDE = 250
_LONG_SENTENCE = re.compile(r"[^.!?\n]{50,}")

Contents = dict[Sample, str]  # The hash of each one's image or texts.


class Layout(ABC):
    """How a task's samples lie on disk."""

    built_in: ClassVar[dict[str, Callable[[], list[Sample]]]] = {}  # Data that has a name in place of a path.
    fewest = "three of a class that differ"  # The least data that can be split.
    columns = Columns
    may_have_nothing = False  # Whether a labelled sample may have an empty truth, as a photo with no object does.
    read_with: Columns | None = None  # The last files that were listed were read with these columns.

    @abstractmethod
    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]: ...

    def list_source(self, config: DataConfig, labels: ModelLabels) -> tuple[str, list[list[Sample]]]:
        """The root by which the samples are found again, and the splits."""
        if config.path in self.built_in:
            return config.path, [self.built_in[config.path]()]
        path = fresh_path(config.path)
        # A file keeps its own name, as a link's target may have no suffix.
        path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
        if not path.exists():
            raise InputError(f"The data {path} does not exist.")
        columns = self.read_with = self.columns(config, labels)
        splits = _by_marks(path, self.list_splits(path, columns), columns)
        return config.path if config.path.startswith(S3) else str(path), splits

    def hash_samples(self, root: str, samples: list[Sample], max_damaged: float) -> Contents:
        """Hashes the samples that can be read."""
        return {sample: hash_parts(sample.texts) for sample in samples}

    def parts(self, sample: Sample) -> list[tuple[str, ...]]:
        """A sample is a copy if another split has one of these texts or pairs."""
        return [sample.texts]

    def drawn_by(self, sample: Sample) -> tuple[str, ...]:
        """Samples that share this are set aside together, but for one group at the edge."""
        return sample.texts or (sample.name,)

    def most_scored(self, config: DataConfig) -> int | None:
        return None


@dataclass(frozen=True)
class _Source:
    """What is known of the samples that can be read."""

    config: DataConfig
    layout: Layout
    root: str
    contents: Contents
    files: dict[Sample, list[str]]  # Each sample has the files of the split in which it was found.

    def fingerprints(self, sample: Sample) -> list[str]:
        parts = self.layout.parts(sample) if sample.texts else [(self.contents[sample],)]
        return [fingerprint(sample.role, *part) for part in parts] + _of_sentences(sample)

    def unseen(self, scored: list[Sample], used: list[Sample]) -> list[Sample]:
        names = {own: sample.name for sample in used for own in self.fingerprints(sample)} if scored else {}
        copies = {x: f"{x.name} is {names[own]}" for x in scored for own in self.fingerprints(x) if own in names}
        if first := next(iter(copies.values()), None):
            log.warning(
                "%d of %d samples are not scored, as another split has them: %s.", len(copies), len(scored), first
            )
        return [sample for sample in scored if sample not in copies]

    def split(self, samples: list[Sample], most_scored: int | None = None) -> Split:
        # A text's name is only its place in a file.
        lines = (f"{self.contents[x]} {x.label!r} {'' if x.texts else x.name!r}{_judgements(x)}" for x in samples)
        classes = self.layout.read_with.classes if self.layout.read_with else {}
        return Split(
            root=self.root,
            samples=samples,
            most_scored=most_scored,
            digest=hash_parts(["\n".join(lines), str(most_scored), *map(str, classes.items())]),
            classes=classes,
            files=self.files.get(samples[0], []),
            columns=self.layout.read_with.roles if self.layout.read_with else {},
            fingerprints=[" ".join(self.fingerprints(x)) for x in samples],
            **self.config.model_dump(include={"workers", "args"}),
        )


def index_data(config: DataConfig, layout: Layout, labels: ModelLabels = None) -> tuple[Split, Split, Split]:
    """The training, held-out and reporting splits."""
    source, (train, *rest) = _read_splits(config, layout, labels)
    root = source.root
    if unseen := sorted(map(str, {x.label for split in rest for x in split} - {x.label for x in train})):
        raise InputError(f"The train split of {root} has no samples of: {', '.join(unseen[:10])}.")
    train, reporting = (train, rest.pop()) if rest else _set_aside(train, _REPORTING_SHARE, source)
    share = min(config.holdout, MOST_HELD_OUT / len(train))
    train, holdout = (train, rest.pop()) if rest else _set_aside(train, share, source)
    if not holdout or not reporting:
        raise InputError(f"{root} has too few samples to set some aside; give at least {layout.fewest}.")
    if absent := sorted(map(str, {sample.label for sample in train} - {sample.label for sample in reporting})):
        named = ", ".join(absent[:3]) + (f" and {len(absent) - 3} more classes" if len(absent) > 3 else "")
        log.warning("The reporting split has no samples of %s, so the accuracy leaves them out.", named)
    return source.split(train), source.split(holdout), source.split(reporting, layout.most_scored(config))


def index_for_scoring(config: DataConfig, layout: Layout, labels: ModelLabels = None) -> Split:
    """The reporting split or, where the data has no splits, all of it."""
    source, splits = _read_splits(config, layout, labels, first_used=-1)
    return source.split(splits[-1], layout.most_scored(config))


def _read_splits(
    config: DataConfig, layout: Layout, labels: ModelLabels, first_used: int = 0
) -> tuple[_Source, list[list[Sample]]]:
    """Leaves out the images that cannot be read, and keeps no sample in two splits. Only those in use must be sound."""
    root, splits = layout.list_source(config, labels)
    columns = layout.read_with or Columns(config, labels)
    if idle := sorted(set(config.ignore) - columns.ignored):
        raise InputError(f"data.ignore lists {idle[0]}, and {root} has no such column, file or folder.")
    listed, splits = len(splits), _without_fillers(merge_spellings(splits, labels), layout)
    if first_used and listed > len(splits) == 1:
        raise InputError(f"Only the train split of {root} has labels. To score that, give its own path.")
    compared, used = list(chain(*splits[:first_used])), list(chain(*splits[first_used:]))
    _check_labels(root, used)
    contents = layout.hash_samples(root, used, config.max_damaged) | layout.hash_samples(root, compared, max_damaged=1)
    train, *scored = splits = [[sample for sample in split if sample in contents] for split in splits]
    if not all(splits):
        raise InputError(f"A split of {root} has no file that can be read.")
    files = {sample: names for split, names in zip(splits, columns.files, strict=False) for sample in split}
    source = _Source(config, layout, root, contents, files)
    reporting = source.unseen(scored.pop(), train) if scored else []
    validation = source.unseen(scored.pop(), train + reporting) if scored else []
    return source, [split for split in (train, validation, reporting) if split]


def _by_marks(root: Path, splits: list[list[Sample]], columns: Columns) -> list[list[Sample]]:
    """A column may say which split each row is of."""
    if not columns.marked:
        return splits
    if len(splits) > 1:
        raise InputError(f"The files of {root} name splits, and so does a column. List that column in data.ignore.")
    marks = [columns.marked.get(sample.name, "train") for sample in splits[0]]
    groups = group_by_split(root, sorted(set(marks)))
    columns.files *= len(groups)
    return [[sample for sample, mark in zip(splits[0], marks, strict=True) if mark in group] for group in groups]


def _without_fillers(splits: list[list[Sample]], layout: Layout) -> list[list[Sample]]:
    """Competitions keep their test labels secret, and put nothing or a filler such as -1 in their place."""
    trained, last = ({sample.label for sample in split} for split in (splits[0], splits[-1]))
    if trained == last == {"-1"}:
        return [[sample._replace(label=None) for sample in split] for split in splits]
    has_fillers = (
        len(last) == 1 and len(trained) > 1 and None not in trained and (last == {"-1"} or not last <= trained)
    )
    is_labelled = (any if layout.may_have_nothing else all)(x.scores or x.truth for x in splits[0])
    if has_fillers or (is_labelled and not any(x.is_judged for x in splits[-1])):
        first = splits.pop()[0].name
        instead = "the validation split" if len(splits) > 1 else "a part of the train split"
        log.warning("The split that begins with %s has no labels, so the report is on %s.", first, instead)
    return splits


def _check_labels(root: str, samples: list[Sample]) -> None:
    if 0 < len(loose := [sample.name for sample in samples if sample.label is None]) < len(samples):
        raise InputError(
            f"{root} mixes labelled samples with some that have no class, such as {loose[0]}. "
            "Give every sample a class, or none."
        )


def _set_aside(samples: list[Sample], share: float, source: _Source) -> tuple[list[Sample], list[Sample]]:
    """A stratified split by the hash of each text or file name, so that new samples move few of the old ones."""
    drawn, by_label = sorted(samples, key=lambda x: hash_parts(source.layout.drawn_by(x))), defaultdict(list)
    for sample in drawn:
        by_label[sample.label].append(sample)
    aside = {x for group in by_label.values() for x in group[: min(max(1, round(share * len(group))), len(group) - 1)]}
    # One of each class is too much where many classes have only two or three samples.
    if len(aside) > max(_FEW_SET_ASIDE, len(samples) / 4, 2 * share * len(samples)):
        aside = set([x for x in drawn if x in aside][: max(_FEW_SET_ASIDE, round(share * len(samples)))])
    kept = [sample for sample in samples if sample not in aside]
    return kept, source.unseen([sample for sample in samples if sample in aside], kept)


def _of_sentences(sample: Sample) -> list[str]:
    """Running text is cut at other places once lines are added or moved, so it is also known by its sentences."""
    is_running = sample.texts and sample.name.lower().endswith((".txt", ".txt.gz"))
    return [fingerprint(sentence) for sentence in _LONG_SENTENCE.findall(sample.texts[0])] if is_running else []


def _judgements(sample: Sample) -> str:
    """Judgements refer to a document by its name."""
    judged = f" {sample.scores} {sample.relevant} {sample.truth} {sample.role and sample.name}"
    return judged if any(sample[3:]) else ""
