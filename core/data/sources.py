"""Find the samples of a data source, split them and fingerprint them."""

import itertools
from collections import defaultdict

from slimgate.core.data.dataset import Sample, Split
from slimgate.core.data.digits import DIGITS, list_digits
from slimgate.core.data.image_files import list_image_splits
from slimgate.core.data.survey import survey
from slimgate.core.data.text_files import list_text_splits
from slimgate.core.errors import InputError
from slimgate.core.hashing import hash_parts
from slimgate.core.mirror import S3, fresh_path
from slimgate.core.progress import log
from slimgate.core.recipe import DataConfig, Task

_REPORTING_SHARE = 0.2
MOST_HELD_OUT = 1000
_NAMED = 10

Contents = dict[Sample, str]  # The hash of each one's image or texts.


def index_data(config: DataConfig, task: Task = "image-classification") -> tuple[Split, Split, Split]:
    """The training, held-out and reporting splits."""
    root, (train, *rest), contents = _read_splits(config, task)
    _check_labels(train, list(itertools.chain(*rest)), root)
    if rest:
        reporting = rest.pop()
    else:
        train, reporting = _set_aside(train, _REPORTING_SHARE)
    if rest:
        holdout = rest.pop()
    else:
        train, holdout = _set_aside(train, min(config.holdout, MOST_HELD_OUT / len(train)))
    if not holdout or not reporting:
        least = "5,000 characters" if task == "text-generation" else "three of a class"
        raise InputError(f"{root} has too few samples to set some aside; give at least {least}.")

    most_scored = config.report_windows if task == "text-generation" else None
    if task != "text-generation":
        _warn_of_leaks(train, reporting, contents)
    return (
        _split(root, train, contents),
        _split(root, holdout, contents),
        _split(root, reporting, contents, most_scored),
    )


def index_for_scoring(config: DataConfig, task: Task) -> Split:
    """The reporting split or, where the data has no splits, all of it."""
    root, (samples,), contents = _read_splits(config, task, last_only=True)
    _check_labels(samples, [], root)
    return _split(root, samples, contents, config.report_windows if task == "text-generation" else None)


def _read_splits(config: DataConfig, task: Task, last_only: bool = False) -> tuple[str, list[list[Sample]], Contents]:
    """Without the images that cannot be read."""
    root, splits = _list_splits(config, task)
    splits = splits[-1:] if last_only else splits
    if task != "image-classification":
        return root, splits, {sample: hash_parts(sample.texts) for split in splits for sample in split}
    outcomes = survey(root, [sample.name for split in splits for sample in split])
    if damaged := [f"{name} ({fault})" for name, (_, fault) in outcomes.items() if fault]:
        named = (
            f"{len(damaged)} of {len(outcomes)} images of {root} cannot be read: {', '.join(sorted(damaged)[:_NAMED])}"
        )
        if len(damaged) > config.max_damaged * len(outcomes):
            raise InputError(f"{named}. Mend them, or raise data.max_damaged from {config.max_damaged:g}.")
        log.warning("%s. They are left out.", named)
    contents = {sample: content for split in splits for sample in split if (content := outcomes[sample.name][0])}
    sound = [[sample for sample in split if sample in contents] for split in splits]
    if not all(sound):
        raise InputError(f"A split of {root} has no image that can be read.")
    return root, sound, contents


def _warn_of_leaks(train: list[Sample], reporting: list[Sample], contents: Contents) -> None:
    trained = {contents[sample]: sample.name for sample in train}
    if seen := [sample for sample in reporting if contents[sample] in trained]:
        example = f"{seen[0].name} is {trained[contents[seen[0]]]}"
        log.warning("%d reporting samples are trained on too, which flatters the accuracy: %s.", len(seen), example)
    if absent := sorted(map(str, {sample.label for sample in train} - {sample.label for sample in reporting})):
        log.warning(
            "The reporting split has no samples of %s, so the accuracy leaves them out.", ", ".join(absent[:_NAMED])
        )


def _list_splits(config: DataConfig, task: Task) -> tuple[str, list[list[Sample]]]:
    if config.path == DIGITS and task == "image-classification":
        return DIGITS, [list_digits()]
    path = fresh_path(config.path)
    # A file keeps its own name, as a link's target may have no suffix.
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    splits = list_image_splits(path, config) if task == "image-classification" else list_text_splits(path, config, task)
    return config.path if config.path.startswith(S3) else str(path), splits


def _check_labels(train: list[Sample], others: list[Sample], root: str) -> None:
    loose = [sample.name for sample in train + others if sample.label is None]
    if loose and len(loose) < len(train) + len(others):
        raise InputError(
            f"{root} mixes labelled samples with some that have no class, such as {loose[0]}. "
            "Give every sample a class, or none."
        )
    if unseen := sorted(map(str, {sample.label for sample in others} - {sample.label for sample in train})):
        raise InputError(f"The train split of {root} has no samples of: {', '.join(unseen[:10])}.")


def _set_aside(samples: list[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """A stratified split by the hash of each text or file name, so that new samples move few of the old ones."""
    by_label = defaultdict(list)
    for sample in samples:
        by_label[sample.label].append(sample)
    aside: set[Sample] = set()
    for group in by_label.values():
        count = min(max(1, round(share * len(group))), len(group) - 1)
        aside.update(sorted(group, key=lambda sample: hash_parts(sample.texts or [sample.name]))[:count])
    return [sample for sample in samples if sample not in aside], [sample for sample in samples if sample in aside]


def _split(root: str, samples: list[Sample], contents: Contents, most_scored: int | None = None) -> Split:
    # A text's name is only its place in a file.
    lines = (f"{contents[x]} {x.label!r} {'' if x.texts else x.name!r}" for x in samples)
    digest = hash_parts(["\n".join(lines), str(most_scored)])
    return Split(root=root, samples=samples, most_scored=most_scored, digest=digest)
