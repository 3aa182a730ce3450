"""The names by which folders and files say which split they are."""

import os
import re
from collections import defaultdict
from itertools import product
from pathlib import PurePosixPath

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.column_names import names_truth, words_of

VALIDATION = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout")
SPLIT_NAMES = ("train", "training", *VALIDATION, "test", "testing")
_OF_DATA = "set|data|dataset|split|file|samples?|cases?|examples?|rows|df"
_SPLIT_WORD = re.compile(rf"[xy]?({'|'.join(SPLIT_NAMES)})(?:{_OF_DATA}|val|a|b)?")
_INNER_NAMES = {"testing": "test", "test": "test", "tst": "test", "dev": "dev", "val": "val", "valid": "val"}
_MAY_BE_TEST = re.compile(r"(\w+ )?(test(?!am|imon)\w*|tst|gold|unseen|blind)( standard| labels)?|final|golden|te")
_OUTPUT = re.compile(r"submission|stats|results|metrics|logs?|preds?|predictions?")
_SIDE_FILE = re.compile(rf"{_OUTPUT.pattern}|labels?|class(es)?|tags|vocab|meta(data)?|info|notes|unlabell?ed")


def split_of(name: str) -> str | None:
    """Finds the split by the first word that names one, as in `testset.csv` and `TrainData`."""
    words = re.sub(r"\b(h[eo]ld) out\b", r"\1out", " ".join(words_of(name))).split()
    found = filter(None, map(_SPLIT_WORD.fullmatch, words))
    return next((match[1].removesuffix("ing") for match in found), None)


def splits_of(names: list[str]) -> dict[str, str | None]:
    """Finds the split of each relative path.

    What all of them begin with tells none apart, as `train_test_split/` does not.
    """
    shared = os.path.commonprefix([name for name in names if re.search("(?i)train|test", name)])  # noqa: RUF071
    shared = re.sub(r"(?i)(t|tr[a-z]*|te[a-z]*)$", "", shared)
    splits = {}
    for name in names:
        stem = name.rpartition("/")[2].partition(".")[0]
        exact = stem if stem.lower() in SPLIT_NAMES else ""
        splits[name] = split_of(exact) or split_of(name.removeprefix(shared)) or split_of(name)
    # Inside a longer word, a split's name counts where another file has `train` in its place.
    for name, (inner, split), train in product(names, _INNER_NAMES.items(), ("train", "training", "trn")):
        twin = name.replace(inner, train)
        if twin != name and twin in splits and not splits[name]:
            splits |= {twin: "train", name: split}
    return splits


def group_by_split(source: object, names: list[str]) -> list[list[str]]:
    """The training split comes first and the reporting split last. Names that tell of no split are one group."""
    groups, splits = defaultdict(list), splits_of(names)
    outputs = _outputs(source, splits)
    for name, split in splits.items():
        groups[None if name in outputs else split].append(name)
    if len(groups) < 2 and "test" not in groups:
        _refuse_doubtful(source, _set_apart(names))
        return [names]
    unused, validation = groups.pop(None, []), [split for split in VALIDATION if split in groups]
    if "train" not in groups:
        raise InputError(f"{source} has {' and '.join(names[:5])} but no train split.")
    # Beside a test split, another file is taken for a copy or a side file.
    doubtful = [name for name in unused if "test" not in groups and not is_side_file(name)]
    _refuse_doubtful(source, doubtful + [groups[split][0] for split in validation[1:]])
    if unused:
        log.warning("Not used, because their names tell of no split: %s.", ", ".join(unused))
    return [groups[split] for split in ("train", *validation, "test") if split in groups]


def _outputs(source: object, splits: dict[str, str | None]) -> list[str]:
    """Files such as `train_log.csv`, which only tell about a split whose rows are elsewhere."""
    sides = [name for name in splits if split_of(own := PurePosixPath(name).name) and is_side_file(own)]
    filled = {split for name, split in splits.items() if name not in sides}
    outputs = [name for name in sides if any(map(_OUTPUT.fullmatch, words_of(PurePosixPath(name).name)))]
    if name := next((name for name in sides if splits[name] in filled and name not in outputs), None):
        raise InputError(
            f"{name} in {source} may hold more rows of its split, or only tell about them. "
            "Make one file of that split, or list one in data.ignore."
        )
    return [name for name in outputs if splits[name] in filled or (splits[name] in VALIDATION and "train" in filled)]


def _set_apart(names: list[str]) -> list[str]:
    """Finds the parts of one split that may be test data, such as `gold.csv`.

    Only the words that not all of the names have count.
    """
    words = {name: words_of(name.partition(".")[0]) for name in names}
    shared = {x for name in names[:1] for x in words[name] if all(x in others for others in words.values())}
    own = {name: [x for x in words[name] if x not in shared and not re.fullmatch(_OF_DATA, x)] for name in names}
    return [name for name in names if not split_of(name) and _MAY_BE_TEST.fullmatch(" ".join(own[name]))]


def _refuse_doubtful(source: object, names: list[str]) -> None:
    if names:
        raise InputError(
            f"{names[0]} in {source} may be a test split, or no part of the data. "
            "Put `train` or `test` in the name of each file, or list it in data.ignore."
        )


def is_side_file(name: str) -> bool:
    return any(map(_SIDE_FILE.fullmatch, words_of(name))) and not names_truth(name)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
