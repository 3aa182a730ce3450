"""The names by which folders and files say which split they are."""

import os
import re
from collections import defaultdict
from itertools import product

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.column_names import names_truth, words_of

VALIDATION = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout")
SPLIT_NAMES = ("train", "training", *VALIDATION, "test", "testing")
_SPLIT_WORD = re.compile(rf"[xy]?({'|'.join(SPLIT_NAMES)})(?:set|data|dataset|split|file|val|a|b)?")
_INNER_NAMES = {"test": "test", "tst": "test", "dev": "dev", "val": "val", "valid": "val"}
_SIDE_FILE = re.compile(
    r"submission|labels?|class(es)?|tags|vocab|meta(data)?|info|stats|notes|results|metrics|unlabell?ed"
)


def split_of(name: str) -> str | None:
    """By the first word that names one, as in `testset.csv` and `TrainData`."""
    found = filter(None, map(_SPLIT_WORD.fullmatch, words_of(name)))
    return next((match[1].removesuffix("ing") for match in found), None)


def splits_of(names: list[str]) -> dict[str, str | None]:
    """Of relative paths. What all of them begin with tells none apart, as `train_test_split/` does not."""
    shared = os.path.commonprefix([name for name in names if re.search("(?i)train|test", name)])  # noqa: RUF071
    shared = re.sub(r"(?i)(t|tr[a-z]*|te[a-z]*)$", "", shared)
    splits = {}
    for name in names:
        stem = name.rpartition("/")[2].partition(".")[0]
        exact = stem if stem.lower() in SPLIT_NAMES else ""
        splits[name] = split_of(exact) or split_of(name.removeprefix(shared)) or split_of(name)
    # Inside a longer word, a split's name counts where another file has `train` in its place, or `trn` for `tst`.
    for name, (inner, split) in product(names, _INNER_NAMES.items()):
        twin = name.replace(inner, "trn" if inner == "tst" else "train")
        if twin != name and twin in splits and not splits[name]:
            splits |= {twin: "train", name: split}
    return splits


def group_by_split(source: object, names: list[str]) -> list[list[str]]:
    """The training split comes first and the reporting split last. Names that tell of no split are one group."""
    groups = defaultdict(list)
    for name, split in splits_of(names).items():
        groups[split].append(name)
    if len(groups) < 2 and "test" not in groups:
        return [names]
    unused, validation = groups.pop(None, []), [split for split in VALIDATION if split in groups]
    if "train" not in groups:
        raise InputError(f"{source} has {' and '.join(names[:5])} but no train split.")
    # Beside a test split, another file is taken for a copy or a side file.
    doubtful = [name for name in unused if "test" not in groups and not is_side_file(name)]
    if doubtful := doubtful + [groups[split][0] for split in validation[1:]]:
        raise InputError(
            f"{doubtful[0]} in {source} may be a test split, or no part of the data. "
            "Put `test` in its name, or list it in data.ignore."
        )
    if unused:
        log.warning("Not used, because their names tell of no split: %s.", ", ".join(unused))
    return [groups[split] for split in ("train", *validation, "test") if split in groups]


def is_side_file(name: str) -> bool:
    return any(map(_SIDE_FILE.fullmatch, words_of(name))) and not names_truth(name)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
